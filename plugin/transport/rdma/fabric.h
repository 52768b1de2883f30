// What the rdma transport needs of a network that can read remote memory. One thread at a time.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "base/error.h"
#include "transport/rdma/api.h"

namespace xhost::rdma {

// What a peer needs in order to read some memory. It is the body of kGrant.
struct Grant {
  uint64_t address = 0;
  uint64_t key = 0;
  uint64_t size = 0;
};

// The memory stays pinned, and the key works, until this is destroyed.
struct Registration {
  virtual ~Registration() = default;
  char* data = nullptr;
  Grant grant;
  void* descriptor = nullptr;  // What a local read into this memory must show to the provider.
};

// Destroying one is the only way to stop the reads that it makes or serves: libfabric cannot cancel
// them, and a provider in software goes on with one whose registration has ended.
class Endpoint {
 public:
  struct Completion {
    fi::Context* context = nullptr;  // Null if no read has ended.
    Failure failure;
  };

  virtual ~Endpoint() = default;
  virtual const std::string& address() const = 0;
  // Starts a read. False means: not now, Poll and try again. That is so while it connects, too.
  virtual Result<bool> Read(const std::string& source, const Grant& grant, Registration& into,
                            fi::Context& context) = 0;
  // Many providers move bytes only during this call, at the source too.
  virtual Completion Poll() = 0;
};

// Outlives its registrations and endpoints.
class Fabric {
 public:
  enum class Use { kSource, kDestination };

  virtual ~Fabric() = default;
  virtual Result<std::unique_ptr<Registration>> Register(std::span<char> memory, Use use) = 0;
  virtual Result<std::unique_ptr<Endpoint>> OpenEndpoint() = 0;

  std::string dialect;      // Processes can read from each other only if theirs are equal.
  std::string description;  // The provider and device in use, and the other choices.
  bool software = false;
};

// `host` is the session's own IP address. Where that names no device, `rank` chooses one.
Result<std::unique_ptr<Fabric>> OpenFabric(const std::string& host, int peers, int rank = 0);

// For Probe: opens all that a transfer would, and gives the description or the obstacle.
Result<std::string> TryFabric(const std::string& host);

}  // namespace xhost::rdma
