#include "memory/payload.h"

#include <sys/mman.h>

#include <cstring>

namespace xhost {
namespace {

// Larger steps spill faster; smaller ones notice sooner that the peer has made room.
constexpr uint64_t kSpillStep = 128 << 10;
constexpr uint64_t kHugePage = 2 << 20;

}  // namespace

void Payload::Add(Piece piece) {
  if (piece.region.size() == 0) return;
  piece.start = size_;
  piece.live = piece.region.size();
  size_ += piece.live;
  plain_ &= piece.region.plain() && !piece.staged;
  staged_ |= piece.staged;
  uint64_t key = uint64_t{piece.leaf} << 32 ^ static_cast<uint64_t>(piece.src_device) << 16 ^
                 static_cast<uint64_t>(piece.dst_device);
  if (!piece.staged || key != run_key_) {
    shape_ = shape();
    run_size_ = 0;
  }
  run_key_ = key;
  run_size_ += piece.live;
  late_ |= piece.awaits != 0;
  ready_ += !late_;
  pieces_.push_back(std::move(piece));
}

Digest Payload::shape() const {
  Digest shape = shape_;
  if (run_size_) {
    shape.Mix(run_size_);
    shape.Mix(run_key_);
  }
  return shape;
}

void Payload::Lend(void* address) {
  pieces_[ready_].region.set_base(address);
  pieces_[ready_++].awaits = 0;
}

void Payload::Supply(std::span<void* const> addresses) {
  for (; ready_ < pieces_.size() && pieces_[ready_].awaits <= addresses.size(); ++ready_) {
    Piece& piece = pieces_[ready_];
    if (piece.awaits) piece.region.set_base(addresses[std::exchange(piece.awaits, 0) - 1]);
  }
}

void Payload::DropLeaves(const std::unordered_set<uint32_t>& leaves) {
  std::erase_if(pieces_, [&](const Piece& piece) { return leaves.contains(piece.leaf); });
  size_ = 0;
  for (Piece& piece : pieces_) piece.start = std::exchange(size_, size_ + piece.region.size());
  unspilled_ = spill_ ? pieces_.size() : 0;
  ready_ = std::ranges::find_if(pieces_, &Piece::awaits) - pieces_.begin();
}

template <class Visit>
void Payload::ForEachPiece(uint64_t at, uint64_t bytes, Visit visit) const {
  if (bytes == 0) return;
  auto piece = std::ranges::upper_bound(pieces_, at, {}, &Piece::start) - 1;
  for (at -= piece->start; bytes; ++piece, at = 0) {
    uint64_t length = std::min(bytes, piece->region.size() - at);
    if (!visit(*piece, at, length)) return;
    bytes -= length;
  }
}

void Payload::Gather(uint64_t at, char* out, uint64_t bytes) const {
  ForEachPiece(at, bytes, [&](const Piece& piece, uint64_t from, uint64_t length) {
    uint64_t live = from < piece.live ? std::min(length, piece.live - from) : 0;
    if (live) piece.region.Gather(from, out, live);
    if (live < length) std::memcpy(out + live, piece.spill + from + live, length - live);
    out += length;
    return true;
  });
}

void Payload::Scatter(uint64_t at, const char* in, uint64_t bytes) {
  ForEachPiece(at, bytes, [&](const Piece& piece, uint64_t from, uint64_t length) {
    const Region& region = piece.region;
    const uint64_t granule = region.granule();
    while (length) {
      uint64_t have = from % granule;
      uint64_t step = length - length % granule;
      if (have == 0 && step) {
        region.Scatter(from, in, step);
      } else {
        step = std::min(length, granule - have);
        std::memcpy(partial_ + have, in, step);
        if (have + step == granule) region.Scatter(from - have, partial_, granule);
      }
      in += step;
      from += step;
      length -= step;
    }
    return true;
  });
}

size_t Payload::Map(uint64_t at, uint64_t bytes, uint64_t shortest_run,
                    std::span<iovec> spans) const {
  size_t used = 0;
  bool full = false;
  auto add = [&](char* data, uint64_t length) {
    if (used && static_cast<char*>(spans[used - 1].iov_base) + spans[used - 1].iov_len == data) {
      spans[used - 1].iov_len += length;
    } else if (used < spans.size()) {
      spans[used++] = {data, length};
    } else {
      full = true;
    }
    return !full;
  };
  ForEachPiece(at, bytes, [&](const Piece& piece, uint64_t from, uint64_t length) {
    const Region& region = piece.region;
    uint64_t live = from < piece.live ? std::min(length, piece.live - from) : 0;
    if (live) {
      if (!region.plain() || (region.run() < shortest_run && !region.dims().empty())) return false;
      region.ForEachRun(from, live,
                        [&](uint64_t i, uint64_t n) { return add(region.base() + i, n); });
    }
    return !full && (live == length || add(piece.spill + from + live, length - live));
  });
  return used;
}

void Payload::Close() {
  closed_ = true;  // First, so that a stream of new accesses cannot starve us.
  if (stop_) std::exchange(stop_, nullptr)();
  std::unique_lock lock(gate_);  // Waits for those under way.
  spill_.reset();
}

bool Payload::CloseUntouched(std::span<Payload* const> payloads) {
  std::vector<std::unique_lock<std::shared_mutex>> locks;
  for (Payload* payload : payloads) {
    if (payload->touched_) return false;
    locks.emplace_back(payload->gate_);
    if (payload->touched_) return false;
  }
  for (Payload* payload : payloads) payload->closed_ = true;
  return true;
}

Failure Payload::PrepareSnapshot() {
  uint64_t bytes = 0;
  for (const Piece& piece : pieces_) bytes += piece.snapshot ? piece.live : 0;
  if (bytes == 0) return {};
  // Only the pages that are spilled to become resident.
  bool huge = bytes >= kHugePage;
  void* memory = nullptr;
  if (int error = posix_memalign(&memory, huge ? kHugePage : 64, bytes)) {
    return SystemError(Cat("allocating ", bytes, " bytes to gather into"), error);
  }
  spill_.reset(static_cast<char*>(memory));
  if (huge) madvise(memory, bytes, MADV_HUGEPAGE);
  char* next = spill_.get();
  for (Piece& piece : pieces_) {
    if (piece.snapshot) piece.spill = std::exchange(next, next + piece.live);
  }
  unspilled_ = pieces_.size();
  return {};
}

bool Payload::NeedsSpill(uint64_t sent) {
  for (; unspilled_ && !closed_; --unspilled_) {
    const Piece& piece = pieces_[unspilled_ - 1];
    if (piece.snapshot && piece.live) return piece.start + piece.live > sent;
  }
  return false;
}

void Payload::Spill() {
  Piece& piece = pieces_[unspilled_ - 1];
  uint64_t step = std::min(piece.live, kSpillStep);
  piece.live -= step;
  piece.region.Gather(piece.live, piece.spill + piece.live, step);
}

}  // namespace xhost
