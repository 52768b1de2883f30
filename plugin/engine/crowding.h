// Tells from how long yields take whether a busy thread shares our core.
//
// Each yield to such a thread loses a whole time slice, and a sleeper gets the core back sooner.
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

  void Yielded(Time before, Time after) {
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
  static constexpr Duration kLostCore = 1200us;
  static constexpr uint64_t kRare = 64;
  // Each new look costs a time slice; longer pauses notice later that the core is free again.
  static constexpr Duration kShortestPause = 30ms;
  static constexpr Duration kLongestPause = 500ms;

  uint64_t quick_yields_ = kRare;
  Duration pause_{};
  Time last_loss_{};
  Time until_{};
};

}  // namespace xhost
