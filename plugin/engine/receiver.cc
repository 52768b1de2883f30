#include "engine/receiver.h"

#include <unordered_set>

namespace xhost {

void Receiver::Post(Message& message) {
  auto entry = channels_.Open(message.tag());
  Channel& channel = entry->second;
  if (channel.failure) {
    peer_.End(message, Inherited(*channel.failure));
  } else {
    ++unfinished_;
    channel.waiting.push_back(&message);
    if (!message.call->bound) Announce(channel);
  }
  Advance(entry);
}

// The sender pairs by place, so the receives that wait ahead of an unbound one are announced too.
void Receiver::Announce(Channel& channel) {
  auto next = channel.waiting.end();
  while (next != channel.waiting.begin() && !(*std::prev(next))->announced) --next;
  while (next != channel.waiting.end()) {
    Message& message = **next;
    if (message.call->refusal) {
      next = channel.waiting.erase(next);
      SendRefusal(message);
      continue;
    }
    SendSide(message);
    ++next;
  }
}

void Receiver::SendSide(Message& message) {
  const Call& call = *message.call;
  Offer offer{.tag = message.tag(),
              .kind = call.side_later ? Offer::kAsking : Offer::kOpen,
              .side = call.side};
  peer_.Send(FrameKind::kOffer, message.parcel->id, offer.Encode(), message.announced);
  message.announced = true;
}

void Receiver::SendRefusal(Message& message) {
  Offer offer{
      .tag = message.tag(), .kind = Offer::kRefused, .reason = RefusalText(*message.call->refusal)};
  peer_.Send(FrameKind::kOffer, message.parcel->id, offer.Encode(), message.announced);
  End(message);
}

void Receiver::End(Message& message, Failure error) {
  --unfinished_;
  peer_.End(message, std::move(error));
}

// Takes every step that the channel can take, and forgets the channel if it is then idle.
void Receiver::Advance(Channels::iterator entry) {
  Channel& channel = entry->second;
  auto ready = [](const Message& m) { return m.call->bound && (!m.call->unmet || m.orphan); };
  while (!channel.waiting.empty() && ready(*channel.waiting.front())) SendOffer(channel);
  if (channel.waiting.empty() && std::exchange(channel.tell_sender, false)) {
    Offer last{~uint64_t{0}, entry->first, Offer::kBroken, channel.failure->message};
    last.cancelled = channel.failure->cancelled;
    peer_.Send(FrameKind::kOffer, last.id, last.Encode());
  }
  channels_.Tidy(entry);
}

void Receiver::SendOffer(Channel& channel) {
  Message& message = *channel.waiting.front();
  const Call& call = *message.call;
  Payload& payload = message.parcel->payload;
  if (call.refusal) {
    channel.waiting.pop_front();
    return SendRefusal(message);
  }

  Offer offer{
      .id = message.parcel->id, .tag = message.tag(), .provenance = std::move(message.provenance)};
  if (!call.dst_ties.empty()) {
    std::unordered_set<uint32_t> leaves, tied;
    for (const Piece& piece : payload.pieces()) leaves.insert(piece.leaf);
    for (const JaxXhost_Tie& tie : call.dst_ties) {
      if (leaves.contains(tie.leaf) && tied.insert(tie.leaf).second) offer.ties.push_back(tie);
    }
    payload.DropLeaves(tied);
  }
  message.terms.size = payload.size();
  message.terms.plain = payload.plain();
  message.terms.pages = call.pages;
  offer.terms = message.terms;
  if (message.held) offer.kind = Offer::kHeld;
  // Ready for the bytes before the sender can know of them.
  if (payload.size() && (!call.cuda || message.launches_early())) peer_.Launch(message);
  peer_.Send(FrameKind::kOffer, offer.id, offer.Encode(), message.announced);
  message.state = Message::kOffered;
  channel.offered.splice(channel.offered.end(), channel.waiting, channel.waiting.begin());
}

Failure Receiver::OnStart(Message& message, const JaxXhost_Pages& pages) {
  if (message.state != Message::kOffered) return ProtocolError("it started a transfer twice");
  // Tagged CUDA parcels are launched in the order of these frames, which is the sender's order.
  if (message.parcel->payload.size() && !message.transport) peer_.Launch(message);
  message.state = Message::kMoving;
  message.since = Clock::now();
  peer_.ledger().Touch(*message.call);
  if (MergePages(message.call->pages, pages)) {
    Examine(message);
  } else {  // It agrees with our offer, but not with another sender.
    Terms theirs = message.terms;
    theirs.pages = pages;
    message.terms.pages = message.call->pages;
    OnDisagree(message, theirs, *message.description);
  }
  return {};
}

void Receiver::OnDisagree(Message& message, const Terms& terms, std::string_view description) {
  std::string text = ExplainMismatch(message.tag(), {peer_.name(), terms, description},
                                     {peer_.own_name(), message.terms, *message.description});
  auto written = [](const Message& m) {
    return m.direction() == Direction::kReceive && m.parcel->moved;
  };
  if (std::ranges::any_of(message.call->messages, written)) {
    text += " The receiver has already written what its other senders sent.";
  }
  Fail(message, peer_.MakeError({JaxXhost_Mismatch, text}));
}

void Receiver::Examine(Message& message) {
  auto entry = channels_.find(message.tag());
  const Parcel& parcel = *message.parcel;
  if (parcel.payload.staged()) peer_.ledger().Touch(*message.call);
  if (message.state == Message::kMoving && parcel.confirmed == parcel.payload.size() &&
      !message.awaits_emptying() &&
      (!message.terms.cuda || !message.transport || parcel.Passed(Parcel::kFinished))) {
    peer_.Send(FrameKind::kDone, parcel.id);
    entry->second.offered.erase(std::ranges::find(entry->second.offered, &message));
    entry->second.advanced = Clock::now();
    End(message);
  }
  Advance(entry);
}

// The sender may have launched a tagged CUDA parcel just now. Unless we take its bytes, they would
// go to the next receive on that communicator.
bool Receiver::MustDrain(const Message& message) {
  return message.terms.cuda && !message.tag().empty() && message.state == Message::kOffered;
}

// With `drain`, such receives stay as orphans until the sender has answered or finished.
void Receiver::FailFrom(Channel& channel, uint64_t first_id, const Error& error, bool drain) {
  if (!channel.failure) channel.failure = error;
  for (MessageQueue* queue : {&channel.offered, &channel.waiting}) {
    MessageQueue failed;
    auto first =
        std::ranges::find_if(*queue, [&](Message* m) { return m->parcel->id >= first_id; });
    failed.splice(failed.end(), *queue, first, queue->end());
    for (Message* message : failed) {
      if (!drain || !MustDrain(*message)) {
        End(*message, error);
        continue;
      }
      if (!message->orphan && !message->call->error) message->call->error = error;
      peer_.ledger().Orphan(*message);
      queue->push_back(message);
    }
  }
}

void Receiver::Fail(Message& message, const Error& error) {
  auto entry = channels_.find(message.tag());
  if (message.state == Message::kPosted && !message.announced) {
    entry->second.tell_sender |= !entry->second.failure;
  } else {
    Complaint complaint = PeerServices::Complain(message.tag(), error);
    complaint.draining = MustDrain(message) && !complaint.mismatch;
    peer_.Send(FrameKind::kReceiveFailed, message.parcel->id, complaint.Encode());
  }
  FailFrom(entry->second, message.parcel->id, error, true);
  Advance(entry);
}

void Receiver::OnSendFailed(uint64_t id, const Complaint& complaint) {
  auto entry = channels_.Open(complaint.tag);
  FailFrom(entry->second, id, peer_.Heard(complaint), false);
  Advance(entry);
}

void Receiver::FailAll(const Error& error) {
  for (auto& [tag, channel] : channels_) {
    FailFrom(channel, 0, error, false);
    channel.tell_sender = false;
  }
}

Failure Receiver::Check(const std::string& tag) const {
  Failure failure = channels_.Check(tag);
  return failure ? Inherited(*failure) : failure;
}

Time Receiver::LastProgress(const Message& message, Time traffic) const {
  const Channel& channel = channels_.at(message.tag());
  if (channel.offered.empty() || channel.offered.front()->state != Message::kMoving) {
    return channel.advanced;
  }
  const Message& head = *channel.offered.front();
  return std::max(channel.advanced, head.terms.cuda ? head.parcel->pulse.last() : traffic);
}

}  // namespace xhost
