// Frames, as they travel on a Stream. Integers are little-endian.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>

#include "base/limits.h"

namespace xhost {

static_assert(std::endian::native == std::endian::little);

enum class FrameKind : uint32_t {
  // Between connections.
  kData = 1,  // `size` bytes of parcel `id`, from offset `value`.
  kEnd,       // The `value` bytes of parcel `id` that were just sent are real, not padding.
  kMoving,    // Data is arriving. Without it a slow link would look dead behind full buffers.
  // Between engines; see engine/protocol.h.
  kOffer,
  kStart,
  kDone,
  kDisagree,
  kSendFailed,
  kReceiveFailed,
  kNote,
  kNccl,
  kGoodbye,
  kGo,
  kDescribe,
  // See transport/rdma/rdma.h.
  kFabric,
  kSource,
  kGrant,
  kTaken,
  kDropped,
};

struct FrameHeader {
  FrameKind kind;
  uint32_t size;  // Of what follows.
  uint64_t id;
  uint64_t value;
};
static_assert(sizeof(FrameHeader) == 24);

// Larger chunks cost fewer headers; smaller ones let other channels and control frames in sooner.
inline constexpr size_t kChunkBytes = 1 << 20;

// Of a fabric's dialect, and of an address on it.
inline constexpr size_t kMaxFabricText = 256;

inline bool WithinLimits(const FrameHeader& header) {
  constexpr size_t kSmall = kMaxTagBytes + kMaxReasonBytes + 1024;
  switch (header.kind) {
    case FrameKind::kData:
      return header.size > 0 && header.size <= kChunkBytes;
    case FrameKind::kEnd:
    case FrameKind::kMoving:
    case FrameKind::kDone:
    case FrameKind::kGoodbye:
    case FrameKind::kGo:
    case FrameKind::kTaken:
    case FrameKind::kDropped:
      return header.size == 0;
    case FrameKind::kFabric:
    case FrameKind::kSource:
    case FrameKind::kGrant:
      return header.size <= kMaxFabricText;
    case FrameKind::kOffer:
    case FrameKind::kDescribe:
    case FrameKind::kDisagree:
    case FrameKind::kNote:
      return header.size <= kSmall + kMaxDescriptionBytes;
    case FrameKind::kStart:
    case FrameKind::kSendFailed:
    case FrameKind::kReceiveFailed:
    case FrameKind::kNccl:
      return header.size <= kSmall;
  }
  return false;
}

template <class T>
concept Plain = std::has_unique_object_representations_v<T>;

class BodyWriter {
 public:
  BodyWriter() { bytes_.reserve(128); }
  template <Plain T>
  BodyWriter& Put(const T& value) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
    return *this;
  }
  BodyWriter& Text(std::string_view text) {
    Put(static_cast<uint32_t>(text.size())).bytes_ += text;
    return *this;
  }
  std::string Take() { return std::move(bytes_); }

 private:
  std::string bytes_;
};

// Reading past the end yields zeros and makes ok() false.
class BodyReader {
 public:
  explicit BodyReader(std::string_view bytes) : rest_(bytes) {}
  template <Plain T>
  T Get() {
    T value{};
    std::string_view bytes = Take(sizeof value);
    if (!bytes.empty()) std::memcpy(static_cast<void*>(&value), bytes.data(), sizeof value);
    return value;
  }
  std::string_view Text(size_t limit) {
    size_t size = Get<uint32_t>();
    broken_ |= size > limit;
    return Take(size);
  }
  bool more() const { return !broken_ && !rest_.empty(); }
  // Whether everything was there, and nothing else.
  bool ok() const { return !broken_ && rest_.empty(); }

 private:
  std::string_view Take(size_t size) {
    broken_ |= size > rest_.size();
    if (broken_) return {};
    std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  std::string_view rest_;
  bool broken_ = false;
};

}  // namespace xhost
