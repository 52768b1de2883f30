#include "transport/local.h"

#include <cstring>

#include "memory/copy.h"

namespace xhost {
namespace {

constexpr uint64_t kCopySlice = 1 << 20;  // Between chances for other work.
constexpr uint64_t kShortestRun = 1024;   // Shorter runs are faster packed than looked up.

}  // namespace

// Never crosses from one piece to the next, because the next may read what this one writes.
uint64_t LocalCopier::CopySome(Parcel& parcel, uint64_t limit) {
  uint64_t at = parcel.moved;
  const auto& pieces = parcel.payload.pieces();
  const Piece& piece = *(std::ranges::upper_bound(pieces, at, {}, &Piece::start) - 1);
  limit = std::min(limit, piece.start + piece.region.size() - at);

  iovec from, to;
  bool direct_from = parcel.source.Map(at, limit, kShortestRun, {&from, 1});
  bool direct_to =
      parcel.payload.Map(at, direct_from ? from.iov_len : limit, kShortestRun, {&to, 1});
  if (direct_from && direct_to) {
    auto *out = static_cast<char*>(to.iov_base), *in = static_cast<char*>(from.iov_base);
    parcel.payload.size() >= kBulkBytes ? BulkCopy(out, in, to.iov_len)
                                        : void(std::memcpy(out, in, to.iov_len));
    return to.iov_len;
  }
  if (direct_to) {
    parcel.source.Gather(at, static_cast<char*>(to.iov_base), to.iov_len);
    return to.iov_len;
  }
  if (!direct_from) {
    packed_.resize(kPackBytes);
    from = {packed_.data(), std::min(limit, kPackBytes)};
    parcel.source.Gather(at, packed_.data(), from.iov_len);
  }
  parcel.payload.Scatter(at, static_cast<char*>(from.iov_base), from.iov_len);
  return from.iov_len;
}

std::shared_ptr<Parcel> LocalCopier::Poll() {
  std::shared_ptr<Parcel> parcel = std::move(parcels_.front());
  parcels_.pop_front();
  Payload::Access access(parcel->payload);
  if (!access) return nullptr;
  uint64_t stop = std::min(parcel->movable(), parcel->moved + kCopySlice);
  while (parcel->moved < stop) parcel->moved += CopySome(*parcel, stop - parcel->moved);
  FinishBulkCopies();
  if (stop == parcel->movable()) return parcel;
  parcels_.push_back(parcel);
  return nullptr;
}

}  // namespace xhost
