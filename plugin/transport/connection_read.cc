// The incoming half of a Connection. Nothing that a peer sends is used before it is checked.
#include <array>

#include "base/text.h"
#include "memory/copy.h"
#include "transport/connection.h"

namespace xhost {
namespace {

constexpr size_t kBufferBytes = 64 << 10;
// Fetched along with the end of a chunk: its kEnd, or the next chunk's header.
constexpr size_t kPeekBytes = sizeof(FrameHeader);
// Well below any sensible timeout.
constexpr Duration kMovingInterval = 20ms;

}  // namespace

Result<bool> Connection::Read(Time now) {
  size_t readable = stream_->Readable();
  if (readable == 0) return false;
  if (parsed_ == filled_) {
    parsed_ = filled_ = 0;
    if (buffer_.size() != kBufferBytes) buffer_ = std::vector<char>(kBufferBytes);
  }

  if (incoming_left_ && incoming_) {
    XHOST_ASSIGN(count, ReadInPlace(readable, now));
    if (count) {
      XHOST_TRY(Parse(now));
      return true;
    }
    if (stream_->Readable() == 0) return false;
  }

  // The buffer grows with the bytes that arrive, never with the size that a header claims.
  size_t wanted = std::max<uint64_t>({stream_->traits().read_ahead, filled_ - parsed_,
                                      std::min<uint64_t>(incoming_left_, kBufferBytes)});
  if (parsed_) {
    std::memmove(buffer_.data(), buffer_.data() + parsed_, filled_ - parsed_);
    filled_ -= std::exchange(parsed_, 0);
  }
  buffer_.resize(std::max(buffer_.size(), filled_ + wanted));
  iovec span{buffer_.data() + filled_, wanted};
  XHOST_ASSIGN(count, stream_->Read({&span, 1}, false));
  filled_ += count;
  XHOST_TRY(Parse(now));
  return count > 0;
}

// Reads straight into the destination, if its memory suits that. The buffer is empty.
Result<size_t> Connection::ReadInPlace(size_t readable, Time now) {
  std::shared_ptr<Parcel> parcel = incoming_;
  Payload::Access access(parcel->payload);
  if (!access) return size_t{0};
  std::array<iovec, 512> spans;
  size_t used = parcel->payload.Map(incoming_at_, std::min<uint64_t>(incoming_left_, readable),
                                    stream_->traits().shortest_run, std::span(spans).first(511));
  if (used == 0) return size_t{0};
  size_t mapped = 0;
  for (size_t i = 0; i < used; ++i) mapped += spans[i].iov_len;
  if (mapped == incoming_left_) spans[used++] = {buffer_.data(), kPeekBytes};

  XHOST_ASSIGN(count,
               stream_->Read(std::span(spans).first(used), parcel->payload.size() >= kBulkBytes));
  if (count > mapped) filled_ = count - mapped;
  if (count) Received(std::min(count, mapped), now);
  return count;
}

void Connection::Received(uint64_t bytes, Time now) {
  if (incoming_) incoming_->moved += bytes;
  incoming_at_ += bytes;
  incoming_left_ -= bytes;
  if (incoming_left_ == 0) incoming_.reset();
  traffic_->in.Beat(now);
  if (now >= next_moving_ && control_.empty()) {
    Send(FrameKind::kMoving, 0);
    next_moving_ = now + kMovingInterval;
  }
}

Failure Connection::BeginData(const FrameHeader& header) {
  incoming_ = handler_.FindReceive(header.id);
  incoming_at_ = header.value;
  incoming_left_ = header.size;
  if (!incoming_) return {};
  const Payload& payload = incoming_->payload;
  uint64_t room = payload.staged() && !payload.closed() ? payload.lent() : payload.size();
  if (header.value > room || header.size > room - header.value ||
      (!payload.plain() && header.value != incoming_->moved)) {
    return ProtocolError(
        Cat(header.size, " bytes at offset ", header.value, " of ", payload.size()));
  }
  return {};
}

Failure Connection::Parse(Time now) {
  while (size_t available = filled_ - parsed_) {
    const char* next = buffer_.data() + parsed_;
    if (incoming_left_) {
      uint64_t bytes = std::min<uint64_t>(available, incoming_left_);
      if (incoming_) {
        if (Payload::Access access{incoming_->payload}) {
          incoming_->payload.Scatter(incoming_at_, next, bytes);
        }
      }
      parsed_ += bytes;
      Received(bytes, now);
      continue;
    }

    FrameHeader header;
    if (available < sizeof header) break;
    std::memcpy(&header, next, sizeof header);
    if (!WithinLimits(header)) {
      return ProtocolError(
          Cat("a frame of kind ", static_cast<uint32_t>(header.kind), " and size ", header.size));
    }
    size_t body = header.kind == FrameKind::kData ? 0 : header.size;
    if (available < sizeof header + body) break;
    parsed_ += sizeof header + body;
    switch (header.kind) {
      case FrameKind::kData:
        XHOST_TRY(BeginData(header));
        break;
      case FrameKind::kEnd:
        XHOST_TRY(handler_.OnConfirmed(header.id, header.value));
        break;
      case FrameKind::kMoving:
        traffic_->out.Beat(now);
        break;
      default:
        XHOST_TRY(handler_.OnFrame(header, {next + sizeof header, body}));
    }
  }
  return {};
}

}  // namespace xhost
