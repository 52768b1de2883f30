#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>

namespace xhost {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Duration = Clock::duration;
using namespace std::chrono_literals;

// Stands for infinity, and can still be added to any time without overflow.
inline constexpr Duration kForever = 24h * 365 * 50;

inline double ToSeconds(Duration duration) {
  return std::chrono::duration<double>(duration).count();
}

inline Duration FromSeconds(double seconds) {
  if (!(seconds < ToSeconds(kForever))) return kForever;
  return std::chrono::ceil<Duration>(std::chrono::duration<double>(std::max(seconds, 0.0)));
}

// For poll(): never early, and at most an hour.
inline int MillisecondsUntil(Time time) {
  Duration left = std::clamp<Duration>(time - Clock::now(), 0ms, 1h);
  return static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(left).count());
}

// When something last made progress. Any thread may beat or read it.
class Pulse {
 public:
  void Beat(Time now = Clock::now()) { last_.store(now, std::memory_order_relaxed); }
  Time last() const { return last_.load(std::memory_order_relaxed); }

 private:
  std::atomic<Time> last_{};
};

}  // namespace xhost
