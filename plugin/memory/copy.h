#pragma once

#include <cstddef>
#include <cstdint>

namespace xhost {

inline constexpr size_t kCacheLine = 64;

// Short runs are packed this much at a time. It should fit the second-level cache.
inline constexpr uint64_t kPackBytes = 64 << 10;

// Destinations from this size on would push more out of the cache than they leave in it.
inline constexpr size_t kBulkBytes = 8 << 20;

// memcpy, through the cache, into memory that another core has just read. Ordinary stores would
// first fetch each line from that core; on some processors a string move does not.
void SharedCopy(char* out, const char* in, size_t bytes);

// memcpy that bypasses the cache where the processor can, and so does not read `out` first.
// Call FinishBulkCopies before telling another thread that the bytes are there.
void BulkCopy(char* out, const char* in, size_t bytes);
void FinishBulkCopies();

}  // namespace xhost
