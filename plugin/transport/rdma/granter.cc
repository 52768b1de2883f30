#include "transport/rdma/granter.h"

namespace xhost::rdma {

void Granter::Extend(std::shared_ptr<Parcel> parcel, uint64_t begin, std::vector<Mark>) {
  uint64_t end = parcel->payload.supplied();
  if (begin >= end) return;
  parcel->payload.OnClose([this, closing = parcel.get()] { Revoke(*closing); });
  peers_.at(parcel->peer).waiting[parcel->tag].push_back({parcel, begin, end});
}

bool Granter::busy() const {
  return std::ranges::any_of(peers_, [](const auto& entry) { return entry.second.busy(); });
}

bool Granter::Poll() {
  bool progress = false, serving = false;
  for (auto& [peer, flow] : peers_) {
    if (!flow.busy()) continue;
    serving = true;
    if (!flow.knows_address) {
      progress = true;
      if (Failure failure = Announce(flow)) {
        for (const Chunk& chunk : flow.granted)
          events_.ParcelChanged(chunk.parcel->ticket, failure);
        for (const auto& [tag, ranges] : std::exchange(flow.waiting, {})) {
          for (const Range& range : ranges) events_.ParcelChanged(range.parcel->ticket, failure);
        }
      }
    }
    // One chunk a round, so that the peer reads it while we prepare the next.
    if (!flow.waiting.empty() && flow.granted.size() < kWindow) {
      progress = true;
      GrantNext(flow);
    }
  }
  // A read that fails here fails at its reader too, which deals with it.
  if (serving && endpoint_) endpoint_->Poll();
  return progress;
}

Failure Granter::Announce(Outflow& flow) {
  if (!endpoint_) {
    XHOST_ASSIGN(opened, fabric_.OpenEndpoint());
    endpoint_ = std::move(opened);
  }
  flow.control->Send(FrameKind::kSource, 0, 0, endpoint_->address());
  flow.knows_address = true;
  return {};
}

void Granter::GrantNext(Outflow& flow) {
  auto turn = flow.waiting.upper_bound(flow.last_tag);
  if (turn == flow.waiting.end()) turn = flow.waiting.begin();
  auto& [tag, ranges] = *turn;
  flow.last_tag = tag;
  std::shared_ptr<Parcel> parcel = ranges.front().parcel;
  if (Failure failure = GrantChunk(flow, ranges.front())) {
    events_.ParcelChanged(parcel->ticket, failure);
    std::erase_if(ranges, [&](const Range& range) { return range.parcel == parcel; });
  } else if (parcel->payload.closed() || ranges.front().next == ranges.front().end) {
    ranges.pop_front();
  }
  if (ranges.empty()) flow.waiting.erase(turn);
}

Failure Granter::GrantChunk(Outflow& flow, Range& range) {
  Payload& payload = range.parcel->payload;
  Payload::Access access(payload);
  if (!access) return {};
  Chunk chunk{range.parcel, range.next};
  uint64_t most = std::min<uint64_t>(range.end - range.next, kChunkBytes);
  std::span<char> memory = InPlace(payload, chunk.at, most);
  if (memory.empty()) {
    chunk.bounce = pool_.Take();
    memory = {chunk.bounce.get(), BytesToBounce(payload, chunk.at, most)};
    payload.Gather(chunk.at, memory.data(), memory.size());
  }
  XHOST_TRY(Register(fabric_, Fabric::Use::kSource, chunk, memory, range.end, flow.granted));
  flow.control->Send(FrameKind::kGrant, range.parcel->id, chunk.at,
                     BodyWriter().Put(chunk.part.grant).Take());
  range.next += chunk.size = memory.size();
  flow.granted.push_back(std::move(chunk));
  return {};
}

std::shared_ptr<Parcel> Granter::OnTaken(int peer, const FrameHeader& header) {
  Outflow& flow = peers_.at(peer);
  // Only a parcel's oldest chunk: `moved` tells a staged sender which memory it may take back.
  auto chunk = std::ranges::find(flow.granted, header.id, [](Chunk& c) { return c.parcel->id; });
  if (chunk == flow.granted.end() || chunk->at != header.value) return nullptr;
  if (header.kind == FrameKind::kDropped) CloseEndpoint();
  // A card serves reads unaided, so the provider may not yet have greeted a new connection. Left
  // until we close, its greeting could arrive while the peer is closing too, and crash that.
  if (endpoint_ && flow.granted.size() == 1) endpoint_->Poll();
  std::shared_ptr<Parcel> parcel = chunk->parcel;
  parcel->moved += chunk->size;
  // Only now is it certain that the memory was the source's for as long as the peer read it.
  flow.control->Send(FrameKind::kEnd, header.id, chunk->size);
  chunk->Release(pool_);
  flow.granted.erase(chunk);
  return parcel;
}

void Granter::Revoke(const Parcel& parcel) {
  std::list<Chunk>& granted = peers_.at(parcel.peer).granted;
  auto affected = [&](const Chunk& chunk) { return chunk.parcel.get() == &parcel; };
  if (std::ranges::none_of(granted, affected)) return;
  CloseEndpoint();
  granted.remove_if(affected);
}

// The other chunks' keys stay good, and their peers read them again at the next address.
void Granter::CloseEndpoint() {
  endpoint_.reset();
  for (auto& [peer, flow] : peers_) flow.knows_address = false;
}

}  // namespace xhost::rdma
