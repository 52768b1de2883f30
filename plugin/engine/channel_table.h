// The channels in one direction between this process and a peer, by tag.
#pragma once

#include <deque>
#include <memory_resource>
#include <string>
#include <unordered_map>

#include "base/error.h"

namespace xhost {

inline Error Cancellation() {
  return {.code = JaxXhost_Cancelled, .message = "the transfer was cancelled", .cancelled = true};
}

// An idle channel is forgotten, unless it has failed. A server cancels requests without end, each
// under a tag of its own, so of an old cancellation only a few bytes are kept.
template <class Channel>
class ChannelTable {
 public:
  using Map = std::unordered_map<std::string, Channel>;
  using iterator = typename Map::iterator;

  auto begin() { return channels_.begin(); }
  auto end() { return channels_.end(); }
  iterator find(const std::string& tag) { return channels_.find(tag); }
  const Channel& at(const std::string& tag) const { return channels_.at(tag); }

  iterator Open(const std::string& tag) {
    auto [entry, added] = channels_.try_emplace(tag);
    if (added) entry->second.failure = OldCancellation(tag);
    return entry;
  }

  // The error that a new call would meet.
  Failure Check(const std::string& tag) const {
    auto entry = channels_.find(tag);
    if (entry == channels_.end()) return OldCancellation(tag);
    return entry->second.admits() ? Failure() : entry->second.failure;
  }

  // Call it after each change. It may invalidate any iterator to an idle channel.
  void Tidy(iterator entry) {
    Channel& channel = entry->second;
    if (!channel.idle()) return;
    if (!channel.failure) return void(channels_.erase(entry));
    if (!channel.failure->cancelled || std::exchange(channel.listed, true)) return;
    recent_.push_back(entry->first);
    if (recent_.size() <= kKeptWhole) return;
    auto oldest = channels_.find(recent_.front());
    recent_.pop_front();
    oldest->second.listed = false;
    if (!oldest->second.idle()) return;
    const Error& error = *oldest->second.failure;
    peer_ = error.peer;
    old_[Hash(oldest->first)] = error.cause << 1 | (error.code == JaxXhost_Cancelled);
    channels_.erase(oldest);
  }

 private:
  // Those are the ones whose reasons a peer can still be told when the session closes.
  static constexpr size_t kKeptWhole = 256;

  static size_t Hash(const std::string& tag) { return std::hash<std::string>()(tag); }

  Failure OldCancellation(const std::string& tag) const {
    auto found = old_.empty() ? old_.end() : old_.find(Hash(tag));
    if (found == old_.end()) return {};
    Error error = Cancellation();
    if (!(found->second & 1)) error.code = JaxXhost_PeerFailed;
    error.peer = peer_;
    error.cause = found->second >> 1;
    return error;
  }

  Map channels_;
  std::deque<std::string> recent_;  // The tags of the `listed` channels, oldest first.
  // From malloc, these lasting entries would land between short-lived blocks and pin their pages.
  std::pmr::unsynchronized_pool_resource pool_;
  // The cause, and whether the cancellation was ours.
  std::pmr::unordered_map<size_t, uint64_t> old_{&pool_};
  int peer_ = -1;
};

}  // namespace xhost
