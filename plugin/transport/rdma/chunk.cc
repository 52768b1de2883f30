#include "transport/rdma/chunk.h"

namespace xhost::rdma {
namespace {

// Shorter runs are cheaper to copy together than to register and read one by one.
constexpr uint64_t kInPlaceFromBytes = 128 << 10;

// A snapshot's memory goes back to the application before the peer has read it.
bool SuitsInPlace(const Piece& piece) {
  return !piece.snapshot && piece.region.plain() && piece.region.run() >= kInPlaceFromBytes;
}

auto PieceAfter(const Payload& payload, uint64_t at) {
  return std::ranges::upper_bound(payload.pieces(), at, {}, &Piece::start);
}

}  // namespace

BouncePool::Buffer BouncePool::Take() {
  if (spare_.empty()) return std::make_unique_for_overwrite<char[]>(kChunkBytes);
  Buffer buffer = std::move(spare_.back());
  spare_.pop_back();
  return buffer;
}

void BouncePool::Return(Buffer buffer) {
  if (buffer && spare_.size() < kWindow) spare_.push_back(std::move(buffer));
}

bool Chunk::SpanCovers(std::span<char> memory) const {
  return span && span->data <= memory.data() &&
         memory.data() + memory.size() <= span->data + span->grant.size;
}

void Chunk::TakePart(std::shared_ptr<Registration> covering, std::span<char> memory) {
  span = std::move(covering);
  part.data = memory.data();
  part.grant = {span->grant.address + (memory.data() - span->data), span->grant.key, memory.size()};
  part.descriptor = span->descriptor;
}

std::span<char> InPlace(const Payload& payload, uint64_t at, uint64_t bytes) {
  const Piece& piece = *std::prev(PieceAfter(payload, at));
  if (!SuitsInPlace(piece)) return {};
  std::span<char> run;
  at -= piece.start;
  piece.region.ForEachRun(at, std::min(bytes, piece.region.size() - at),
                          [&](uint64_t offset, uint64_t length) {
                            run = {piece.region.base() + offset, length};
                            return false;
                          });
  return run;
}

uint64_t BytesToBounce(const Payload& payload, uint64_t at, uint64_t bytes) {
  for (auto piece = PieceAfter(payload, at);
       piece != payload.pieces().end() && piece->start < at + bytes; ++piece) {
    if (SuitsInPlace(*piece)) return piece->start - at;
  }
  return bytes;
}

}  // namespace xhost::rdma
