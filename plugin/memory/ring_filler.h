#pragma once

#include <cstddef>
#include <cstdint>

#include "base/clock.h"

namespace xhost {

// Copies into memory that another core has read and will read again.
//
// If the two cores share a cache, the bytes travel fastest through it. If they do not, taking each
// line back from the reader can cost five times as much as writing past the caches. Threads move
// between cores, and a virtual machine's cores move unseen, so both ways are timed now and then.
class RingFiller {
 public:
  void Copy(char* out, const char* in, size_t bytes);

  // Call before telling the reader that the bytes are there.
  void Finish();

  // Takes the times of the two ways for equal lengths. No single trial overturns a settled choice.
  void Weigh(Duration cached, Duration bypassing);
  bool bypasses() const { return votes_ > kMostVotes / 2; }

 private:
  static constexpr int kMostVotes = 3;

  size_t Try(char* out, const char* in, size_t bytes);

  int votes_ = 0;  // For bypassing the caches.
  uint64_t since_trial_ = 0;
  bool unfinished_ = false;
};

}  // namespace xhost
