// The frames that two engines exchange.
//
// The sender does all the matching. A transfer is:
//
//   receiver                         sender
//      kOffer(id, what I expect) -->   pairs it with its oldest unmatched send on that tag
//   <-- kStart(id)                     if they agree; if not, kDisagree(id, what I have)
//      kGo(id, bytes) -->              only if the offer asked to be waited for; again for more
//   <-- kData... kEnd(id)              (or NCCL moves the bytes, and only kEnd comes this way)
//      kDone(id) -->
//
// A receive that has no memory yet keeps its place with an open offer, which carries its side:
//
//      kOffer(id, open, my side) -->   pairs it with the send in the same place
//   <-- kDescribe(id, my side)         each end can now plan, and bind its memory
//      kOffer(id, what I expect) -->   with the value 1; it goes on as above
//
// A receive that cannot describe its side until it has seen the sender's starts one step earlier:
//
//      kOffer(id, asking) -->
//   <-- kDescribe(id, my side)
//      kOffer(id, open, my side) -->   with the value 1; no second kDescribe follows
//
// So no byte travels before it has a place to go, and after kOffer every frame names its transfer:
// an idle channel has no state. Either end may give up with kSendFailed or kReceiveFailed, which
// fails that transfer and all later ones on its channel.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/text.h"
#include "engine/history.h"

namespace xhost {

// What the two ends of a transfer compare, apart from the description itself.
struct Terms {
  Digest description;
  Digest shape;
  uint64_t size = 0;  // Without tied leaves.
  uint32_t cuda = 0;
  uint32_t plain = 0;  // Not compared: the receiver can take its bytes in any order.
  JaxXhost_Pages pages{};
};

struct Offer {
  enum Kind : uint8_t {
    kReady,
    kRefused,  // Takes its turn. The channel goes on if the sender refused too.
    kBroken,   // Takes its turn and fails the channel.
    kHeld,     // As kReady, but the bytes are to wait for kGo.
    kOpen,     // Only keeps its place, until an offer with the same id completes it.
    kAsking,   // As kOpen, but its side follows once it has heard the sender's.
  };

  uint64_t id = 0;
  std::string tag;
  Kind kind = kReady;
  std::string reason;
  Terms terms;
  std::vector<JaxXhost_Tie> ties;
  bool cancelled = false;  // Why it is kBroken.
  Provenance provenance;
  std::shared_ptr<const std::string> side;  // Of kOpen.

  bool refuses() const { return kind == kRefused || kind == kBroken; }
  bool incomplete() const { return kind == kOpen || kind == kAsking; }
  std::string Encode() const;
  static std::optional<Offer> Decode(uint64_t id, std::string_view body);
};

// The body of kSendFailed and kReceiveFailed.
struct Complaint {
  std::string tag;
  bool mismatch = false;  // Then `text` is the error of both ends, as it stands.
  bool draining = false;  // The receiver will still take the bytes, and throw them away.
  std::string text;
  bool cancelled = false;

  std::string Encode() const;
  static std::optional<Complaint> Decode(std::string_view body);
};

// Adds what `theirs` knows to `ours`. If they conflict it changes nothing and returns false.
bool MergePages(JaxXhost_Pages& ours, const JaxXhost_Pages& theirs);

struct View {
  std::string name;
  Terms terms;
  std::string_view description;
};

// Shows the first thing on which the two ends differ, as each sees it.
std::string ExplainMismatch(const std::string& tag, const View& sender, const View& receiver);

// For a call that IsStale.
std::string ExplainStale(const std::string& tag, const std::string& caller,
                         const std::string& other);

// " with tag 'x'", or nothing.
std::string WithTag(const std::string& tag);

}  // namespace xhost
