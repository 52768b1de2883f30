#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "connect/guests.h"
#include "connect/store.h"

namespace xhost {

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
  std::shared_ptr<Guests> guests;  // Of an open session, which has no other peers.

  // False for a guest that has left.
  bool Knows(int peer) const { return !guests || guests->Contains(peer); }
  std::string PeerName(int peer) const {
    if (guests) return guests->Name(peer);
    return peer_names.empty() ? "process " + std::to_string(peer) : peer_names[peer];
  }
  // This process's name and rank, as that peer knows them.
  std::string OwnName(int peer) const { return guests ? guests->OwnName(peer) : PeerName(rank); }
  int OwnRank(int peer) const { return guests ? guests->OwnRank(peer) : rank; }
};

}  // namespace xhost
