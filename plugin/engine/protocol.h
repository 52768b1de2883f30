// The frames that two engines exchange.
//
// The sender does all the matching. A transfer is:
//
//   receiver                         sender
//      kOffer(id, what I expect) -->   pairs it with its oldest unmatched send on that tag
//   <-- kStart(id)                     if they agree; if not, kDisagree(id, what I have)
//      kGo(id) -->                     only if the offer asked to be waited for
//   <-- kData... kEnd(id)              (or NCCL moves the bytes, and only kEnd comes this way)
//      kDone(id) -->
//
// So no byte travels before it has a place to go, and after kOffer every frame names its transfer:
// an idle channel has no state. Either end may give up with kSendFailed or kReceiveFailed, which
// fails that transfer and all later ones on its channel.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/text.h"
#include "jax_xhost/extension.h"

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
  };

  uint64_t id = 0;
  std::string tag;
  Kind kind = kReady;
  std::string reason;
  Terms terms;
  std::vector<JaxXhost_Tie> ties;

  std::string Encode() const;
  static std::optional<Offer> Decode(uint64_t id, std::string_view body);
};

// The body of kSendFailed and kReceiveFailed.
struct Complaint {
  std::string tag;
  bool mismatch = false;  // Then `text` is the error of both ends, as it stands.
  bool draining = false;  // The receiver will still take the bytes, and throw them away.
  std::string text;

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

// " with tag 'x'", or nothing.
std::string WithTag(const std::string& tag);

}  // namespace xhost
