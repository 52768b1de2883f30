#pragma once

#include <string>

namespace xhost {

// Where processes publish their addresses: JAX's coordination service, a PJRT client's callbacks,
// or what two linked jobs told each other. Calls may block.
class Store {
 public:
  virtual ~Store() = default;
  virtual bool Put(const std::string& key, const std::string& value) = 0;
  virtual std::string TryGet(const std::string& key) = 0;  // Empty if it is not there yet.
};

}  // namespace xhost
