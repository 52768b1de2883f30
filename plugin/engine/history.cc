#include "engine/history.h"

#include <algorithm>

#include "base/limits.h"

namespace xhost {
namespace {

// More sees further back, and makes the first call on a tag slower.
constexpr size_t kRemembered = 256;

bool SameSide(uint64_t a, uint64_t b) { return a >> 1 == b >> 1; }

bool SameChannel(JaxXhost_Channel a, JaxXhost_Channel b) {
  return a.peer == b.peer && a.send == b.send;
}

// The place in the program counts for more than having an unsettled side in common.
int Likeness(const JaxXhost_Origin& a, const JaxXhost_Origin& b) {
  return 2 * (a.site == b.site) + static_cast<int>(((a.src & b.src) | (a.dst & b.dst)) & 1);
}

}  // namespace

bool IsStale(const Provenance& theirs, const Provenance& ours) {
  // A list that was cut short may lack the call that accounts for one of ours.
  if (!theirs.origin.site || theirs.lookalikes.size() >= kMaxLookalikes) return false;
  return std::ranges::any_of(ours.lookalikes, [&](const JaxXhost_Origin& earlier) {
    auto seen_alike = [&](const JaxXhost_Origin& other) {
      return SameSide(earlier.src, other.src) && SameSide(earlier.dst, other.dst);
    };
    return Likeness(earlier, theirs.origin) > Likeness(ours.origin, theirs.origin) &&
           std::ranges::none_of(theirs.lookalikes, seen_alike);
  });
}

Provenance History::Trace(const JaxXhost_Origin& origin, std::string_view tag,
                          JaxXhost_Channel channel) const {
  Provenance provenance{origin, {}};
  size_t hash = std::hash<std::string_view>()(tag);
  auto is_ours = [&](JaxXhost_Channel other) { return SameChannel(channel, other); };
  for (const auto& [earlier, earlier_tag, channels] : entries_) {
    if (earlier_tag != hash) continue;
    if (std::ranges::any_of(channels, is_ours)) break;
    if (!earlier.src || SameSide(earlier.src, origin.src) || SameSide(earlier.dst, origin.dst)) {
      provenance.lookalikes.push_back(earlier);
      if (provenance.lookalikes.size() == kMaxLookalikes) break;
    }
  }
  return provenance;
}

void History::Add(const JaxXhost_Origin& origin, std::string_view tag,
                  std::vector<JaxXhost_Channel> channels) {
  size_t hash = std::hash<std::string_view>()(tag);
  auto known = std::ranges::find_if(entries_, [&](const Entry& entry) {
    return entry.tag == hash && entry.origin.site == origin.site &&
           entry.origin.src == origin.src && entry.origin.dst == origin.dst &&
           std::ranges::equal(entry.channels, channels, SameChannel);
  });
  if (known != entries_.end()) {
    std::rotate(entries_.begin(), known, known + 1);
    return;
  }
  if (entries_.size() == kRemembered) entries_.pop_back();
  entries_.push_front({origin, hash, std::move(channels)});
}

}  // namespace xhost
