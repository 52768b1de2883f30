// A parcel crosses the fabric in chunks. Each is registered only while it is being read, at both
// ends: in place if it is one large run of memory there, and otherwise in a bounce buffer.
#pragma once

#include <vector>

#include "transport/rdma/fabric.h"
#include "transport/transport.h"
#include "transport/wire.h"

namespace xhost::rdma {

// The chunks under way to one peer. More hide more latency, and pin more memory. Each peer has its
// own share, so that a stopped one holds up no other.
inline constexpr size_t kWindow = 16;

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
  BouncePool::Buffer bounce;                   // Null if it is in place.
  std::unique_ptr<Registration> registration;  // Ends before the buffer does.

  void Release(BouncePool& pool) {
    registration.reset();
    pool.Return(std::move(bounce));
  }
};

// The application's memory behind a prefix of these bytes, or nothing if they are better bounced.
std::span<char> InPlace(const Payload& payload, uint64_t at, uint64_t bytes);

// How many of these bytes come before the next piece that can move in place.
uint64_t BytesToBounce(const Payload& payload, uint64_t at, uint64_t bytes);

}  // namespace xhost::rdma
