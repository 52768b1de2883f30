#include "connect/guests.h"

#include <limits>

namespace xhost {

// Numbers are used again only after two billion others, so that nothing that is still on its way
// from a guest who has left can be taken for a newer one's.
int Guests::Add(Group group) {
  std::lock_guard lock(mutex_);
  const int count = static_cast<int>(group.names.size());
  for (;;) {
    if (next_ > std::numeric_limits<int>::max() - count) next_ = lowest_;
    auto above = groups_.lower_bound(next_);
    if (above == groups_.end() || above->first >= next_ + count) break;
    next_ = above->first + static_cast<int>(above->second.names.size());
  }
  groups_.emplace(next_, std::move(group));
  next_ += count;
  return next_ - count;
}

void Guests::Introduce(int first, std::vector<std::string> cards) {
  std::lock_guard lock(mutex_);
  if (auto group = groups_.find(first); group != groups_.end()) {
    group->second.cards = std::move(cards);
  }
}

void Guests::Remove(int first) {
  std::lock_guard lock(mutex_);
  groups_.erase(first);
}

Guests::Groups::const_iterator Guests::Find(int peer) const {
  auto group = groups_.upper_bound(peer);
  if (group == groups_.begin()) return groups_.end();
  --group;
  return peer - group->first < std::ssize(group->second.names) ? group : groups_.end();
}

bool Guests::Contains(int peer) const {
  std::lock_guard lock(mutex_);
  return Find(peer) != groups_.end();
}

std::string Guests::Name(int peer) const {
  std::lock_guard lock(mutex_);
  auto group = Find(peer);
  return group == groups_.end() ? "a peer that has left" : group->second.names[peer - group->first];
}

std::string Guests::OwnName(int peer) const {
  std::lock_guard lock(mutex_);
  auto group = Find(peer);
  return group == groups_.end() ? "this process" : group->second.own_name;
}

int Guests::OwnRank(int peer) const {
  std::lock_guard lock(mutex_);
  auto group = Find(peer);
  return group == groups_.end() ? -1 : group->second.own_rank;
}

std::optional<int> Guests::Identify(const Hello& hello, Card card) const {
  std::lock_guard lock(mutex_);
  for (const auto& [first, group] : groups_) {
    card.token = group.token;
    int end = group.first_rank + static_cast<int>(group.names.size());
    if (!hello.Objection(card, group.own_rank, end) && hello.from >= group.first_rank) {
      return first + hello.from - group.first_rank;
    }
  }
  return std::nullopt;
}

// A key ends in a slash and the guest's number.
std::string Guests::TryGet(const std::string& key) {
  int peer = std::stoi(key.substr(key.rfind('/') + 1));
  std::lock_guard lock(mutex_);
  auto group = Find(peer);
  if (group == groups_.end()) return "gone: it has left";
  return group->second.cards.empty() ? "" : group->second.cards[peer - group->first];
}

}  // namespace xhost
