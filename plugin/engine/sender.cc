#include "engine/sender.h"

#include <unordered_set>

namespace xhost {
namespace {

// How many calls of a channel may be planned ahead. More hides more of the network's latency, and
// makes each step of the channel slower.
constexpr size_t kIntroducedAhead = 64;

}  // namespace

void Sender::Post(Message& message) {
  auto entry = channels_.Open(message.tag());
  Channel& channel = entry->second;
  if (channel.failure) {
    if (channel.allowance == 0) {
      peer_.End(message, Inherited(*channel.failure));
      return channels_.Tidy(entry);
    }
    --channel.allowance;
  }
  channel.unmatched.push_back(&message);
  channel.late |= !message.call->bound;
  message.admitted = channel.moving.size() + channel.unmatched.size() <= kMaxUnfinishedSends;
  Advance(entry);
}

Failure Sender::OnOffer(Offer offer) {
  if (++offers_ > kMaxUnmatchedReceives) return ProtocolError("too many unmatched receives");
  auto entry = channels_.Open(offer.tag);
  if (offer.incomplete()) {
    if (latest_side_ && *latest_side_ == *offer.side) offer.side = latest_side_;
    latest_side_ = offer.side;
    entry->second.late = true;
  }
  entry->second.offers.push_back(std::move(offer));
  Advance(entry);
  return {};
}

// If the open offer is gone, its channel has failed, and the receiver has been told.
void Sender::OnOfferCompleted(Offer offer) {
  auto entry = channels_.find(offer.tag);
  if (entry == channels_.end()) return;
  auto open = std::ranges::find(entry->second.offers, offer.id, &Offer::id);
  if (open == entry->second.offers.end() || !open->incomplete()) return;
  if (offer.kind == Offer::kOpen && open->kind != Offer::kAsking) return;
  *open = std::move(offer);
  Advance(entry);
}

bool Sender::CanMatch(const Call& call, const Offer& offer) {
  // A call that needs the peer's side would wait for ever for that of a refusal.
  if (call.refusal || (call.side && offer.refuses())) return true;
  return call.ready() && !offer.incomplete();
}

// Tells the two ends of each pair that is yet to be bound about each other.
void Sender::Introduce(Channel& channel) {
  auto offer = channel.offers.begin();
  size_t count = 0;
  for (Message* message : channel.unmatched) {
    if (offer == channel.offers.end() || ++count > kIntroducedAhead) return;
    const Call& call = *message->call;
    if (!message->met && !call.refusal && !offer->refuses()) {
      if (offer->incomplete() && !std::exchange(message->announced, true)) {
        peer_.Send(FrameKind::kDescribe, offer->id, call.side ? *call.side : std::string_view());
      }
      if (offer->kind != Offer::kAsking) peer_.Meet(*message, std::move(offer->side));
    }
    ++offer;
  }
}

// Takes every step that the channel can take, and forgets the channel if it is then idle.
void Sender::Advance(Channels::iterator entry) {
  Channel& channel = entry->second;
  auto& [moving, unmatched, offers, failure, allowance, advanced, late, listed] = channel;
  while (!unmatched.empty() && !offers.empty() &&
         CanMatch(*unmatched.front()->call, offers.front())) {
    Match(channel);
  }
  if (late) Introduce(channel);

  if (failure && allowance == 0 && unmatched.empty() && !offers.empty()) {
    peer_.Send(FrameKind::kSendFailed, offers.front().id,
               PeerServices::Complain(entry->first, *failure).Encode());
    offers_ -= offers.size();
    offers.clear();
  }

  if (!unmatched.empty() && !unmatched.back()->admitted) {
    size_t place = moving.size();
    for (auto m = unmatched.begin(); m != unmatched.end() && place++ < kMaxUnfinishedSends; ++m) {
      if (!std::exchange((*m)->admitted, true)) peer_.ledger().Touch(*(*m)->call);
    }
  }

  // NCCL pairs by order alone, so nothing overtakes a send that cannot be launched yet. One with
  // tied sources cannot: only the offer says whether they are wanted once or twice.
  if (entry->first.empty() && !unmatched.empty() && unmatched.back()->terms.cuda) {
    for (Message* message : unmatched) {
      if (!message->call->bound) break;
      if (message->transport || !message->launches_early()) continue;
      if (message->call->unmet || !message->call->src_ties.empty()) break;
      peer_.Launch(*message);
    }
  }
  channels_.Tidy(entry);
}

Failure Sender::Objection(Message& message, const Offer& offer) {
  if (const auto& refusal = message.call->refusal) {
    return peer_.MakeError({JaxXhost_PeerFailed, RefusalText(*refusal)});
  }
  if (offer.refuses() || !matched_.emplace(offer.id, &message).second) {
    return peer_.Heard({offer.tag, false, false, Printable(offer.reason), offer.cancelled});
  }
  bool theirs = IsStale(offer.provenance, message.provenance);
  if (!theirs && !IsStale(message.provenance, offer.provenance)) return {};
  std::string caller = peer_.name(), other = peer_.own_name();
  if (!theirs) caller.swap(other);
  return peer_.MakeError({JaxXhost_Mismatch, ExplainStale(offer.tag, caller, other)});
}

void Sender::Match(Channel& channel) {
  Message& message = *channel.unmatched.front();
  Offer offer = std::move(channel.offers.front());
  channel.offers.pop_front();
  --offers_;
  channel.moving.splice(channel.moving.end(), channel.unmatched, channel.unmatched.begin());
  message.parcel->id = offer.id;
  message.admitted = true;
  message.state = Message::kMoving;
  channel.advanced = message.since = Clock::now();
  peer_.ledger().Touch(*message.call);

  if (message.call->refusal && offer.kind == Offer::kRefused) {
    channel.moving.pop_back();
    return peer_.End(message);
  }
  message.held = offer.kind == Offer::kHeld && !message.terms.cuda;
  if (Failure error = Objection(message, offer)) {
    peer_.Send(FrameKind::kSendFailed, offer.id,
               PeerServices::Complain(offer.tag, *error).Encode());
    return FailMatched(channel, message, *error);
  }

  if (!Agrees(message, offer)) {
    message.state = Message::kDisputed;
    peer_.Send(FrameKind::kDisagree, offer.id,
               BodyWriter().Put(message.terms).Text(*message.description).Take());
    Error error =
        peer_.MakeError({JaxXhost_Mismatch, Cat("this process and ", peer_.name(),
                                                " disagree on a transfer", WithTag(offer.tag))});
    FailFrom(channel.unmatched, channel.unmatched.begin(), Inherited(error));
    channel.failure = error;
    channel.allowance = 0;
    return;
  }
  bool launches_now = message.terms.cuda && !offer.tag.empty() && message.parcel->payload.size();
  peer_.Send(FrameKind::kStart, offer.id, BodyWriter().Put(message.call->pages).Take(),
             launches_now);
  message.peer_takes_stripes = offer.terms.plain;
  if (!message.held && !message.transport && message.parcel->payload.size()) peer_.Launch(message);
  Finish(message);
}

void Sender::OnGo(uint64_t id, uint64_t bytes) {
  auto found = matched_.find(id);
  if (found == matched_.end()) return;
  Message& message = *found->second;
  Payload& payload = message.parcel->payload;
  uint64_t begin = payload.supplied();
  if (message.state != Message::kMoving || (!message.held && bytes <= begin)) return;
  payload.Grant(bytes);
  message.since = Clock::now();
  if (!std::exchange(message.held, false)) {
    if (message.transport && !message.terms.cuda) peer_.Extend(message, begin, {});
  } else if (payload.size()) {
    peer_.Launch(message);
  }
}

bool Sender::Agrees(Message& message, const Offer& offer) {
  Terms& terms = message.terms;
  Call& call = *message.call;
  terms.pages = call.pages;
  if (terms.description != offer.terms.description || terms.shape != offer.terms.shape ||
      terms.cuda != offer.terms.cuda || !MergePages(call.pages, offer.terms.pages)) {
    return false;
  }
  if (!offer.ties.empty()) {
    auto first = [&](uint32_t leaf) {
      auto tie = call.src_ties.find(leaf);
      return tie == call.src_ties.end() ? leaf : tie->second;
    };
    std::unordered_set<uint32_t> tied;
    for (const JaxXhost_Tie& tie : offer.ties) {
      if (message.transport || first(tie.leaf) != first(tie.first)) return false;
      tied.insert(tie.leaf);
    }
    message.parcel->payload.DropLeaves(tied);
  }
  return message.parcel->payload.size() == offer.terms.size;
}

// A CUDA send vouches for its bytes once its stream has passed them without an abort.
void Sender::Finish(Message& message) {
  if (message.state != Message::kMoving || !message.terms.cuda || !message.transport) return;
  if (!message.parcel->Passed(Parcel::kFinished) || std::exchange(message.confirmed, true)) return;
  peer_.Send(FrameKind::kEnd, message.parcel->id, {}, message.parcel->payload.size());
}

void Sender::Examine(Message& message) {
  Finish(message);
  Advance(channels_.find(message.tag()));
}

Failure Sender::OnDone(uint64_t id) {
  auto found = matched_.find(id);
  if (found == matched_.end()) return {};  // It has failed here meanwhile.
  Message& message = *found->second;
  Payload& payload = message.parcel->payload;
  payload.Quiesce();  // A stripe may not have counted its last bytes yet.
  bool sent = message.terms.cuda ? message.confirmed : message.parcel->moved == payload.size();
  if (message.state != Message::kMoving || (payload.size() && !sent)) {
    return ProtocolError("it acknowledged unsent bytes");
  }
  matched_.erase(found);
  auto entry = channels_.find(message.tag());
  entry->second.moving.erase(std::ranges::find(entry->second.moving, &message));
  entry->second.advanced = Clock::now();
  peer_.End(message);
  Advance(entry);
  return {};
}

void Sender::Break(Channel& channel, const Error& error, size_t allowance) {
  channel.allowance = channel.failure ? std::min(channel.allowance, allowance) : allowance;
  if (!channel.failure) channel.failure = error;
}

void Sender::FailFrom(MessageQueue& queue, MessageQueue::iterator first, const Error& error) {
  MessageQueue failed;
  failed.splice(failed.end(), queue, first, queue.end());
  for (Message* message : failed) {
    auto found = matched_.find(message->parcel->id);
    if (found != matched_.end() && found->second == message) matched_.erase(found);
    peer_.End(*message, error);
  }
}

// The receiver knows, or is being told, and fails its later receives by itself.
void Sender::FailMatched(Channel& channel, Message& message, const Error& error) {
  Break(channel, error, 0);
  FailFrom(channel.moving, std::ranges::find(channel.moving, &message), error);
  FailFrom(channel.unmatched, channel.unmatched.begin(), Inherited(error));
}

void Sender::Fail(Message& message, const Error& error) {
  auto entry = channels_.find(message.tag());
  Channel& channel = entry->second;
  if (message.state == Message::kPosted) {
    // Earlier sends go on. The receiver hears of it when its offer comes to this place.
    Break(channel, error, 0);
    channel.failure = error;  // Any failure before it in time lies behind it in the channel.
    FailFrom(channel.unmatched, std::ranges::find(channel.unmatched, &message), error);
  } else {
    peer_.Send(FrameKind::kSendFailed, message.parcel->id,
               PeerServices::Complain(message.tag(), error).Encode());
    FailMatched(channel, message, error);
  }
  Advance(entry);
}

void Sender::OnReceiveFailed(uint64_t id, const Complaint& complaint) {
  auto entry = channels_.Open(complaint.tag);
  Channel& channel = entry->second;
  Error error = peer_.Heard(complaint);
  auto found = matched_.find(id);
  auto offer = std::ranges::find(channel.offers, id, &Offer::id);

  if (offer != channel.offers.end()) {
    // Earlier offers go on.
    offers_ -= std::distance(offer, channel.offers.end());
    channel.offers.erase(offer, channel.offers.end());
    size_t kept = std::min(channel.offers.size(), channel.unmatched.size());
    Break(channel, error, channel.offers.size() - kept);
    FailFrom(channel.unmatched, std::next(channel.unmatched.begin(), kept), error);
  } else if (found == matched_.end() || found->second->tag() != complaint.tag) {
    Break(channel, error, 0);
    FailFrom(channel.unmatched, channel.unmatched.begin(), error);
  } else if (complaint.draining) {
    // Stopping a launched send would abort a communicator that other tags share. Let it run.
    Break(channel, error, 0);
    auto first = std::ranges::find(channel.moving, found->second);
    for (auto later = first; later != channel.moving.end(); ++later) (*later)->error = error;
    FailFrom(channel.unmatched, channel.unmatched.begin(), error);
    return Advance(entry);
  } else {
    if (found->second->state == Message::kDisputed) {
      error.cause = channel.failure->cause;
      channel.failure = error;
    }
    FailMatched(channel, *found->second, error);
  }
  peer_.Send(FrameKind::kSendFailed, id, complaint.Encode());  // Releases what it kept to drain.
  Advance(entry);
}

void Sender::FailAll(const Error& error) {
  for (auto& [tag, channel] : channels_) {
    auto& moving = channel.moving;
    if (!moving.empty() && moving.back()->state == Message::kDisputed) {
      FailFrom(moving, std::prev(moving.end()), *channel.failure);
    }
    FailFrom(moving, moving.begin(), error);
    FailFrom(channel.unmatched, channel.unmatched.begin(), error);
    channel.offers.clear();
    channel.allowance = 0;
  }
  offers_ = 0;
}

void Sender::SendLastWords() {
  for (const auto& [tag, channel] : channels_) {
    const Message* next = channel.unmatched.empty() ? nullptr : channel.unmatched.front();
    if (!channel.moving.empty() || !(next ? next->call->refusal.has_value() : !!channel.failure)) {
      continue;
    }
    Error error =
        next ? Error{JaxXhost_PeerFailed, RefusalText(*next->call->refusal)} : *channel.failure;
    peer_.Send(FrameKind::kSendFailed, 0, PeerServices::Complain(tag, error).Encode());
  }
}

Failure Sender::Check(const std::string& tag) const {
  Failure failure = channels_.Check(tag);
  return failure ? Inherited(*failure) : failure;
}

Time Sender::LastProgress(const Message& message, Time traffic) const {
  const Channel& channel = channels_.at(message.tag());
  if (channel.moving.empty()) return channel.advanced;
  const Message& head = *channel.moving.front();
  return std::max(channel.advanced, head.terms.cuda ? head.parcel->pulse.last() : traffic);
}

}  // namespace xhost
