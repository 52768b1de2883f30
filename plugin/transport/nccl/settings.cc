#include "transport/nccl/settings.h"

#include <charconv>
#include <cstdlib>
#include <limits>

#include "base/text.h"

namespace xhost::cuda {
namespace {

std::string_view Variable(const char* name) {
  const char* value = std::getenv(name);
  std::string_view text = value ? value : "";
  text.remove_prefix(std::min(text.find_first_not_of(" \t\r\n"), text.size()));
  return text.substr(0, text.find_last_not_of(" \t\r\n") + 1);
}

template <class Number>
Failure ReadNumber(const char* name, Number most, const std::string& wanted, Number& number) {
  std::string_view text = Variable(name);
  if (text.empty()) return {};
  auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error == std::errc() && end == text.data() + text.size() && number > 0 && number <= most) {
    return {};
  }
  return Invalid(Cat(name, " is '", Printable(text), "'; use ", wanted));
}

Failure RefuseHarmful() {
  constexpr std::pair<const char*, const char*> kHarmful[] = {
      {"NCCL_COMM_BLOCKING", "a stuck transfer could not be aborted"},
      {"NCCL_LAUNCH_ORDER_IMPLICIT", "an unmatched transfer would hold up all others"},
      {"CUDA_LAUNCH_BLOCKING", "launching a transfer would wait for its peer"}};
  for (auto [name, harm] : kHarmful) {
    const char* value = std::getenv(name);
    if (value && std::atoi(value) != 0)
      return Invalid(Cat(name, " is set, so ", harm, "; unset it"));
  }
  if (!Variable("NCCL_COMM_ID").empty()) {
    return Invalid("NCCL_COMM_ID is set, which gives all communicators the same id; unset it");
  }
  return {};
}

}  // namespace

Result<Settings> ReadSettings() {
  if (Failure harmful = RefuseHarmful()) return SuggestStaging(*harmful);
  Settings settings;
  double seconds = ToSeconds(settings.idle);
  XHOST_TRY(
      ReadNumber("JAX_XHOST_NCCL_MAX_CTAS", kMostCtas, Cat("1 to ", kMostCtas), settings.max_ctas));
  XHOST_TRY(ReadNumber("JAX_XHOST_NCCL_COMMUNICATORS", std::numeric_limits<int>::max(),
                       "a whole number from 1 up", settings.communicators));
  XHOST_TRY(ReadNumber("JAX_XHOST_NCCL_IDLE_SECONDS", std::numeric_limits<double>::infinity(),
                       "a positive number of seconds, or inf", seconds));
  settings.idle = FromSeconds(seconds);
  return settings;
}

Error SuggestStaging(Error error) {
  if (error.message.find("JAX_XHOST_STAGING") != std::string::npos) return error;
  error.message +=
      ". To do without NCCL, set JAX_XHOST_STAGING=always on both ends, which sends GPU arrays "
      "through host memory";
  return error;
}

}  // namespace xhost::cuda
