#include "engine/call.h"

#include <utility>

namespace xhost {
namespace {

bool HoldsBack(const Message& m, JaxXhost_Stage stage) {
  if (!m.pending()) return false;
  bool sends = m.direction() == Direction::kSend;
  if (stage == JaxXhost_Released) return true;
  if (stage == JaxXhost_Drained) {
    const Payload& sources = m.parcel->sources();
    return sources.late() && (m.state == Message::kStopping || m.parcel->moved < sources.lent());
  }
  // An error waits for the GPU to let go of the memory, but not for sends to healthy peers.
  if (m.call->error) return !sends || m.state == Message::kStopping;
  switch (stage) {
    case JaxXhost_Received:
      if (sends) return false;
      return !m.terms.cuda || m.state != Message::kMoving || !m.parcel->Passed(Parcel::kLaunched);
    case JaxXhost_Enqueued:
      return !m.admitted || (m.direction() != Direction::kLocal && m.launches_early() &&
                             m.transport && m.parcel->stage < Parcel::kEnqueued);
    case JaxXhost_Met:
    case JaxXhost_Agreed:
      return m.direction() != Direction::kLocal && m.state != Message::kMoving &&
             (stage == JaxXhost_Agreed || !m.met);
    default:
      return true;
  }
}

}  // namespace

uint64_t Message::size() const {
  return call->bound ? parcel->payload.size() : call->expected_bytes / call->messages.size();
}

// A report costs the caller several thread hops, so small chunks share one. It is due when a
// quarter of the lent bytes are through, and so at the latest when all are.
bool Message::TakeStagingNews() {
  bool receives = direction() == Direction::kReceive;
  if (state != kMoving || (receives && held)) {
    return std::exchange(reported, std::nullopt).has_value();
  }
  uint64_t through = receives ? parcel->confirmed : parcel->moved;
  uint64_t lent = std::min(parcel->sources().lent(), parcel->payload.lent());
  if (reported && (through == *reported || 4 * (through - *reported) < lent - *reported)) {
    return false;
  }
  reported = through;
  return true;
}

bool Call::Reached(JaxXhost_Stage stage, const Message* only) const {
  if (stage == JaxXhost_Bound) return bound;
  if (stage == JaxXhost_Awaited) {
    auto receives = [](const Message& m) { return m.direction() == Direction::kReceive; };
    auto came = [&](const Message& m) { return receives(m) && !HoldsBack(m, JaxXhost_Met); };
    return error ? Reached(JaxXhost_Ended)
                 : std::ranges::none_of(messages, receives) || std::ranges::any_of(messages, came);
  }
  if (only && !error) return !HoldsBack(*only, stage);
  return std::ranges::none_of(messages, [&](const Message& m) { return HoldsBack(m, stage); });
}

}  // namespace xhost
