// Loading libfabric, and choosing among its providers and devices.
#pragma once

#include <memory>
#include <string>

#include "base/error.h"
#include "transport/rdma/api.h"

namespace xhost::rdma {

struct Provider {
  const fi::Library* library;
  std::shared_ptr<fi::Info> info;
  std::string choices;  // All that would do, for people to read.

  // Whether it only imitates RDMA over sockets.
  bool software() const;
  // Whether it is libfabric's layer that makes connections for us, as with `verbs`.
  bool layered() const;
  std::string Describe() const;
};

// Prefers a device to software, and a device with the address `host` to the others. Software is
// bound to `host` alone. Devices that have no IP address, as on EFA, are dealt out by `rank`.
Result<Provider> ChooseProvider(const std::string& host, int rank);

}  // namespace xhost::rdma
