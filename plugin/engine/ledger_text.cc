// The ledger's account of itself, for timeouts and for statistics.
#include "engine/ledger.h"

namespace xhost {
namespace {

constexpr const char* kDirections[] = {"send", "receive", "local"};
// Bytes that have stood still for this long are no longer said to be moving.
constexpr Duration kStill = 1s;

const char* Outcome(const Message& message) {
  if (!message.error) return message.orphan ? "discarded" : "ok";
  if (message.error->cancelled) return "cancelled";
  switch (message.error->code) {
    case JaxXhost_Mismatch:
      return "mismatch";
    case JaxXhost_PeerFailed:
      return "peer_failed";
    case JaxXhost_Timeout:
      return "timeout";
    case JaxXhost_Cancelled:
      return "cancelled";
    default:
      return "failed";
  }
}

const char* Phase(const Message& message, Duration idle) {
  if (message.parcel->connect_only) return "connecting";
  if (message.call->unmet || (!message.call->bound && message.met))
    return "waiting for its buffers to be ready";
  if (!message.admitted) return "waiting for room behind 1,024 unfinished sends";
  if (message.state == Message::kStopping) return "stopping";
  if (message.state == Message::kDisputed) return "comparing descriptions";
  if (message.state == Message::kMoving) {
    bool all = message.direction() == Direction::kSend &&
               message.parcel->moved == message.parcel->payload.size();
    if (all) return "waiting for the peer's acknowledgement";
    if (idle < kStill) return "moving bytes";
    if (message.direction() == Direction::kLocal) return "stalled";
    return message.direction() == Direction::kSend ? "stalled, waiting for the peer to take bytes"
                                                   : "stalled, waiting for the peer's bytes";
  }
  return message.direction() == Direction::kLocal ? "waiting for the call's receives"
                                                  : "waiting for the peer's call";
}

}  // namespace

Duration Ledger::Idle(const Message& message) const {
  return std::max(Clock::now() - last_progress_(message), Duration::zero());
}

std::string Ledger::PeerName(const Message& message) const {
  return message.direction() == Direction::kLocal ? "this process"
                                                  : options_.PeerName(message.peer());
}

void Ledger::Tally(const Message& message, Duration took) {
  tallies_.Add(PeerName(message), kDirections[static_cast<int>(message.direction())],
               Outcome(message), message.parcel->moved, took);
}

std::vector<const Message*> Ledger::Pending() const {
  std::vector<const Message*> pending;
  for (const auto& [ticket, message] : messages_) {
    if (message->pending() && message->call->counted) pending.push_back(message);
  }
  std::ranges::sort(pending, {}, [](const Message* message) { return message->parcel->ticket; });
  return pending;
}

std::string Ledger::Describe(const Message& message) const {
  Direction direction = message.direction();
  std::string what = direction == Direction::kLocal
                         ? "local copy"
                         : (direction == Direction::kSend ? "send to " : "receive from ") +
                               options_.PeerName(message.peer());
  return Cat(what, message.tag().empty() ? " with no tag" : WithTag(message.tag()), " (",
             Phase(message, Idle(message)), "; ", message.parcel->moved.load(), " of ",
             message.size(), " bytes moved)");
}

std::string Ledger::DescribeOthers(const Message& except) const {
  constexpr size_t kListed = 8;
  std::string text;
  size_t count = 0;
  for (const auto& [ticket, message] : messages_) {
    if (message == &except || !message->pending()) continue;
    if (++count > kListed) return text + ", and more: see stats()";
    text += (text.empty() ? "" : ", ") + Describe(*message);
  }
  return text.empty() ? "none" : text;
}

std::string Ledger::ToJson(const Record& record, std::string_view more) {
  return Cat("{\"peer\":", record.peer, ",\"direction\":\"",
             kDirections[static_cast<int>(record.direction)],
             "\",\"tag\":", record.tag.empty() ? "null" : Json(record.tag),
             ",\"bytes\":", record.bytes, ",\"moved\":", record.moved,
             ",\"seconds\":", ToSeconds(record.took), ",\"outcome\":", Json(record.outcome), more,
             "}");
}

std::string Ledger::Stats() const {
  std::string pending, recent;
  for (const Message* m : Pending()) {
    Duration idle = Idle(*m);
    pending += (pending.empty() ? "" : ",") +
               ToJson({m->peer(), m->direction(), m->tag(), m->size(), m->parcel->moved,
                       Clock::now() - m->call->started, Phase(*m, idle)},
                      Cat(",\"idle\":", ToSeconds(idle), ",\"process_name\":", Json(PeerName(*m))));
  }
  for (const Record& record : recent_) recent += (recent.empty() ? "" : ",") + ToJson(record);
  return Cat("\"transfers\":", transfers_, ",\"bytes_sent\":", bytes_sent_,
             ",\"bytes_received\":", bytes_received_, ",\"pending\":[", pending, "],\"recent\":[",
             recent, "],\"tallies\":", tallies_.ToJson());
}

}  // namespace xhost
