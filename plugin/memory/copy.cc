#include "memory/copy.h"

#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace xhost {

#if defined(__x86_64__)

namespace {

constexpr size_t kLine = 64;

__attribute__((target("avx"))) void StreamLines(char* out, const char* in, size_t bytes) {
  for (size_t i = 0; i < bytes; i += kLine) {
    __m256i low = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(in + i));
    __m256i high = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(in + i + 32));
    _mm256_stream_si256(reinterpret_cast<__m256i*>(out + i), low);
    _mm256_stream_si256(reinterpret_cast<__m256i*>(out + i + 32), high);
  }
}

}  // namespace

void BulkCopy(char* out, const char* in, size_t bytes) {
  static const bool kAvx = __builtin_cpu_supports("avx");
  if (!kAvx || bytes < 8 * kLine) {
    std::memcpy(out, in, bytes);
    return;
  }
  size_t head = -reinterpret_cast<uintptr_t>(out) % kLine;
  size_t lines = (bytes - head) / kLine * kLine;
  std::memcpy(out, in, head);
  StreamLines(out + head, in + head, lines);
  std::memcpy(out + head + lines, in + head + lines, bytes - head - lines);
}

void FinishBulkCopies() { _mm_sfence(); }

#else

void BulkCopy(char* out, const char* in, size_t bytes) { std::memcpy(out, in, bytes); }
void FinishBulkCopies() {}

#endif

}  // namespace xhost
