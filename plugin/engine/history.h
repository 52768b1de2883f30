// Notices when two processes saw one call differently.
//
// If one takes a turn on a channel and the other does not, that turn would be paired with the
// other's next call, which may well have the same shapes. No description can show this, but the
// calls' origins can: the peer's call then looks more like one that we made off the channel, since
// our last turn on it, than like the one that it is about to be paired with.
#pragma once

#include <deque>
#include <span>
#include <string_view>
#include <vector>

#include "jax_xhost/extension.h"

namespace xhost {

// A message's origin, and its lookalikes: the calls since the channel's last turn that have its tag
// and one of its sides.
struct Provenance {
  JaxXhost_Origin origin{};
  std::vector<JaxXhost_Origin> lookalikes;
};

// Whether the call of `theirs` is better explained by a lookalike of `ours`.
bool IsStale(const Provenance& theirs, const Provenance& ours);

// The latest distinct calls of this process. Guarded by the engine's lock.
class History {
 public:
  Provenance Trace(const JaxXhost_Origin& origin, std::string_view tag,
                   JaxXhost_Channel channel) const;
  void Add(const JaxXhost_Origin& origin, std::string_view tag,
           std::vector<JaxXhost_Channel> channels);

 private:
  struct Entry {
    JaxXhost_Origin origin;
    size_t tag;
    std::vector<JaxXhost_Channel> channels;
  };

  std::deque<Entry> entries_;  // Newest first.
};

}  // namespace xhost
