#include "memory/copy.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>
#endif

namespace xhost {

#if defined(__x86_64__)

namespace {

// Sanitizers cannot see into assembly. GCC tells of them by macro, and Clang by feature.
#if !defined(__has_feature)
#define __has_feature(name) 0
#endif
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__) || \
    __has_feature(address_sanitizer) || __has_feature(thread_sanitizer)
constexpr bool kSanitized = true;
#else
constexpr bool kSanitized = false;
#endif

// The processor's own prefetching stops at every page.
constexpr size_t kPrefetchBytes = 4096;
// Below this, starting a string move costs more than it saves.
constexpr size_t kShortestStringMove = 4096;

__attribute__((target("avx"))) void StreamLines(char* out, const char* in, size_t bytes) {
  for (size_t i = 0; i < bytes; i += kCacheLine) {
    _mm_prefetch(in + std::min(i + kPrefetchBytes, bytes), _MM_HINT_T0);
    for (size_t at : {i, i + 32}) {
      _mm256_stream_si256(reinterpret_cast<__m256i*>(out + at),
                          _mm256_loadu_si256(reinterpret_cast<const __m256i*>(in + at)));
    }
  }
}

bool HasFastStringMoves() {
  constexpr unsigned kErms = 1 << 9;
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & kErms);
}

}  // namespace

void SharedCopy(char* out, const char* in, size_t bytes) {
  static const bool kFast = !kSanitized && HasFastStringMoves();
  // Some AMD processors crawl if the target is just ahead of the source, modulo a page.
  size_t lead = (reinterpret_cast<uintptr_t>(out) - reinterpret_cast<uintptr_t>(in)) % 4096;
  if (!kFast || bytes < kShortestStringMove || (lead > 0 && lead < kCacheLine)) {
    std::memcpy(out, in, bytes);
    return;
  }
  asm volatile("rep movsb" : "+D"(out), "+S"(in), "+c"(bytes) : : "memory");
}

void BulkCopy(char* out, const char* in, size_t bytes) {
  static const bool kAvx = __builtin_cpu_supports("avx");
  if (!kAvx || bytes < 8 * kCacheLine) {
    std::memcpy(out, in, bytes);
    return;
  }
  size_t head = -reinterpret_cast<uintptr_t>(out) % kCacheLine;
  size_t lines = (bytes - head) / kCacheLine * kCacheLine;
  std::memcpy(out, in, head);
  StreamLines(out + head, in + head, lines);
  std::memcpy(out + head + lines, in + head + lines, bytes - head - lines);
}

void FinishBulkCopies() { _mm_sfence(); }

#else

void SharedCopy(char* out, const char* in, size_t bytes) { std::memcpy(out, in, bytes); }
void BulkCopy(char* out, const char* in, size_t bytes) { std::memcpy(out, in, bytes); }
void FinishBulkCopies() {}

#endif

}  // namespace xhost
