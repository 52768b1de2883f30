#include "memory/copy.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace xhost {

#if defined(__x86_64__)

namespace {

constexpr size_t kLine = 64;

// The processor's own prefetching stops at every page.
constexpr size_t kPrefetchBytes = 1024;

template <bool kBypassCache>
__attribute__((target("avx"))) void CopyLines(char* out, const char* in, size_t bytes) {
  for (size_t i = 0; i < bytes; i += kLine) {
    _mm_prefetch(in + std::min(i + kPrefetchBytes, bytes), _MM_HINT_T0);
    for (size_t at : {i, i + 32}) {
      __m256i half = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(in + at));
      auto* to = reinterpret_cast<__m256i*>(out + at);
      kBypassCache ? _mm256_stream_si256(to, half) : _mm256_store_si256(to, half);
    }
  }
}

template <bool kBypassCache>
void CopyAligned(char* out, const char* in, size_t bytes) {
  static const bool kAvx = __builtin_cpu_supports("avx");
  if (!kAvx || bytes < 8 * kLine) {
    std::memcpy(out, in, bytes);
    return;
  }
  size_t head = -reinterpret_cast<uintptr_t>(out) % kLine;
  size_t lines = (bytes - head) / kLine * kLine;
  std::memcpy(out, in, head);
  CopyLines<kBypassCache>(out + head, in + head, lines);
  std::memcpy(out + head + lines, in + head + lines, bytes - head - lines);
}

}  // namespace

void ColdCopy(char* out, const char* in, size_t bytes) { CopyAligned<false>(out, in, bytes); }
void BulkCopy(char* out, const char* in, size_t bytes) { CopyAligned<true>(out, in, bytes); }

void FinishBulkCopies() { _mm_sfence(); }

#else

void ColdCopy(char* out, const char* in, size_t bytes) { std::memcpy(out, in, bytes); }
void BulkCopy(char* out, const char* in, size_t bytes) { std::memcpy(out, in, bytes); }
void FinishBulkCopies() {}

#endif

}  // namespace xhost
