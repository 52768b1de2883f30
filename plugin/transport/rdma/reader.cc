#include "transport/rdma/reader.h"

namespace xhost::rdma {
namespace {

// A read also fails when its sender gives up, dies or changes its address, and the control
// connection soon says so. So the fabric is blamed only after pauses that double, 2.5 s in all.
constexpr Duration kFirstPause = 10ms;
constexpr int kMostRetries = 8;

}  // namespace

void Reader::OnSource(int peer, std::string_view address) {
  Inflow& flow = peers_.at(peer);
  if (!flow.source.empty()) CloseEndpoint();  // Reads from the old one might never end.
  flow.source = address;
  flow.resume_at = {};
}

Failure Reader::OnGrant(std::shared_ptr<Parcel> parcel, uint64_t at, const Grant& grant) {
  Inflow& flow = peers_.at(parcel->peer);
  if (flow.source.empty()) return ProtocolError("a grant without an address");
  if (flow.reads.size() >= kWindow) return ProtocolError("too many grants");
  if (parcel->payload.closed()) {  // Its call has failed, and wants no more.
    flow.control->Send(FrameKind::kTaken, parcel->id, at);
    return {};
  }
  uint64_t due = parcel->moved, size = parcel->payload.lent();
  for (const Read& read : flow.reads) due += read.parcel == parcel ? read.size : 0;
  if (at != due || at >= size || grant.size == 0 ||
      grant.size > std::min<uint64_t>(size - at, kChunkBytes)) {
    return ProtocolError(Cat("a grant of ", grant.size, " bytes at offset ", at, " of ", size));
  }
  flow.reads.push_back({{parcel, at, grant.size}, grant});
  parcel->payload.OnClose([this, closing = parcel.get()] { Stop(*closing); });
  return {};
}

bool Reader::busy() const {
  return std::ranges::any_of(peers_, [](const auto& entry) { return !entry.second.reads.empty(); });
}

bool Reader::stuck(int peer) const {
  const std::list<Read>& reads = peers_.at(peer).reads;
  return !reads.empty() && reads.front().state == Read::kWaiting;
}

bool Reader::Poll(Time now) {
  if (!busy()) return false;
  bool progress = false;
  while (endpoint_ && Reap(now)) progress = true;
  for (auto& [peer, flow] : peers_) {
    for (; !flow.reads.empty() && flow.reads.front().state == Read::kDone; flow.reads.pop_front()) {
      Deliver(flow, flow.reads.front());
      progress = true;
    }
    if (now >= flow.resume_at) progress |= StartReads(flow, now);
  }
  return progress;
}

// Takes one completion, if there is any.
bool Reader::Reap(Time now) {
  auto [context, failure] = endpoint_->Poll();
  if (!context && !failure) return false;
  for (auto& [peer, flow] : peers_) {
    for (Read& read : flow.reads) {
      if (read.state != Read::kStarted || (context && context != &read.context)) continue;
      if (failure) {
        Retry(flow, read, *failure, now);
        return false;
      }
      read.state = Read::kDone;
      flow.failures = 0;
      return true;
    }
  }
  return false;
}

bool Reader::StartReads(Inflow& flow, Time now) {
  bool any = false;
  for (Read& read : flow.reads) {
    if (read.state != Read::kWaiting) continue;
    Payload::Access access(read.parcel->payload);
    if (!access) continue;
    if (Failure failure = Prepare(flow, read)) {
      events_.ParcelChanged(read.parcel->ticket, failure);
      break;
    }
    Result<bool> started = endpoint_->Read(flow.source, read.grant, read.part, read.context);
    if (!started) Retry(flow, read, started.error(), now);
    if (!started || !*started) break;
    read.state = Read::kStarted;
    any = read.tried = true;
  }
  return any;
}

Failure Reader::Prepare(const Inflow& flow, Read& read) {
  if (!endpoint_) {
    XHOST_ASSIGN(opened, fabric_.OpenEndpoint());
    endpoint_ = std::move(opened);
  }
  if (read.span) return {};
  std::span<char> memory = InPlace(read.parcel->payload, read.at, read.size);
  if (memory.size() < read.size) {
    read.bounce = pool_.Take();
    memory = {read.bounce.get(), read.size};
  }
  uint64_t end = read.parcel->payload.lent();
  return Register(fabric_, Fabric::Use::kDestination, read, memory, end, flow.reads);
}

// On `verbs`, one failed read leaves its connection unusable.
void Reader::Retry(Inflow& flow, const Read& read, const Error& error, Time now) {
  CloseEndpoint();
  if (flow.failures == kMostRetries) {
    events_.ParcelChanged(read.parcel->ticket, error);
    flow.failures = 0;
  }
  flow.resume_at = now + kFirstPause * (1 << flow.failures++);
}

void Reader::Deliver(Inflow& flow, Read& read) {
  Parcel& parcel = *read.parcel;
  if (Payload::Access access{parcel.payload}) {
    if (read.bounce) parcel.payload.Scatter(read.at, read.bounce.get(), read.size);
    parcel.moved += read.size;
  }
  read.Release(pool_);
  flow.pulse->Beat();
  bool broken_off = read.tried && read.state != Read::kDone;
  flow.control->Send(broken_off ? FrameKind::kDropped : FrameKind::kTaken, parcel.id, read.at);
}

// The parcel is closed. Its chunks are still answered, since its channel may be healthy.
void Reader::Stop(Parcel& parcel) {
  Inflow& flow = peers_.at(parcel.peer);
  flow.reads.remove_if([&](Read& read) {
    if (read.parcel.get() != &parcel) return false;
    if (read.state == Read::kStarted) CloseEndpoint();
    // How much it wrote is unknown, but no byte moved would promise an unchanged destination.
    if (read.tried && !read.bounce && parcel.moved == 0) parcel.moved = 1;
    Deliver(flow, read);
    return true;
  });
}

// Reading a chunk again does no harm: sums are made only from a bounce buffer that is complete.
void Reader::CloseEndpoint() {
  endpoint_.reset();
  for (auto& [peer, flow] : peers_) {
    for (Read& read : flow.reads) {
      if (read.state == Read::kStarted) read.state = Read::kWaiting;
    }
  }
}

}  // namespace xhost::rdma
