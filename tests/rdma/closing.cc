// On `verbs`, an endpoint can be closed while libfabric's own first message to it is unread.
// Sessions meet that by chance. Here it is certain, since the source stops polling once connected.
#include <iostream>

#include "base/clock.h"
#include "transport/rdma/fabric.h"

namespace {

using namespace xhost;
using namespace xhost::rdma;

constexpr int kRounds = 5;

Failure ReadAndClose(Fabric& fabric) {
  std::string memory(4096, 's'), into(memory.size(), '-');
  XHOST_ASSIGN(granted, fabric.Register(memory, Fabric::Use::kSource));
  XHOST_ASSIGN(destination, fabric.Register(into, Fabric::Use::kDestination));
  fi::Context context;
  XHOST_ASSIGN(reader, fabric.OpenEndpoint());
  XHOST_ASSIGN(source, fabric.OpenEndpoint());
  bool started = false;
  for (Time deadline = Clock::now() + 30s; Clock::now() < deadline;) {
    if (!started) {
      source->Poll();
      XHOST_ASSIGN(now, reader->Read(source->address(), granted->grant, *destination, context));
      started = now;
    } else if (auto [ended, failure] = reader->Poll(); ended) {
      return failure || into == memory ? failure : Invalid("a read gave the wrong bytes");
    }
  }
  return Invalid("a read never ended");
}

Failure CheckClosing() {
  XHOST_ASSIGN(fabric, OpenFabric("127.0.0.1", 2));
  for (int round = 0; round < kRounds; ++round) XHOST_TRY(ReadAndClose(*fabric));
  std::cout << "closed " << kRounds << " endpoints that had unread messages\n";
  return {};
}

}  // namespace

int main() {
  Failure failure = CheckClosing();
  if (failure) std::cerr << failure->message << "\n";
  return failure ? 1 : 0;
}
