// Tells from how long yields take whether other threads share our core.
//
// Each yield to a busy thread loses a whole time slice, and a sleeper gets the core back sooner.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "base/clock.h"

namespace xhost {

class Crowding {
 public:
  // Whether to sleep rather than spin.
  bool crowded(Time now) const { return now < until_; }

  // A yield delays the next look, so on a core that nobody has wanted lately, few looks have one.
  bool should_yield(Time now) const { return now >= next_yield_; }

  void Yielded(Time before, Time after) {
    if (after >= before + kTakenUp) shared_until_ = after + kShared;
    next_yield_ = after < shared_until_ ? after : after + kBetweenYields;
    if (after < before + kLostCore) {
      ++quick_yields_;
      return;
    }
    if (before < std::exchange(last_loss_, after)) return;  // Two threads saw one stall.
    // A rare loss is a daemon or the hypervisor, and sleeping would not have avoided it.
    pause_ = quick_yields_ >= kRare ? 0s : std::clamp(2 * pause_, kShortestPause, kLongestPause);
    until_ = after + pause_;
    quick_yields_ = 0;
  }

 private:
  static constexpr Duration kTakenUp = 4us;  // A yield that finds no taker is back sooner.
  static constexpr Duration kShared = 200us;
  // Longer delays fewer looks, and holds up for longer a thread that has come to want the core.
  static constexpr Duration kBetweenYields = 10us;
  static constexpr Duration kLostCore = 1200us;
  static constexpr uint64_t kRare = 64;
  // Each new look costs a time slice; longer pauses notice later that the core is free again.
  static constexpr Duration kShortestPause = 30ms;
  static constexpr Duration kLongestPause = 500ms;

  uint64_t quick_yields_ = kRare;
  Duration pause_{};
  Time last_loss_{};
  Time until_{};
  Time shared_until_{};
  Time next_yield_{};
};

}  // namespace xhost
