// A Peer whose stream is a pair of strings. The caller plays the other process, the clock and the
// GPU, all on one thread. A broken invariant aborts, so that the fuzzer sees it too.
#pragma once

#include <deque>
#include <string>
#include <vector>

#include "engine/peer.h"

namespace xhost::test {

enum class Shape : uint8_t {
  kEmpty,
  kPlain,    // 64 bytes.
  kStrided,  // 4 runs of 16 bytes, with gaps.
  kAdding,   // 8 integers of 64 bits.
  kNibbles,  // 31 elements of 4 bits, with gaps.
  kTied,     // Two leaves on the same 64 bytes.
  kLarge,    // Too large to be copied next to its frames.
  kCuda,
  kCount,
};

enum class Manner : uint8_t { kReady, kRefused, kNotReady, kHeld, kUnbound, kCount };

struct Frame {
  FrameKind kind;
  uint64_t id = 0;
  uint64_t value = 0;
  std::string body;

  std::string Encode() const;
};

// What a correct peer would send about a message of this shape.
Frame OfferFrame(uint64_t id, const std::string& tag, Shape shape,
                 Offer::Kind kind = Offer::kReady);
Frame StartFrame(uint64_t id);
Terms TermsOf(Shape shape);

class WireRig final : TransportEvents, DeviceTransport {
 public:
  static constexpr char kBlank = '-';

  WireRig();
  // Loses the peer, and checks that every call is then released.
  ~WireRig() override;

  // Returns the message's ticket: 1, 2, 3...
  uint64_t Post(Direction direction, const std::string& tag, Shape shape,
                Manner manner = Manner::kReady);
  // These three ignore a ticket that they do not suit.
  void TimeOut(uint64_t ticket);
  void MakeReady(uint64_t ticket);
  void FinishOnDevice(uint64_t ticket);

  void Feed(std::string_view bytes);
  void Feed(const Frame& frame) { Feed(frame.Encode()); }
  // The most bytes for each read, and for all writes from now on.
  void Throttle(size_t slice, size_t room);
  // The whole frames written since the last time, without kMoving.
  std::vector<Frame> TakeOutput();

  size_t posted() const { return posted_.size(); }
  const Call& call(uint64_t ticket) const { return *posted_.at(ticket - 1).call; }
  const std::string& memory(uint64_t ticket) const;
  // Why the peer was lost, or nothing.
  std::string loss() const;

 private:
  class StringStream;
  struct Posted {
    std::shared_ptr<Call> call;
    Shape shape;
    // Freed on release, so that AddressSanitizer catches any later access.
    std::unique_ptr<std::string> memory;
    std::string last_contents;
  };

  void Submit(std::shared_ptr<Parcel> parcel) override;
  void Abort(const std::shared_ptr<Parcel>& parcel, const Error&) override {
    parcel->failed = true;
  }
  Failure OnPeerBytes(int, std::string_view) override { return {}; }
  void DropPeer(int, const Error&) override {}
  void ParcelChanged(uint64_t, Failure) override {}
  void SendToPeer(int, std::string) override {}

  void Pump();
  void Settle();
  void Release(Posted& posted);

  Options options_{.rank = 0, .size = 2, .cuda_ordinals = {0}, .reports = true};
  Ledger ledger_{options_};
  Notices notices_{true};
  Stripes stripes_{*this, 0};
  Services services_;
  Peer peer_{services_, 1};
  std::deque<Posted> posted_;

  std::string_view input_;
  std::string output_;
  size_t slice_ = kChunkBytes;
  size_t room_ = SIZE_MAX;
};

// Aborts with a message unless `holds`.
void Require(bool holds, const char* what);

}  // namespace xhost::test
