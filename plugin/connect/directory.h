// Publishes this process's card and looks up its peers', on a thread of its own: the store may
// block, and may need Python's lock, so no other thread goes near it.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <thread>

#include "connect/options.h"

namespace xhost {

class Directory {
 public:
  using Found = std::function<void(int peer, std::string card)>;

  Directory(const Options& options, std::string own_card, Found found);
  ~Directory();

  void Want(int peer);
  void Forget(int peer);

 private:
  struct State;
  static void Run(State& state);

  std::shared_ptr<State> state_;
  std::thread thread_;
};

}  // namespace xhost
