// The peers of an open session, which join and leave it in groups while it runs.
//
// A group is one other job. Its processes and ours have ranks that both jobs agree on, as on a
// link, and those ranks repeat from group to group. So the session knows each guest by a number of
// its own, and tells the groups apart by the token that each has been given.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <span>

#include "connect/handshake.h"
#include "connect/store.h"

namespace xhost {

// Thread-safe. As a store, it gives the cards that the groups have been introduced with.
class Guests final : public Store {
 public:
  struct Group {
    int own_rank = 0;
    int first_rank = 0;  // Of the guests.
    std::string token;
    std::string own_name;
    std::vector<std::string> names;  // One for each guest.
    std::vector<std::string> cards;  // Empty until they are introduced.
  };

  // Numbers below `lowest` belong to this process's own job.
  explicit Guests(int lowest) : lowest_(lowest), next_(lowest) {}

  // Returns the number of the first guest. The others' follow it.
  int Add(Group group);
  void Introduce(int first, std::vector<std::string> cards);
  void Remove(int first);

  bool Contains(int peer) const;
  std::string Name(int peer) const;
  // What this process is called, and which rank it has, in that guest's group.
  std::string OwnName(int peer) const;
  int OwnRank(int peer) const;
  // The guest that has sent this greeting to the listener with this card, if it is one.
  std::optional<int> Identify(const Hello& hello, Card card) const;

  bool Put(const std::string&, const std::string&) override { return true; }
  std::string TryGet(const std::string& key) override;

 private:
  using Groups = std::map<int, Group>;  // By the number of the first guest.

  Groups::const_iterator Find(int peer) const;

  mutable std::mutex mutex_;
  Groups groups_;
  const int lowest_;
  int next_;
};

}  // namespace xhost
