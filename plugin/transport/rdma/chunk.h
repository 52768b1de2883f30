// A parcel crosses the fabric in chunks. Each is registered while it is being read, at both ends:
// in place if it is one large run of memory there, and otherwise in a bounce buffer. Neighbours in
// one run share a registration, which ends with the last of them.
#pragma once

#include <algorithm>
#include <vector>

#include "transport/rdma/fabric.h"
#include "transport/transport.h"
#include "transport/wire.h"

namespace xhost::rdma {

// The chunks under way to one peer. More hide more latency, and pin more memory. Each peer has its
// own share, so that a stopped one holds up no other.
inline constexpr size_t kWindow = 16;

// The most that chunks in place register together. A registration is a system call and a command
// to the card, so larger spans save time, and pin more memory.
inline constexpr size_t kSpanBytes = 8 << 20;

// Buffers of kChunkBytes. It keeps a few, since fresh pages cost more than the copy does.
class BouncePool {
 public:
  using Buffer = std::unique_ptr<char[]>;
  Buffer Take();
  void Return(Buffer buffer);

 private:
  std::vector<Buffer> spare_;
};

struct Chunk {
  std::shared_ptr<Parcel> parcel;
  uint64_t at = 0;  // In the payload.
  uint64_t size = 0;
  BouncePool::Buffer bounce;           // Null if it is in place.
  std::shared_ptr<Registration> span;  // Covers its memory. Ends before the buffer does.
  Registration part;                   // Describes this chunk's own bytes of the span.

  // Whether `memory` lies in the span.
  bool SpanCovers(std::span<char> memory) const;
  // Makes `memory`, which `covering` contains, this chunk's.
  void TakePart(std::shared_ptr<Registration> covering, std::span<char> memory);

  void Release(BouncePool& pool) {
    span.reset();
    pool.Return(std::move(bounce));
  }
};

// The application's memory behind a prefix of these bytes, or nothing if they are better bounced.
std::span<char> InPlace(const Payload& payload, uint64_t at, uint64_t bytes);

// How many of these bytes come before the next piece that can move in place.
uint64_t BytesToBounce(const Payload& payload, uint64_t at, uint64_t bytes);

// Registers `memory` for the chunk, whose parcel has bytes up to `end`. `under_way` are the chunks
// to or from the same peer. Only a parcel that has them to itself registers ahead, so that many
// tags do not pin a span each.
Failure Register(Fabric& fabric, Fabric::Use use, Chunk& chunk, std::span<char> memory,
                 uint64_t end, const auto& under_way) {
  std::span<char> wanted = memory;
  if (!chunk.bounce) {
    auto same_parcel = [&](const Chunk& other) { return other.parcel == chunk.parcel; };
    for (const Chunk& other : under_way) {
      if (same_parcel(other) && other.SpanCovers(memory)) {
        chunk.TakePart(other.span, memory);
        return {};
      }
    }
    if (std::ranges::all_of(under_way, same_parcel)) {
      wanted = InPlace(chunk.parcel->payload, chunk.at, std::min(end - chunk.at, kSpanBytes));
    }
  }
  XHOST_ASSIGN(registration, fabric.Register(wanted, use));
  chunk.TakePart(std::move(registration), memory);
  return {};
}

}  // namespace xhost::rdma
