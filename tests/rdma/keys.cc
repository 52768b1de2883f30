// On the provider that FI_PROVIDER names, a key works while its registration lasts, and no longer.
#include <iostream>

#include "base/clock.h"
#include "transport/rdma/fabric.h"

namespace {

using namespace xhost;
using namespace xhost::rdma;

// Empty if the read succeeded, and otherwise why not.
Result<std::string> Read(Fabric& fabric, Endpoint& source, const Grant& grant, std::string& into) {
  XHOST_ASSIGN(registration, fabric.Register(into, Fabric::Use::kDestination));
  fi::Context context;
  XHOST_ASSIGN(reader, fabric.OpenEndpoint());
  bool started = false;
  for (Time deadline = Clock::now() + 30s; Clock::now() < deadline; source.Poll()) {
    if (!started) {
      XHOST_ASSIGN(now, reader->Read(source.address(), grant, *registration, context));
      started = now;
    }
    if (auto [ended, failure] = reader->Poll(); ended) return failure ? failure->message : "";
  }
  return Invalid("a read never ended");
}

Failure CheckKeys() {
  const std::string blank(4096, '-');
  std::string memory(blank.size(), 's'), first = blank, second = blank;
  XHOST_ASSIGN(fabric, OpenFabric("127.0.0.1", 2));
  XHOST_ASSIGN(source, fabric->OpenEndpoint());
  XHOST_ASSIGN(registration, fabric->Register(memory, Fabric::Use::kSource));
  Grant grant = registration->grant;
  XHOST_ASSIGN(live, Read(*fabric, *source, grant, first));
  if (!live.empty() || first != memory) return Invalid("a live key does not work: " + live);
  registration.reset();
  XHOST_ASSIGN(stale, Read(*fabric, *source, grant, second));
  if (stale.empty() || second != blank) return Invalid("an old key still works");
  std::cout << fabric->description << "\n  an old key gives: " << stale << "\n";
  return {};
}

}  // namespace

int main() {
  Failure failure = CheckKeys();
  if (failure) std::cerr << failure->message << "\n";
  return failure ? 1 : 0;
}
