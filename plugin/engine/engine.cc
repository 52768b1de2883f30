// Calls that are under way: failure, deadlines, waiting and cancellation.
#include "engine/engine.h"

namespace xhost {
namespace {

void AppendDoneMarks(std::span<const Message> messages, std::vector<Mark>& marks) {
  for (const Message& message : messages) {
    if (message.direction() == Direction::kSend || message.parcel->stage < Parcel::kLaunched)
      continue;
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
    TryGuess(*call);
    if (call->error) Abandon(*call);
    ReleaseHeld(*call);
    for (Message& message : call->messages) {
      if (message.direction() == Direction::kLocal && message.live()) AdvanceLocal(*call, message);
    }
    ledger_.Report(*call);
  }
  if (any) caller_bed_.Wake();
  if (any && sleepers_) changed_.notify_all();
}

void Engine::FailWhole(Call& call, Error error) {
  Driving driving(*this);
  if (!call.error) call.error = ledger_.Stamp(error, error.peer);
  for (Message& message : call.messages) Fail(message, *call.error);
  Propagate();
  Flush();
}

// A failed call writes nothing more, but its channels to healthy peers go on: sends continue, and
// receives take their bytes and throw them away. Only a GPU stream cannot be told to do that.
// A call that was waiting for its peers' sides can never be planned, so all of it fails.
void Engine::Abandon(Call& call) {
  for (Message& message : call.messages) {
    if (call.side) Fail(message, *call.error);
    if (!message.live() || message.orphan || message.direction() == Direction::kSend) continue;
    if (call.cuda && message.state == Message::kMoving) {
      continue;  // Agreed and launched, so about to end.
    } else if (message.direction() == Direction::kLocal || message.parcel->connect_only ||
               message.launches_early()) {
      Fail(message, *call.error);
    } else {
      ledger_.Orphan(message);
      if (call.staged && message.state == Message::kMoving && !message.held) {
        PeerOf(message.peer()).Grant(message);
        Examine(message);
      }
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
    PeerOf(message.peer()).Grant(message);
  }
}

// Local copies come after the call's receives: they may read them, and a call whose ends disagree
// is to leave its destinations unchanged. Those from late sources wait only for the agreement, or
// two processes could each wait for the other to make room for its next sources.
void Engine::AdvanceLocal(Call& call, Message& local) {
  if (local.state == Message::kMoving) {
    const Parcel& parcel = *local.parcel;
    bool copied =
        call.cuda ? parcel.Passed(Parcel::kFinished) : parcel.moved == parcel.payload.size();
    if (copied && !local.awaits_emptying()) ledger_.End(local);
    return;
  }
  std::span earlier(call.messages.data(), &local);
  bool late = local.parcel->source.late();
  auto through = [&](const Message& m) {
    return m.direction() == Direction::kSend ||
           call.Reached(late ? JaxXhost_Agreed : JaxXhost_Received, &m);
  };
  if (call.unmet || call.error || !std::ranges::all_of(earlier, through)) return;
  if (!late) AppendDoneMarks(earlier, local.parcel->after);
  local.state = Message::kMoving;
  local.transport = call.cuda ? static_cast<Transport*>(&services_.device()) : &local_;
  local.transport->Submit(local.parcel);
}

Time Engine::LastProgress(const Message& message) {
  if (message.direction() != Direction::kLocal && message.live())
    return PeerOf(message.peer()).LastProgress(message);
  return message.since;
}

// One warning for the whole call, about the message that has stood still the longest.
void Engine::WarnIfStalled(Call& call, Time now) {
  // An open session's calls are parts of fetches, whose warnings can say more.
  if (!call.counted || options_.guests) return;
  const Message* stalest = nullptr;
  Time since = now;
  for (const Message& message : call.messages) {
    bool local = message.direction() == Direction::kLocal;
    if (!message.live() || message.orphan || (local && !call.unmet)) continue;
    bool unmatched = !message.met && message.state < Message::kDisputed;
    if (call.timeout == kForever && unmatched) continue;  // It is meant to wait.
    if (Time last = LastProgress(message); last < since) {
      stalest = &message;
      since = last;
    }
  }
  // After 30, 60, 120 and so on seconds, however late it gets here.
  Duration wait = kFirstWarning;
  while (since + wait <= call.warned_at) wait *= 2;
  if (since + wait <= now && wait < call.timeout) {
    call.warned_at = now;
    std::string text =
        Cat("no progress for ", (now - since) / 1s, " s on the ", ledger_.Describe(*stalest));
    if (stalest->direction() != Direction::kLocal && !PeerOf(stalest->peer()).connected()) {
      const std::string& obstacle = PeerOf(stalest->peer()).obstacle;
      text += ". The peer is not connected" + (obstacle.empty() ? "" : ": " + obstacle);
    }
    Log(JaxXhost_NoticeWarning, std::move(text));
  }
  // The call may go on, and stall anew, before its next warning for this stall would be due.
  while (since + wait <= now) wait *= 2;
  next_deadline_ = std::min({next_deadline_, since + wait, now + kFirstWarning});
}

void Engine::CheckDeadlines(Time now) {
  next_deadline_ = Time::max();
  std::vector<Message*> expired;
  for (const auto& [key, call] : ledger_.calls()) {
    if (call->hold_until) ledger_.Touch(*call);
    WarnIfStalled(*call, now);
    for (Message& message : call->messages) {
      bool local = message.direction() == Direction::kLocal;
      if (!message.live() || message.orphan || (local && !call->unmet)) continue;
      Time last = LastProgress(message);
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
    } else if (message->terms.cuda && message->state == Message::kMoving &&
               message->parcel->stage == Parcel::kNew && !message->parcel->sources().late()) {
      text +=
          "The two ends agree, but NCCL has not started it: NCCL_DEBUG=INFO may show why, and "
          "JAX_XHOST_STAGING=always does without NCCL. ";
    }
    Fail(*message, {JaxXhost_Timeout,
                    Cat(text,
                        "Check that both ends make this call, with the same tag, or raise the "
                        "timeout. Other pending transfers here: ",
                        ledger_.DescribeOthers(*message))});
  }
}

bool Engine::Await(Call& call, const Message* only, JaxXhost_Stage stage, bool unless_met,
                   Duration limit, Failure& error) {
  Lock lock(mutex_);
  auto reached = [&] { return closed_ || call.Reached(stage, only); };
  if (!reached()) {
    if (limit == 0s) return false;
    Wait(lock, Clock::now() + limit, call.started,
         [&] { return reached() || (unless_met && ledger_.has_meetings()); });
    if (!reached()) return false;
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
    if (call.cuda && call.bound && (message.tag().empty() || message.transport)) return false;
    payloads.push_back(&message.parcel->payload);
  }
  if (!Payload::CloseUntouched(payloads)) return false;
  FailWhole(call, Cancellation());
  return true;
}

std::pair<uint64_t, uint64_t> Engine::Progress(const Call& call, const Message* only) {
  Lock lock(mutex_);
  if (!call.bound) return {0, call.expected_bytes};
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
  return Cat('{', ledger_.Stats(), ",\"communicators\":", device_ ? device_->communicators() : 0,
             ",\"transports\":{", transports,
             "},\"listen_address\":", listen_address_.empty() ? "null" : Json(listen_address_),
             '}');
}

}  // namespace xhost
