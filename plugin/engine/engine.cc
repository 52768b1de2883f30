// The life of calls: submission, failure, deadlines and cancellation.
#include "engine/engine.h"

namespace xhost {
namespace {

// How long a call keeps writing by itself while its peer keeps up, before it leaves the rest to
// the engine's thread. Up to here, a send costs no thread hop.
constexpr Duration kEagerTime = 300us;
// In a running exchange the peer's offer is often just behind a send. Looking out for it this long
// is cheaper than leaving the bytes until the caller is next here, or to the engine's thread.
constexpr Duration kOfferGrace = 50us;
// A caller spends several times this on each piece, and so does its peer. So after a call with
// many, it pays to give both the offer and the caller longer to come.
constexpr Duration kPatiencePerPiece = 2us;
constexpr Duration kMostPatience = 600us;
// For a send this large, waking the engine's thread to watch for the offer costs less than the
// lease would.
constexpr uint64_t kHandOverBytes = 2 << 20;
constexpr size_t kHandOverPieces = 32;

Error Closed() { return Invalid("the session is closed"); }

void AppendDoneMarks(std::span<const Message> messages, std::vector<Mark>& marks) {
  for (const Message& message : messages) {
    if (message.direction() == Direction::kSend || message.parcel->stage < Parcel::kLaunched) continue;
    marks.insert(marks.end(), message.parcel->done.begin(), message.parcel->done.end());
  }
}

}  // namespace

Peer& Engine::PeerOf(int rank) { return peers_.try_emplace(rank, services_, rank).first->second; }

Peer& Engine::Contact(int rank) {
  Peer& peer = PeerOf(rank);
  if (!peer.connected() && !peer.lost()) connector_->Want(rank);
  return peer;
}

Failure Engine::Submit(const std::shared_ptr<Call>& call) {
  Lock lock(mutex_);
  if (closing_) return Closed();
  for (const Message& message : call->messages) {
    if (message.direction() == Direction::kReceive &&
        PeerOf(message.peer()).unfinished_receives() >= kMaxUnmatchedReceives) {
      return Invalid(Cat(kMaxUnmatchedReceives, " receives from ",
                         options_.PeerName(message.peer()),
                         " are unfinished, which is the limit; wait for some of them"));
    }
  }
  Driving driving(*this);
  Time now = Clock::now();
  ledger_.Open(call, now);
  next_deadline_ = std::min(next_deadline_, now + call->timeout);
  bool sends = false;
  int64_t pieces = 0;
  auto receives = [](const Message& m) { return m.direction() == Direction::kReceive; };
  bool holds = !call->cuda && std::ranges::count_if(call->messages, receives) > 1;
  for (Message& message : call->messages) {
    message.held = holds && receives(message) && message.parcel->payload.size();
    if (message.direction() != Direction::kLocal) Contact(message.peer()).Post(message);
    sends |= message.direction() != Direction::kReceive;
    pieces += std::ssize(message.parcel->payload.pieces());
  }
  patience_ = call->cuda ? 0s : std::min(pieces * kPatiencePerPiece, kMostPatience);
  Propagate();
  if (!call->cuda) TakeSnapshots(*call);
  auto written = [&] {
    return std::ranges::all_of(call->messages, [](const Message& m) {
      return m.direction() == Direction::kReceive || !m.live() ||
             (m.state == Message::kMoving && m.parcel->moved == m.parcel->payload.size());
    });
  };
  Duration eager = kEagerTime + 4 * patience_;
  Time grace = now < last_progress_ + eager ? now + kOfferGrace + patience_ : now;
  while (sends && !written() && last_progress_ < now + eager) {
    bool progress = Poll();
    if (!Spin(progress, Clock::now(), grace)) break;
  }
  auto large_and_unmatched = [](const Message& m) {
    return m.direction() == Direction::kSend && m.state == Message::kPosted &&
           (m.parcel->payload.size() >= kHandOverBytes ||
            m.parcel->payload.pieces().size() >= kHandOverPieces);
  };
  if (!call->cuda && std::ranges::any_of(call->messages, large_and_unmatched)) driving.Resign();
  Flush();
  return {};
}

// Sends what the peer takes right now, and copies the rest aside.
void Engine::TakeSnapshots(Call& call) {
  for (Message& message : call.messages) {
    Parcel& parcel = *message.parcel;
    Payload& source = parcel.direction == Direction::kLocal ? parcel.source : parcel.payload;
    while (source.NeedsSpill(parcel.moved)) {
      uint64_t before = parcel.moved;
      Poll();
      if (parcel.moved == before && source.NeedsSpill(before)) source.Spill();
      mutex_.LetOthersIn(false);
    }
  }
}

void Engine::Fail(Message& message, Error error) {
  if (!message.live()) return;
  if (message.direction() == Direction::kLocal) {
    ledger_.End(message, ledger_.Stamp(std::move(error), -1));
  } else {
    PeerOf(message.peer()).Fail(message, std::move(error));
  }
}

void Engine::Examine(Message& message) {
  ledger_.Touch(*message.call);
  if (message.state == Message::kStopping) {
    if (message.parcel->stage == Parcel::kFinished) ledger_.End(message);
  } else if (message.live() && message.direction() != Direction::kLocal) {
    PeerOf(message.peer()).Examine(message);
  }
}

// Draws the consequences that one message has for the rest of its call. That is done here, not
// where the message ends, so that no channel is ever changed in the middle of its own step.
void Engine::Propagate() {
  bool any = false;
  while (Call* call = ledger_.TakeChanged()) {
    any = true;
    if (call->error) Abandon(*call);
    ReleaseHeld(*call);
    AdvanceLocal(*call);
    ledger_.Report(*call);
  }
  if (any) caller_bed_.Wake();
  if (any && sleepers_) changed_.notify_all();
}

// A failed call writes nothing more, but its channels to healthy peers go on: sends continue, and
// receives take their bytes and throw them away. Only a GPU stream cannot be told to do that.
void Engine::Abandon(Call& call) {
  for (Message& message : call.messages) {
    if (!message.live() || message.orphan || message.direction() == Direction::kSend) continue;
    if (call.cuda && message.state == Message::kMoving) {
      continue;  // Agreed and launched, so about to end.
    } else if (message.direction() == Direction::kLocal || message.parcel->connect_only ||
               message.launches_early()) {
      Fail(message, *call.error);
    } else {
      ledger_.Orphan(message);
    }
  }
}

void Engine::ReleaseHeld(Call& call) {
  auto holds = [](const Message& m) {
    return m.held && m.direction() == Direction::kReceive && m.state == Message::kMoving;
  };
  auto undecided = [](const Message& m) {
    return m.direction() == Direction::kReceive && m.state < Message::kMoving;
  };
  if (std::ranges::none_of(call.messages, holds)) return;
  Time now = Clock::now();
  if (!call.hold_until) call.hold_until = now + kHoldTime;
  if (!call.error && now < *call.hold_until && std::ranges::any_of(call.messages, undecided)) {
    next_deadline_ = std::min(next_deadline_, *call.hold_until);
    return;
  }
  for (Message& message : call.messages) {
    if (!holds(message)) continue;
    message.held = false;
    message.since = now;
    PeerOf(message.peer()).Send(FrameKind::kGo, message.parcel->id);
  }
}

// Local copies come after the call's receives: they may read them, and a call whose ends disagree
// is to leave its destinations unchanged.
void Engine::AdvanceLocal(Call& call) {
  if (call.messages.empty()) return;
  Message& local = call.messages.back();
  if (local.direction() != Direction::kLocal || !local.live()) return;
  if (local.state == Message::kMoving) {
    if (call.cuda && local.parcel->Passed(Parcel::kFinished)) ledger_.End(local);
    return;
  }
  auto receives = std::span(call.messages).first(call.messages.size() - 1);
  auto received = [&](const Message& m) { return call.Reached(JaxXhost_Received, &m); };
  if (call.unmet || call.error || !std::ranges::all_of(receives, received)) return;
  AppendDoneMarks(receives, local.parcel->after);
  local.state = Message::kMoving;
  local.transport = call.cuda ? static_cast<Transport*>(&services_.device()) : &local_;
  local.transport->Submit(local.parcel);
}

void Engine::CheckDeadlines(Time now) {
  next_deadline_ = Time::max();
  std::vector<Message*> expired;
  for (const auto& [key, call] : ledger_.calls()) {
    if (call->hold_until) ledger_.Touch(*call);
    for (Message& message : call->messages) {
      bool local = message.direction() == Direction::kLocal;
      if (!message.live() || message.orphan || (local && !call->unmet)) continue;
      Time last = local ? message.since : PeerOf(message.peer()).LastProgress(message);
      if (last + call->timeout <= now) {
        expired.push_back(&message);
      } else {
        next_deadline_ = std::min(next_deadline_, last + call->timeout);
      }
    }
  }
  // Oldest first, because each takes the later ones on its channel with it.
  std::ranges::sort(expired, {}, [](Message* message) { return message->parcel->ticket; });
  for (Message* message : expired) {
    if (!message->live() || message->orphan) continue;
    std::string text = Cat("no progress for ", ToSeconds(message->call->timeout), " s on the ",
                           ledger_.Describe(*message), ". ");
    if (message->direction() != Direction::kLocal && !PeerOf(message->peer()).connected()) {
      const std::string& obstacle = PeerOf(message->peer()).obstacle;
      text +=
          Cat("The peer is not connected: ",
              obstacle.empty() ? "it is stopped, has made no call yet, or has called shutdown() "
                                 "more or less often than this process"
                               : obstacle,
              ". ");
      if (!ledger_.Awaits(message->peer(), *message)) connector_->Forget(message->peer());
    }
    Fail(*message, {JaxXhost_Timeout,
                    Cat(text,
                        "Check that both ends make this call, with the same tag, or raise the "
                        "timeout. Other pending transfers here: ",
                        ledger_.DescribeOthers(*message))});
  }
}

bool Engine::Await(Call& call, const Message* only, JaxXhost_Stage stage, Duration limit,
                   Failure& error) {
  Lock lock(mutex_);
  auto reached = [&] { return closed_ || call.Reached(stage, only); };
  if (!reached() && (limit == 0s || !Wait(lock, Clock::now() + limit, call.started, reached))) {
    return false;
  }
  error = call.error;
  return true;
}

bool Engine::Cancel(Call& call) {
  Lock lock(mutex_);
  if (closed_ || call.error || call.released) return false;
  // An empty send that has been matched is as good as delivered.
  auto stoppable = [](const Message& m) {
    return m.live() && (m.state != Message::kMoving || m.parcel->payload.size());
  };
  if (std::ranges::none_of(call.messages, stoppable)) return false;
  std::vector<Payload*> payloads;
  for (Message& message : call.messages) {
    if (call.cuda && (message.tag().empty() || message.transport)) return false;
    payloads.push_back(&message.parcel->payload);
  }
  if (!Payload::CloseUntouched(payloads)) return false;
  Driving driving(*this);
  call.error = ledger_.Stamp({JaxXhost_Cancelled, "the transfer was cancelled"}, -1);
  for (Message& message : call.messages) {
    Fail(message, *call.error);
  }
  Propagate();
  Flush();
  return true;
}

std::pair<uint64_t, uint64_t> Engine::Progress(const Call& call, const Message* only) {
  Lock lock(mutex_);
  uint64_t done = 0, total = 0;
  for (const Message& message : call.messages) {
    if (only && only != &message) continue;
    total += message.parcel->payload.size();
    done += std::min<uint64_t>(message.parcel->moved, message.parcel->payload.size());
  }
  return {done, total};
}

std::vector<Mark> Engine::DoneMarks(const Call& call) {
  Lock lock(mutex_);
  std::vector<Mark> marks;
  AppendDoneMarks(call.messages, marks);
  return marks;
}

Failure Engine::Check(std::span<const JaxXhost_Channel> channels, const std::string& tag) {
  Lock lock(mutex_);
  for (const JaxXhost_Channel& channel : channels) {
    auto peer = peers_.find(channel.peer);
    if (peer == peers_.end()) continue;
    XHOST_TRY(peer->second.Check(channel.send ? Direction::kSend : Direction::kReceive, tag));
  }
  return {};
}

size_t Engine::Collect(JaxXhost_Report* reports, size_t capacity) {
  Lock lock(mutex_);
  return ledger_.TakeReports(reports, capacity);
}

Failure Engine::SendNote(int rank, std::string_view note) {
  Lock lock(mutex_);
  if (closing_) return Closed();
  Driving driving(*this);
  Contact(rank).Send(FrameKind::kNote, 0, note);
  Poll();  // Writes it, and brings in the peer's own.
  return {};
}

std::string Engine::Stats() {
  Lock lock(mutex_);
  std::string transports;
  for (const auto& [rank, peer] : peers_) {
    if (!peer.transport_name()) continue;
    transports += Cat(transports.empty() ? "" : ",", '"', rank, "\":", Json(peer.transport_name()));
  }
  return Cat('{', ledger_.Stats(), ",\"transports\":{", transports,
             "},\"listen_address\":", listen_address_.empty() ? "null" : Json(listen_address_),
             '}');
}

}  // namespace xhost
