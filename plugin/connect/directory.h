// Publishes this process's card and looks up its peers', on a thread of its own: the store and name
// servers may block, and the store may need Python's lock, so no other thread goes near them.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <thread>

#include "connect/handshake.h"
#include "connect/options.h"

namespace xhost {

class Directory {
 public:
  struct Entry {
    Result<Card> card;
    // Where to dial. While the card's host name does not resolve, the entry is found again.
    Result<std::vector<Address>> addresses;
  };
  using Found = std::function<void(int peer, Entry entry)>;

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
