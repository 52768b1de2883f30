#pragma once

#include <cstddef>

namespace xhost {

// Destinations from this size on would push more out of the cache than they leave in it.
inline constexpr size_t kBulkBytes = 8 << 20;

// memcpy that bypasses the cache where the processor can, and so does not read `out` first.
// Call FinishBulkCopies before telling another thread that the bytes are there.
void BulkCopy(char* out, const char* in, size_t bytes);
void FinishBulkCopies();

}  // namespace xhost
