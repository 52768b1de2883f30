// Counts of the sends, receives and copies that have ended, for metrics.
#pragma once

#include <array>
#include <map>
#include <string>
#include <string_view>
#include <tuple>

#include "base/clock.h"

namespace xhost {

class Tallies {
 public:
  // `direction` and `outcome` must be literals.
  void Add(std::string peer, std::string_view direction, std::string_view outcome, uint64_t bytes,
           Duration took);
  std::string ToJson() const;

 private:
  // python/jax_xhost/_runtime/_tallies.py has these too.
  static constexpr Duration kBounds[] = {100us, 1ms, 10ms, 100ms, 1s, 10s, 100s};

  struct Tally {
    uint64_t bytes = 0;
    Duration took{};
    // How many took at most each bound and more than the one before, and then the rest.
    std::array<uint64_t, std::size(kBounds) + 1> counts{};
  };

  // By the peer's name, the direction and the outcome.
  std::map<std::tuple<std::string, std::string_view, std::string_view>, Tally> tallies_;
};

}  // namespace xhost
