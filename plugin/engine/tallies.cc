#include "engine/tallies.h"

#include "base/text.h"

namespace xhost {

void Tallies::Add(std::string peer, std::string_view direction, std::string_view outcome,
                  uint64_t bytes, Duration took) {
  // Peers may come and go for ever, each under a new name.
  constexpr size_t kMaxTallies = 4096;
  std::tuple key(std::move(peer), direction, outcome);
  if (tallies_.size() >= kMaxTallies && !tallies_.contains(key)) std::get<0>(key) = "others";
  Tally& tally = tallies_[std::move(key)];
  tally.bytes += bytes;
  tally.took += took;
  ++tally.counts[std::ranges::lower_bound(kBounds, took) - std::begin(kBounds)];
}

std::string Tallies::ToJson() const {
  std::string rows;
  for (const auto& [key, tally] : tallies_) {
    const auto& [peer, direction, outcome] = key;
    std::string counts;
    for (uint64_t count : tally.counts)
      counts += (counts.empty() ? "" : ",") + std::to_string(count);
    rows += Cat(rows.empty() ? "" : ",", "{\"peer\":", Json(peer), ",\"direction\":\"", direction,
                "\",\"outcome\":\"", outcome, "\",\"bytes\":", tally.bytes,
                ",\"nanoseconds\":", tally.took / 1ns, ",\"counts\":[", counts, "]}");
  }
  return '[' + rows + ']';
}

}  // namespace xhost
