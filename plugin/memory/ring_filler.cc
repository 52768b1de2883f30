#include "memory/ring_filler.h"

#include <algorithm>
#include <utility>

#include "memory/copy.h"

namespace xhost {
namespace {

// Shorter runs are frames and small messages, which the reader is waiting for.
constexpr size_t kShortestBypass = 4 << 10;
// For each way. A longer trial is less noisy, and spends longer on the slower way.
constexpr size_t kLongestTrial = 16 << 10;
// Bytes between trials. Trying the cached way where it loses costs far more than the reverse.
constexpr uint64_t kCachedStretch = 1 << 20;
constexpr uint64_t kBypassingStretch = 3 << 20;

}  // namespace

void RingFiller::Copy(char* out, const char* in, size_t bytes) {
  if (bytes < kShortestBypass) return SharedCopy(out, in, bytes);
  since_trial_ += bytes;
  bool due = since_trial_ >= (bypasses() ? kBypassingStretch : kCachedStretch);
  size_t done = due ? Try(out, in, bytes) : 0;
  (bypasses() ? BulkCopy : SharedCopy)(out + done, in + done, bytes - done);
  unfinished_ |= bypasses();
}

void RingFiller::Finish() {
  if (std::exchange(unfinished_, false)) FinishBulkCopies();
}

// Bypassing must win clearly, as it also makes the reader fetch from main memory.
void RingFiller::Weigh(Duration cached, Duration bypassing) {
  votes_ = std::clamp(votes_ + (2 * cached > 3 * bypassing ? 1 : -1), 0, kMostVotes);
}

// Copies the first bytes, half of them in each way, and returns their count.
size_t RingFiller::Try(char* out, const char* in, size_t bytes) {
  size_t each = std::min(bytes / 2, kLongestTrial);
  Time start = Clock::now();
  SharedCopy(out, in, each);
  Time middle = Clock::now();
  BulkCopy(out + each, in + each, each);
  FinishBulkCopies();
  Weigh(middle - start, Clock::now() - middle);
  since_trial_ = 0;
  return 2 * each;
}

}  // namespace xhost
