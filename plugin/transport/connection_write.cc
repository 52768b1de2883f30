// The outgoing half of a Connection.
#include <array>

#include "memory/copy.h"
#include "transport/connection.h"

namespace xhost {
namespace {

// Parcels up to this size are copied next to their frames, so that many leave in one write.
constexpr uint64_t kInlineBytes = 16 << 10;

void AppendFrame(std::string& out, FrameKind kind, uint64_t id, uint64_t value, size_t size) {
  FrameHeader header{kind, static_cast<uint32_t>(size), id, value};
  out.append(reinterpret_cast<const char*>(&header), sizeof header);
}

}  // namespace

void Connection::Send(FrameKind kind, uint64_t id, uint64_t value, std::string_view body) {
  AppendFrame(control_, kind, id, value, body.size());
  control_ += body;
}

void Connection::Extend(std::shared_ptr<Parcel> parcel, uint64_t begin, std::vector<Mark>) {
  uint64_t end = parcel->payload.supplied();
  if (begin < end) SubmitRange(std::move(parcel), begin, end);
}

void Connection::SubmitRange(std::shared_ptr<Parcel> parcel, uint64_t begin, uint64_t end) {
  auto found = queue_of_tag_.find(parcel->tag);
  if (found == queue_of_tag_.end()) {
    auto queue = queues_.insert(queues_.end(), Queue{parcel->tag, {}});
    found = queue_of_tag_.emplace(queue->tag, queue).first;
  }
  found->second->ranges.push_back({std::move(parcel), begin, begin, end});
}

std::vector<std::shared_ptr<Parcel>> Connection::Detach() {
  std::vector<std::shared_ptr<Parcel>> unsent;
  for (Queue& queue : queues_) {
    for (Range& range : queue.ranges) unsent.push_back(std::move(range.parcel));
  }
  queue_of_tag_.clear();
  queues_.clear();
  stream_.reset();
  incoming_.reset();
  head_ = control_ = {};
  buffer_ = {};
  sent_ = chunk_left_ = parsed_ = filled_ = incoming_left_ = 0;
  return unsent;
}

// Accounts for bytes of the current chunk. The caller keeps the parcel alive.
void Connection::Advance(uint64_t bytes) {
  Queue& queue = queues_.front();
  Range& range = queue.ranges.front();
  bool closed = range.parcel->payload.closed();
  range.next += bytes;
  chunk_left_ -= bytes;
  if (!closed) range.parcel->moved += bytes;
  if (chunk_left_) return;
  if (closed || range.next == range.end) {
    if (!closed) Send(FrameKind::kEnd, range.parcel->id, range.end - range.begin);
    if (range.parcel->payload.late()) handler_.OnRangeWritten(*range.parcel);
    queue.ranges.pop_front();
  }
  if (queue.ranges.empty()) {
    queue_of_tag_.erase(queue.tag);
    queues_.pop_front();
  } else {
    queues_.splice(queues_.end(), queues_, queues_.begin());
  }
}

// A chunk that has been announced must be sent, so a closed parcel's is padded with zeros.
void Connection::CopyIntoHead(Payload::Access& access) {
  const Range& range = queues_.front().ranges.front();
  uint64_t bytes = std::min(chunk_left_, kPackBytes);
  head_.resize(head_.size() + bytes);
  if (access) range.parcel->payload.Gather(range.next, head_.data() + head_.size() - bytes, bytes);
  Advance(bytes);
}

// Between chunks: takes the control frames and small parcels, up to the next large chunk's header.
void Connection::FillHead() {
  while (chunk_left_ == 0) {
    head_ += control_;
    control_.clear();
    if (queues_.empty() || head_.size() >= kPackBytes) return;
    const Range& range = queues_.front().ranges.front();
    std::shared_ptr<Parcel> parcel = range.parcel;
    Payload::Access access(parcel->payload);
    if (!access) {
      Advance(0);
      continue;
    }
    chunk_left_ = std::min<uint64_t>(range.end - range.next, kChunkBytes);
    AppendFrame(head_, FrameKind::kData, parcel->id, range.next, chunk_left_);
    if (chunk_left_ <= kInlineBytes) CopyIntoHead(access);
  }
}

bool Connection::Write(Time now) {
  if (!has_output()) return false;
  size_t room = stream_->Writable();
  if (room == 0) return false;
  if (sent_ == head_.size()) {
    sent_ = 0;
    head_.clear();
    if (head_.capacity() > 4 * kPackBytes) head_.shrink_to_fit();
    if (control_.empty() && control_.capacity() > 4 * kPackBytes) control_.shrink_to_fit();
    FillHead();
  }

  std::array<iovec, 512> spans;
  size_t count = 1;
  std::shared_ptr<Parcel> parcel;
  std::optional<Payload::Access> access;
  if (chunk_left_) {
    const Range& range = queues_.front().ranges.front();
    parcel = range.parcel;
    access.emplace(parcel->payload);
    if (*access) {
      count += parcel->payload.Map(range.next, std::min<uint64_t>(chunk_left_, room),
                                   stream_->traits().shortest_run, std::span(spans).subspan(1));
    }
    if (count == 1 && sent_ == 0 && head_.size() < kPackBytes) CopyIntoHead(*access);
  }
  spans[0] = {head_.data() + sent_, head_.size() - sent_};
  if (count == 1 && spans[0].iov_len == 0) return true;  // Only closed parcels were queued.

  size_t written = stream_->Write(std::span(spans).first(count));
  size_t of_head = std::min(written, spans[0].iov_len);
  sent_ += of_head;
  if (written > of_head) Advance(written - of_head);
  if (written && parcel) traffic_->out.Beat(now);
  return written > 0;
}

}  // namespace xhost
