// A Peer whose stream is a pair of strings. The caller plays the other process, the clock and the
// GPU, all on one thread. A broken invariant aborts, so that the fuzzer sees it too.
#pragma once

#include <deque>
#include <string>
#include <vector>

#include "engine/peer.h"
#include "wire_fabric.h"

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
  kHuge,  // More chunks than rdma grants at once, and too slow for the fuzzer.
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
Frame GrantFrame(uint64_t id, uint64_t at, uint64_t size);
Terms TermsOf(Shape shape);

class WireRig final : TransportEvents, DeviceTransport {
 public:
  static constexpr char kBlank = '-';

  explicit WireRig(bool rdma = false);
  // Loses the peer, and checks that every call is then released.
  ~WireRig() override;

  // Returns the message's ticket: 1, 2, 3...
  uint64_t Post(Direction direction, const std::string& tag, Shape shape,
                Manner manner = Manner::kReady);
  // These three ignore a ticket that they do not suit.
  void TimeOut(uint64_t ticket);
  void MakeReady(uint64_t ticket);
  void FinishOnDevice(uint64_t ticket);
  // As when another peer of its call fails.
  void Orphan(uint64_t ticket);

  void Feed(std::string_view bytes);
  void Feed(const Frame& frame) { Feed(frame.Encode()); }
  // The most bytes for each read, and for all writes from now on.
  void Throttle(size_t slice, size_t room);
  void Pass(Duration time);
  // The whole frames written since the last time, without kMoving.
  std::vector<Frame> TakeOutput();

  FakeFabric& fabric() { return static_cast<FakeFabric&>(*services_.rdma->fabric); }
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
  void Extend(std::shared_ptr<Parcel>, uint64_t, std::vector<Mark>) override {}
  void Abort(const std::shared_ptr<Parcel>& parcel, const Error&) override {
    parcel->failed = true;
  }
  Failure OnPeerBytes(int, std::string_view) override { return {}; }
  void DropPeer(int, const Error&) override {}
  void ParcelChanged(uint64_t ticket, Failure failure) override {
    failures_.emplace_back(ticket, failure.value());
  }
  void SendToPeer(int, std::string) override {}

  Services& WithFabric(bool rdma);
  void Pump();
  void Settle();
  void Release(Posted& posted);

  Options options_{.rank = 0, .size = 2, .cuda_ordinals = {0}, .reports = true};
  Ledger ledger_{options_, [](const Message&) { return Clock::now(); }};
  Notices notices_{true};
  Stripes stripes_{*this, 0};
  Services services_;
  Peer peer_;
  std::deque<Posted> posted_;
  std::vector<std::pair<uint64_t, Error>> failures_;
  Time now_{};

  std::string_view input_;
  std::string output_;
  size_t slice_ = kChunkBytes;
  size_t room_ = SIZE_MAX;
};

}  // namespace xhost::test
