#include "engine/peer.h"

namespace xhost {

Peer::Peer(Services& services, int rank) : services_(services), rank_(rank) {
  if (!services_.rdma) return;
  // Ahead of every offer, so that a sender knows the way before it has anything to send.
  Send(FrameKind::kFabric, 0, services_.rdma->fabric->dialect);
  fabric_ = kProposed;
}

void Peer::Attach(std::unique_ptr<Stream> stream, int stripes) {
  host_transport_ = stream->traits().name;
  if (!stream->traits().polled) stripes_to_ask_for_ = std::min(stripes, services_.options.stripes);
  connection_.Attach(std::move(stream));
  for (Message* message : MessageQueue(connecting_)) Examine(*message);
}

void Peer::Lose(Error error) {
  if (lost_) return;
  lost_ = MakeError(std::move(error));
  connection_.Detach();
  services_.stripes.DropPeer(rank_);
  sender_.FailAll(*lost_);
  receiver_.FailAll(*lost_);
  if (fabric_ == kAgreed) {
    services_.rdma->granter.DropPeer(rank_);
    services_.rdma->reader.DropPeer(rank_);
  }
  for (Message* message : std::exchange(connecting_, {})) End(*message, lost_);
  if (uses_device_) services_.device().DropPeer(rank_, *lost_);
  services_.notices.Post({JaxXhost_NoticePeerLost, rank_, lost_->message});
}

void Peer::SayGoodbye() {
  sender_.SendLastWords();
  Send(FrameKind::kGoodbye, 0);
}

void Peer::Post(Message& message) {
  refused_ |= message.call->refusal.has_value();
  counted_ = counted_.value_or(false) || message.call->counted;
  if (message.parcel->connect_only) {
    // A peer that has come and gone was connected, which is all that such a call asks.
    if (lost_) return End(message, said_goodbye_ ? Failure() : lost_);
    connecting_.push_back(&message);
    if (message.terms.cuda && message.parcel->payload.size()) Launch(message);
    Examine(message);
  } else if (lost_) {
    End(message, Check(message.direction(), message.tag()));
  } else if (message.direction() == Direction::kSend) {
    sender_.Post(message);
  } else {
    receiver_.Post(message);
  }
}

void Peer::Examine(Message& message) {
  refused_ |= message.call->refusal.has_value();
  if (!message.parcel->connect_only) {
    message.direction() == Direction::kSend ? sender_.Examine(message) : receiver_.Examine(message);
  } else if (connected() && (!message.transport || message.parcel->Passed(Parcel::kFinished))) {
    connecting_.remove(&message);
    End(message);
  }
}

void Peer::Fail(Message& message, Error error) {
  if (error.code == JaxXhost_Timeout && fabric_ == kAgreed && !lost_ &&
      services_.rdma->reader.stuck(rank_)) {
    error.message += Cat(". RDMA has no connection to ", name(),
                         ": unless that is stopped, check that the two devices reach each other (",
                         services_.rdma->fabric->description, ")");
  }
  error = MakeError(std::move(error));
  if (message.parcel->connect_only) {
    connecting_.remove(&message);
    End(message, error);
  } else if (message.direction() == Direction::kSend) {
    sender_.Fail(message, error);
  } else {
    receiver_.Fail(message, error);
  }
}

Failure Peer::Check(Direction direction, const std::string& tag) const {
  Failure failure = direction == Direction::kSend ? sender_.Check(tag) : receiver_.Check(tag);
  return failure ? failure : lost_;
}

Time Peer::LastProgress(const Message& message) const {
  if (message.parcel->connect_only) return message.since;
  if (message.held && message.state == Message::kMoving) return message.since + kHoldTime;
  return std::max(message.since, message.direction() == Direction::kSend
                                     ? sender_.LastProgress(message, traffic_->out.last())
                                     : receiver_.LastProgress(message, traffic_->in.last()));
}

bool Peer::Pump(Time now) {
  Result<bool> read = connection_.Read(now);
  if (read) return connection_.Write(now) || *read;
  Lose({JaxXhost_PeerFailed,
        said_goodbye_ ? name() + " has closed: it exited, called shutdown() or closed the link"
                      : Cat("lost ", name(), ", which has probably died: ", read.error().message)});
  return true;
}

void Peer::Send(FrameKind kind, uint64_t id, std::string_view body, uint64_t value) {
  uses_device_ |= kind == FrameKind::kNccl;
  if (!lost_) connection_.Send(kind, id, value, body);
}

void Peer::Launch(Message& message) {
  Parcel& parcel = *message.parcel;
  bool large = parcel.payload.size() >= kStripeFromBytes && parcel.payload.plain();
  Transport* transport = &connection_;
  if (message.terms.cuda) {
    uses_device_ = true;
    transport = &services_.device();
  } else if (parcel.direction == Direction::kReceive) {
    // The main connection finds receives by itself.
    if (!large || services_.options.stripes == 0) return;
    transport = &services_.stripes;
  } else if (fabric_ == kAgreed) {
    transport = &services_.rdma->granter;
  } else if (large && message.peer_takes_stripes && !parcel.payload.NeedsSpill(0)) {
    if (stripes_to_ask_for_) services_.want_stripes(rank_, std::exchange(stripes_to_ask_for_, 0));
    if (services_.stripes.TrySend(message.parcel, 0)) {
      message.transport = &services_.stripes;
      return;
    }
  }
  message.transport = transport;
  transport->Submit(message.parcel);
}

void Peer::Extend(Message& send, uint64_t begin, std::vector<Mark> after) {
  if (send.transport == &services_.stripes) {
    if (services_.stripes.TrySend(send.parcel, begin)) return;
    send.transport = &connection_;
  }
  send.transport->Extend(send.parcel, begin, std::move(after));
}

void Peer::Grant(const Message& receive) {
  const Payload& payload = receive.parcel->payload;
  Send(FrameKind::kGo, receive.parcel->id, {}, receive.orphan ? payload.size() : payload.lent());
}

void Peer::OnRangeWritten(const Parcel& parcel) {
  if (Message* message = ledger().Find(parcel.ticket)) ledger().Touch(*message->call);
}

void Peer::End(Message& message, Failure error) {
  if (message.transport == &services_.stripes && message.direction() == Direction::kReceive) {
    services_.stripes.Forget(*message.parcel);
  }
  ledger().End(message, std::move(error));
}

Error Peer::MakeError(Error error) {
  services_.troubled = true;
  return ledger().Stamp(std::move(error), rank_);
}

// Null if it has ended here, which the sender may not have heard yet.
Message* Peer::FindIncoming(uint64_t id) {
  Message* message = ledger().Find(id);
  bool ours = message && message->peer() == rank_ && message->direction() == Direction::kReceive;
  return ours && message->live() ? message : nullptr;
}

Message* Peer::FindOffered(uint64_t id) {
  Message* message = FindIncoming(id);
  return message && message->state != Message::kPosted ? message : nullptr;
}

std::shared_ptr<Parcel> Peer::FindReceive(uint64_t id) {
  Message* message = FindOffered(id);
  return message && !message->terms.cuda && message->state == Message::kMoving ? message->parcel
                                                                               : nullptr;
}

Failure Peer::OnConfirmed(uint64_t id, uint64_t bytes) {
  Message* message = FindOffered(id);
  if (!message) return {};
  if (message->terms.cuda) {
    message->parcel->confirmed = bytes;
  } else if (fabric_ == kAgreed && message->orphan) {  // Nobody reads what is to be thrown away.
    message->parcel->confirmed += bytes;
    traffic_->in.Beat();
  } else {
    XHOST_TRY(Confirm(*message->parcel, bytes));
  }
  receiver_.Examine(*message);
  return {};
}

Failure Peer::OnFrame(const FrameHeader& header, std::string_view bytes) {
  BodyReader body(bytes);
  switch (header.kind) {
    case FrameKind::kOffer: {
      auto offer = Offer::Decode(header.id, bytes);
      if (!offer || (header.value && offer->kind == Offer::kAsking)) break;
      if (!header.value) return sender_.OnOffer(std::move(*offer));
      sender_.OnOfferCompleted(std::move(*offer));
      return {};
    }
    case FrameKind::kDescribe:
      if (Message* message = FindIncoming(header.id); message && !message->met) {
        Meet(*message, std::make_shared<const std::string>(bytes));
      }
      return {};
    case FrameKind::kStart: {
      auto pages = body.Get<JaxXhost_Pages>();
      if (!body.ok()) break;
      if (Message* message = FindOffered(header.id)) return receiver_.OnStart(*message, pages);
      if (header.value) return ProtocolError("it launched a send that nothing receives");
      return {};
    }
    case FrameKind::kGo:
      sender_.OnGo(header.id, header.value);
      return {};
    case FrameKind::kDone:
      return sender_.OnDone(header.id);
    case FrameKind::kDisagree: {
      auto terms = body.Get<Terms>();
      std::string_view description = body.Text(kMaxDescriptionBytes);
      if (!body.ok()) break;
      if (Message* message = FindOffered(header.id))
        receiver_.OnDisagree(*message, terms, description);
      return {};
    }
    case FrameKind::kSendFailed:
    case FrameKind::kReceiveFailed: {
      auto complaint = Complaint::Decode(bytes);
      if (!complaint) break;
      header.kind == FrameKind::kSendFailed ? receiver_.OnSendFailed(header.id, *complaint)
                                            : sender_.OnReceiveFailed(header.id, *complaint);
      return {};
    }
    case FrameKind::kNote:
      if (services_.notices.Post({JaxXhost_NoticeNote, rank_, std::string(bytes)})) return {};
      return ProtocolError("too many unread notes");
    case FrameKind::kNccl:
      if (services_.options.cuda_ordinals.empty()) return {};  // Its transfer will not agree.
      uses_device_ = true;
      return services_.device().OnPeerBytes(rank_, bytes);
    case FrameKind::kFabric:
      return OnFabric(bytes);
    case FrameKind::kSource:
    case FrameKind::kGrant:
    case FrameKind::kTaken:
    case FrameKind::kDropped:
      return OnRdmaFrame(header, bytes);
    case FrameKind::kGoodbye:
      said_goodbye_ = true;
      return Error{JaxXhost_PeerFailed, "goodbye"};
    default:
      break;
  }
  return ProtocolError(Cat("a malformed frame of kind ", static_cast<uint32_t>(header.kind)));
}

}  // namespace xhost
