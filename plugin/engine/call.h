// One CrossHostTransferBuffers call, prepared. The engine's lock guards it once it is submitted.
#pragma once

#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "engine/protocol.h"
#include "transport/transport.h"

namespace xhost {

struct Call;

// A call that receives from several peers holds their bytes back until all have agreed, so that a
// disagreement leaves its destinations unchanged. But a late peer must not hold up the others'
// channels, so it waits only this long after the first has agreed.
inline constexpr Duration kHoldTime = 1s;
// A call that has made no progress for this long logs a warning, and again at doubling intervals.
inline constexpr Duration kFirstWarning = 30s;

// A call's turn on one channel, or its local copies. Sends and receives share this form.
struct Message {
  enum State {
    kPosted,    // Waits for its turn, its dependencies or the peer's call.
    kOffered,   // A receive whose offer has gone out.
    kDisputed,  // A send that waits for the receiver to word their disagreement.
    kMoving,    // Agreed.
    kStopping,  // Failed, but a GPU stream may still touch its memory.
    kEnded,
  };

  Call* call = nullptr;
  std::shared_ptr<Parcel> parcel;
  std::shared_ptr<const std::string> description;
  Terms terms;
  Provenance provenance;

  State state = kPosted;
  Transport* transport = nullptr;  // Set once the parcel is submitted.
  bool admitted = true;            // False while its channel is full.
  bool announced = false;          // Its open offer has gone out or, of a send, its side.
  bool met = false;                // The peer has made its call.
  bool confirmed = false;          // A CUDA send has vouched for its bytes.
  bool held = false;               // Its bytes wait for kGo.
  bool peer_takes_stripes = false;
  uint64_t emptied = 0;  // Of staged destinations: the bytes that the caller has taken out.
  // Of a staged call: the bytes that were through at its last report, if it could move by then.
  std::optional<uint64_t> reported;
  // It takes its turn on the channel, but the call no longer waits for it and lends it no memory.
  bool orphan = false;
  Failure error;
  Time since;  // Of its last change of state.

  int peer() const { return parcel->peer; }
  Direction direction() const { return parcel->direction; }
  const std::string& tag() const { return parcel->tag; }
  uint64_t size() const;  // Until it is bound, its share of what the call expects.
  bool live() const { return state < kStopping; }
  bool awaits_emptying() const {
    return parcel->payload.staged() && !orphan && emptied < parcel->payload.size();
  }
  // For a staged call: whether Event_Lend has enough news to be worth waking the caller for. If so,
  // that counts as reported.
  bool TakeStagingNews();
  bool pending() const { return state != kEnded && !orphan; }
  // Untagged CUDA work is launched at the call, before the two ends have agreed, to keep it in
  // program order with XLA's collectives.
  bool launches_early() const { return terms.cuda && tag().empty() && parcel->payload.size(); }
};

struct Call {
  uint64_t user_id = 0;
  Duration timeout = kForever;
  bool cuda = false;
  bool counted = true;
  JaxXhost_Origin origin{};
  std::string tag;
  // Until it is bound, its messages only keep their places.
  bool bound = true;
  uint64_t expected_bytes = 0;
  std::shared_ptr<const std::string> side, peer_side;  // If it needs the peers' to be planned.
  bool side_later = false;                             // Until then, `side` is empty.
  std::shared_ptr<Call> guess;  // What to bind it to, if the two have the same `peer_side`.
  bool late = false;            // Some of its memory is to be supplied or lent.
  bool staged = false;
  std::vector<void*> supplied;
  std::optional<std::string> refusal;
  JaxXhost_Pages pages{};  // What this process and the peers heard so far know.
  std::unordered_map<uint32_t, uint32_t> src_ties;
  std::vector<JaxXhost_Tie> dst_ties;
  std::vector<Message> messages;  // They never move after submission. Local ones come last.
  int unmet = 0;                  // Dependencies that are not ready.
  std::shared_ptr<void> holds;    // Keeps PJRT buffers alive until the call is released.

  Time started;
  std::optional<Time> hold_until;
  Time warned_at{};  // Of a stall.
  Failure error;     // The first.
  bool dirty = false;
  bool meeting_reported = false;
  bool failure_reported = false;
  bool released = false;

  bool ready() const { return bound && !unmet; }
  // With `only`, the stage of that one message.
  bool Reached(JaxXhost_Stage stage, const Message* only = nullptr) const;
};

}  // namespace xhost
