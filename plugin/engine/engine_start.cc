// How a call begins: it takes its turn, and its memory is bound to that, at once or later.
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

}  // namespace

Failure Engine::Submit(const std::shared_ptr<Call>& call) {
  Lock lock(mutex_);
  if (closing_) return Closed();
  for (const Message& message : call->messages) {
    if (message.direction() != Direction::kLocal && !options_.Knows(message.peer()))
      return Closed();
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
  next_deadline_ = std::min(next_deadline_, now + std::min(call->timeout, kFirstWarning));
  HoldReceives(*call);
  for (Message& message : call->messages) {
    if (message.direction() != Direction::kLocal) Contact(message.peer()).Post(message);
  }
  Push(*call, driving, now);
  return {};
}

// Closing does not stop this: a send that has its turn is among those that closing waits for.
bool Engine::Bind(Call& call, Call& from) {
  Lock lock(mutex_);
  if (closed_ || call.bound || call.released) return false;
  Driving driving(*this);
  Time now = Clock::now();
  Attach(call, from, now);
  Push(call, driving, now);
  return true;
}

void Engine::Describe(Call& call, std::string side, uint64_t expected_bytes) {
  Lock lock(mutex_);
  if (closed_ || call.bound || call.released || !std::exchange(call.side_later, false)) return;
  Driving driving(*this);
  call.side = std::make_shared<const std::string>(std::move(side));
  call.expected_bytes = expected_bytes;
  for (Message& message : call.messages) {
    if (message.live()) PeerOf(message.peer()).SendSide(message);
  }
  Flush();
}

void Engine::BindIfGuessed(Call& call, std::shared_ptr<Call> guess) {
  Lock lock(mutex_);
  if (closed_ || call.bound || call.released) return;
  call.guess = std::move(guess);
  if (!call.Reached(JaxXhost_Met)) return;
  Driving driving(*this);
  TryGuess(call);
  Push(call, driving, Clock::now());
}

void Engine::TryGuess(Call& call) {
  if (!call.guess || call.error || !call.Reached(JaxXhost_Met)) return;
  std::shared_ptr<Call> guess = std::move(call.guess);
  if (call.peer_side && *call.peer_side == *guess->peer_side) Attach(call, *guess, Clock::now());
}

void Engine::Attach(Call& call, Call& from, Time now) {
  ledger_.DropMeeting(call);
  call.bound = true;
  call.guess = nullptr;
  call.cuda = from.cuda;
  call.late = from.late;
  call.staged = from.staged;
  call.side = call.peer_side = nullptr;
  call.refusal = std::move(from.refusal);
  call.pages = from.pages;
  call.src_ties = std::move(from.src_ties);
  call.dst_ties = std::move(from.dst_ties);
  call.unmet = from.unmet;
  call.holds = std::move(from.holds);
  for (size_t i = 0; i < from.messages.size(); ++i) {
    Message& given = from.messages[i];
    if (i == call.messages.size())
      ledger_.Adopt(call.messages.emplace_back(Message{&call, given.parcel}));
    Message& message = call.messages[i];
    if (!message.live()) continue;
    given.parcel->id = given.parcel->ticket = message.parcel->ticket;
    message.parcel = given.parcel;
    message.description = given.description;
    message.terms = given.terms;
    message.since = now;
    if (given.orphan || message.orphan) ledger_.Orphan(message);
  }
  HoldReceives(call);
  for (Message& message : call.messages) Examine(message);
}

void Engine::Supply(Call& call, std::span<void* const> addresses, const std::vector<Mark>& after) {
  Lock lock(mutex_);
  if (closed_ || !call.late || call.staged || call.released) return;
  Driving driving(*this);
  Time now = Clock::now();
  call.supplied.insert(call.supplied.end(), addresses.begin(), addresses.end());
  for (Message& message : call.messages) {
    Parcel& parcel = *message.parcel;
    if (!message.live() || !parcel.sources().late()) continue;
    uint64_t begin = parcel.sources().supplied();
    parcel.sources().Supply(call.supplied);
    message.since = now;
    if (!message.transport) {
      parcel.after.insert(parcel.after.end(), after.begin(), after.end());
    } else if (parcel.direction == Direction::kLocal) {
      message.transport->Extend(message.parcel, begin, after);
    } else {
      PeerOf(message.peer()).Extend(message, begin, after);
    }
  }
  driving.Resign();  // The caller goes on to compute the next sources.
  Flush();
}

Failure Engine::Lend(Call& call, JaxXhost_Staging& staging) {
  Lock lock(mutex_);
  Direction direction = staging.peer == options_.rank ? Direction::kLocal
                        : staging.sources             ? Direction::kSend
                                                      : Direction::kReceive;
  auto message = std::ranges::find_if(call.messages, [&](const Message& m) {
    return m.peer() == staging.peer && m.direction() == direction;
  });
  staging.next = -1;
  staging.through = 0;
  if (closed_ || message == call.messages.end() || !message->live() || message->orphan) return {};
  Parcel& parcel = *message->parcel;
  Payload& payload = staging.sources ? parcel.sources() : parcel.payload;
  if (!payload.staged()) return {};
  staging.next = 0;
  // Until then, its tied leaves may yet be dropped.
  bool receives = direction == Direction::kReceive;
  if (message->state != Message::kMoving || (receives && message->held)) return {};
  if (staging.data && payload.next_number() < 0) return Invalid("nothing lacks memory");

  if (staging.data || staging.emptied > message->emptied) {
    Driving driving(*this);
    message->since = Clock::now();
    message->emptied = std::max(message->emptied, staging.emptied);
    if (staging.data) {
      uint64_t begin = parcel.movable();
      payload.Lend(staging.data);
      if (receives) {
        PeerOf(message->peer()).Grant(*message);
      } else if (direction == Direction::kLocal) {
        local_.Extend(message->parcel, begin, {});
      } else if (message->transport) {
        PeerOf(message->peer()).Extend(*message, begin, {});
      }
    }
    if (message->emptied == parcel.payload.size()) Examine(*message);
    Propagate();
    driving.Resign();  // The caller goes on to the next chunk.
    Flush();
  }
  staging.next = payload.next_number();
  staging.through = receives ? parcel.confirmed : parcel.moved;
  return {};
}

void Engine::Abort(Call& call, Error error) {
  Lock lock(mutex_);
  if (closed_ || call.released) return;
  error.cancelled = error.code == JaxXhost_Cancelled;
  if (error.code != JaxXhost_System && !error.cancelled) error.peer = call.messages.front().peer();
  FailWhole(call, std::move(error));
}

std::shared_ptr<const std::string> Engine::PeerSide(const Call& call) {
  Lock lock(mutex_);
  return call.peer_side;
}

void Engine::HoldReceives(Call& call) {
  auto receives = [](const Message& m) { return m.direction() == Direction::kReceive; };
  if (call.cuda || (!call.staged && std::ranges::count_if(call.messages, receives) < 2)) return;
  for (Message& message : call.messages) {
    message.held = receives(message) && message.parcel->payload.size();
  }
}

// Takes the call as far as it goes without waiting for long.
void Engine::Push(Call& call, Driving& driving, Time now) {
  bool sends = false;
  int64_t pieces = 0;
  for (const Message& message : call.messages) {
    sends |= message.direction() != Direction::kReceive;
    pieces += std::ssize(message.parcel->payload.pieces());
  }
  if (call.bound) patience_ = call.cuda ? 0s : std::min(pieces * kPatiencePerPiece, kMostPatience);
  Propagate();
  if (!call.cuda) TakeSnapshots(call);
  auto written = [&] {
    return std::ranges::all_of(call.messages, [&](const Message& m) {
      return m.direction() == Direction::kReceive || !m.live() || (m.met && !call.bound) ||
             (m.state == Message::kMoving && m.parcel->moved == m.parcel->sources().supplied());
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
  if (!call.cuda && std::ranges::any_of(call.messages, large_and_unmatched)) driving.Resign();
  Flush();
}

// Sends what the peer takes right now, and copies the rest aside.
void Engine::TakeSnapshots(Call& call) {
  for (Message& message : call.messages) {
    Parcel& parcel = *message.parcel;
    Payload& source = parcel.sources();
    while (source.NeedsSpill(parcel.moved)) {
      uint64_t before = parcel.moved;
      Poll();
      if (parcel.moved == before && source.NeedsSpill(before)) source.Spill();
      mutex_.LetOthersIn(false);
    }
  }
}

}  // namespace xhost
