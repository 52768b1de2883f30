// The stated limits. docs/security.md lists them for users.
#pragma once

#include <cstddef>
#include <cstdint>

namespace xhost {

inline constexpr uint32_t kProtocolVersion = 3;

inline constexpr size_t kMaxTagBytes = 1024;
inline constexpr size_t kMaxLeaves = 1 << 17;
inline constexpr size_t kMaxDescriptionBytes = 32 << 20;  // Sides and notes too.
inline constexpr size_t kMaxReasonBytes = 8 << 10;        // Longer error texts are cut.
inline constexpr size_t kMaxUnfinishedSends = 1024;       // Per channel; one more waits.
inline constexpr size_t kMaxUnmatchedReceives = 1 << 20;  // Per peer.
inline constexpr size_t kMaxLookalikes = 32;              // Per offer.
inline constexpr int kMaxStripes = 16;

}  // namespace xhost
