#include "base/text.h"

#include <sys/random.h>

#include <algorithm>
#include <cstring>

namespace xhost {
namespace {

constexpr char kHex[] = "0123456789abcdef";

// The length of the harmless character that `text` starts with, or 0.
size_t HarmlessCharacter(std::string_view text) {
  auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return lead >= 0x20 && lead != 0x7f;
  size_t length = lead >= 0xf8 ? 0 : lead >= 0xf0 ? 4 : lead >= 0xe0 ? 3 : lead >= 0xc0 ? 2 : 0;
  if (length == 0 || length > text.size()) return 0;
  uint32_t point = lead & (0x7f >> length);
  for (size_t i = 1; i < length; ++i) {
    if ((text[i] & 0xc0) != 0x80) return 0;
    point = point << 6 | (text[i] & 0x3f);
  }
  constexpr uint32_t kSmallest[] = {0, 0, 0xa0, 0x800, 0x10000};
  auto within = [point](uint32_t low, uint32_t high) { return point >= low && point <= high; };
  bool harmless = within(kSmallest[length], 0x10ffff) && !within(0xd800, 0xdfff) &&
                  !within(0x2028, 0x202e) && !within(0x2066, 0x2069);
  return harmless ? length : 0;
}

}  // namespace

std::string Printable(std::string_view text, size_t limit) {
  std::string out;
  while (!text.empty()) {
    if (out.size() >= limit) return out + "...";
    size_t length = HarmlessCharacter(text);
    if (length) {
      out += text.substr(0, length);
    } else {
      auto byte = static_cast<unsigned char>(text[0]);
      out += {'\\', 'x', kHex[byte >> 4], kHex[byte & 15]};
    }
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return out;
}

std::string Json(std::string_view text) {
  std::string out = "\"";
  for (char c : Printable(text)) {
    if (c == '"' || c == '\\') out += '\\';
    out += c;
  }
  return out + '"';
}

Result<std::string> RandomHex(size_t digits) {
  std::string out(digits, '\0');
  if (getrandom(out.data(), digits, 0) != static_cast<ssize_t>(digits)) {
    return SystemError("getrandom");
  }
  for (char& c : out) c = kHex[c & 15];
  return out;
}

void Digest::Mix(std::string_view text) {
  Mix(text.size());
  uint64_t word;
  for (; text.size() >= sizeof word; text.remove_prefix(sizeof word)) {
    std::memcpy(&word, text.data(), sizeof word);
    Mix(word);
  }
  for (char c : text) Mix(static_cast<unsigned char>(c));
}

}  // namespace xhost
