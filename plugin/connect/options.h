#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace xhost {

// Where processes publish their addresses: JAX's coordination service, a PJRT client's callbacks,
// or what two linked jobs told each other. Calls may block.
class Store {
 public:
  virtual ~Store() = default;
  virtual bool Put(const std::string& key, const std::string& value) = 0;
  virtual std::string TryGet(const std::string& key) = 0;  // Empty if it is not there yet.
};

struct Options {
  std::string name;
  int rank = 0;
  int size = 1;
  std::shared_ptr<Store> store;
  std::string transport = "auto";
  std::string interface;
  std::string route_to;
  std::vector<uint16_t> ports;  // Empty for any.
  std::string advertise;
  bool encrypt = false;
  int stripes = 0;
  std::vector<std::string> peer_names;
  std::vector<int> cuda_ordinals;
  bool reports = false;

  std::string PeerName(int peer) const {
    return peer_names.empty() ? "process " + std::to_string(peer) : peer_names[peer];
  }
};

}  // namespace xhost
