#include "wire_rig.h"

#include <cstdio>
#include <cstdlib>

namespace xhost::test {
namespace {

// Those of kStrided and kNibbles leave the second half of every 32 bytes alone.
size_t MemoryBytes(Shape shape) {
  if (shape == Shape::kEmpty) return 0;
  if (shape == Shape::kHuge) return (rdma::kWindow + 1) * kChunkBytes;
  return shape == Shape::kLarge ? 20000 : shape == Shape::kStrided ? 128 : 64;
}

void AddPieces(Payload& payload, Shape shape, Direction direction, std::string& memory) {
  static constexpr int64_t kRows[] = {4, 16}, kRowStrides[] = {32, 1};
  static constexpr int64_t kWords = 8, kNibbles = 31, kOne = 1;
  static constexpr JaxXhost_Region kStrided{8, 2, 0, kRows, kRowStrides},
      kAdding{64, 1, 0, &kWords, &kOne}, kPacked{4, 1, 1, &kNibbles, &kOne};
  JaxXhost_Memory given{.data = memory.data(), .size = memory.size()};
  if (shape == Shape::kStrided) given.region = &kStrided;
  if (shape == Shape::kNibbles) given.region = &kPacked;
  if (shape == Shape::kAdding) given.region = &kAdding;
  if (shape == Shape::kAdding && direction == Direction::kReceive) given.mode = JaxXhost_AddInteger;
  for (uint32_t leaf = 0; leaf < (shape == Shape::kTied ? 2 : 1); ++leaf) {
    IndexCache indices;
    auto region = Region::Create(given, indices);
    Require(!!region, "the rig's regions are valid");
    payload.Add({.region = *region, .leaf = leaf});
  }
}

}  // namespace

void Require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "broken invariant: %s\n", what);
  std::abort();
}

std::string Frame::Encode() const {
  FrameHeader header{kind, static_cast<uint32_t>(body.size()), id, value};
  return BodyWriter().Put(header).Take() + body;
}

Terms TermsOf(Shape shape) {
  std::string memory(MemoryBytes(shape), '\0');
  Payload payload;
  AddPieces(payload, shape, Direction::kSend, memory);
  return {.shape = payload.shape(), .size = payload.size(), .cuda = shape == Shape::kCuda};
}

Frame OfferFrame(uint64_t id, const std::string& tag, Shape shape, Offer::Kind kind) {
  Offer offer{.id = id, .tag = tag, .kind = kind, .reason = "reason", .terms = TermsOf(shape)};
  if (shape == Shape::kTied) {
    offer.ties = {{1, 0}};
    offer.terms.size /= 2;
  }
  return {FrameKind::kOffer, id, 0, offer.Encode()};
}

Frame StartFrame(uint64_t id) {
  return {FrameKind::kStart, id, 0, BodyWriter().Put(JaxXhost_Pages{}).Take()};
}

Frame GrantFrame(uint64_t id, uint64_t at, uint64_t size) {
  return {FrameKind::kGrant, id, at, BodyWriter().Put(rdma::Grant{.size = size}).Take()};
}

class WireRig::StringStream final : public Stream {
 public:
  explicit StringStream(WireRig& rig) : rig_(rig) {}

  const Traits& traits() const override {
    static constexpr Traits kTraits{"string", 128, 32, true};
    return kTraits;
  }
  size_t Readable() override { return std::min(rig_.input_.size(), rig_.slice_); }
  size_t Writable() override { return std::min(rig_.room_, kChunkBytes); }
  Result<size_t> Read(std::span<const iovec> spans, bool) override {
    size_t limit = Readable(), done = 0;
    for (const iovec& span : spans) {
      done += rig_.input_.copy(static_cast<char*>(span.iov_base),
                               std::min(span.iov_len, limit - done), done);
    }
    rig_.input_.remove_prefix(done);
    return done;
  }
  size_t Write(std::span<const iovec> spans) override {
    size_t before = rig_.room_;
    for (const iovec& span : spans) {
      size_t length = std::min(span.iov_len, rig_.room_);
      rig_.output_.append(static_cast<char*>(span.iov_base), length);
      rig_.room_ -= length;
    }
    return before - rig_.room_;
  }
  bool Delivered() override { return true; }
  int fd() const override { return -1; }
  void OnEvents(uint32_t) override {}
  bool PrepareToSleep(bool) override { return true; }

 private:
  WireRig& rig_;
};

Services& WireRig::WithFabric(bool rdma) {
  TransportEvents& events = *this;
  if (rdma) services_.rdma.emplace(std::make_unique<FakeFabric>(), events);
  return services_;
}

WireRig::WireRig(bool rdma)
    : services_{options_,
                ledger_,
                notices_,
                stripes_,
                [this]() -> DeviceTransport& { return *this; },
                [](int, int) {}},
      peer_(WithFabric(rdma), 1) {
  peer_.Attach(std::make_unique<StringStream>(*this), 0);
}

WireRig::~WireRig() {
  peer_.SayGoodbye();
  Throttle(kChunkBytes, SIZE_MAX);
  TakeOutput();
  peer_.Lose({JaxXhost_PeerFailed, "the test is over"});
  Settle();
  for (uint64_t ticket = 1; ticket <= posted(); ++ticket) FinishOnDevice(ticket);
  Require(ledger_.calls().empty(), "every call ends");
  Require(peer_.unfinished_receives() == 0, "every receive is counted out once");
  for (const Posted& posted : posted_) Require(!posted.memory, "every call is released");
  Require(!services_.rdma || fabric().registered.empty(), "every registration ends");
}

uint64_t WireRig::Post(Direction direction, const std::string& tag, Shape shape, Manner manner) {
  bool refused = manner == Manner::kRefused;
  if (refused) shape = Shape::kEmpty;
  auto call = std::make_shared<Call>();
  Posted& posted = posted_.emplace_back(
      Posted{call, shape, std::make_unique<std::string>(MemoryBytes(shape), kBlank)});
  call->user_id = posted_.size();
  call->cuda = shape == Shape::kCuda;
  call->unmet = manner == Manner::kNotReady;
  call->bound = manner != Manner::kUnbound;
  if (!call->bound) call->side = std::make_shared<const std::string>("side");
  if (refused) call->refusal = "refused";
  if (shape == Shape::kTied) call->src_ties = {{1, 0}}, call->dst_ties = {{1, 0}};

  Message& message = call->messages.emplace_back();
  message.parcel = std::make_shared<Parcel>();
  message.parcel->peer = 1;
  message.parcel->direction = direction;
  message.parcel->tag = tag;
  AddPieces(message.parcel->payload, shape, direction, *posted.memory);
  message.description = std::make_shared<std::string>("options\nleaf");
  message.terms = TermsOf(shape);
  message.orphan = refused;
  message.held = manner == Manner::kHeld && direction == Direction::kReceive && !call->cuda;
  ledger_.Open(call, Clock::now());
  peer_.Post(message);
  Pump();
  return call->user_id;
}

void WireRig::TimeOut(uint64_t ticket) {
  Message* message = ledger_.Find(ticket);
  if (!message || !message->live() || message->orphan) return;
  peer_.LastProgress(*message);
  peer_.Fail(*message, {JaxXhost_Timeout, ledger_.Describe(*message)});
  Pump();
}

void WireRig::Orphan(uint64_t ticket) {
  ledger_.Orphan(*ledger_.Find(ticket));
  posted_.at(ticket - 1).call->error = Error{JaxXhost_PeerFailed, "another peer has failed"};
  Pump();
}

void WireRig::MakeReady(uint64_t ticket) {
  Message* message = ledger_.Find(ticket);
  if (!message || message->call->ready()) return;
  message->call->unmet = 0;
  message->call->bound = true;
  message->call->side = nullptr;
  if (!message->live()) return;
  peer_.Examine(*message);
  Pump();
}

void WireRig::Submit(std::shared_ptr<Parcel> parcel) {
  Require(parcel->stage.exchange(Parcel::kLaunched) == Parcel::kNew, "a parcel is launched once");
}

void WireRig::FinishOnDevice(uint64_t ticket) {
  Message* message = ledger_.Find(ticket);
  if (!message || message->parcel->stage != Parcel::kLaunched) return;
  message->parcel->stage = Parcel::kFinished;
  message->live() ? peer_.Examine(*message) : ledger_.End(*message);
  Pump();
}

void WireRig::Feed(std::string_view bytes) {
  input_ = bytes;
  Pump();
  Require(input_.empty() || peer_.lost(), "reading never stalls");
  input_ = {};
}

void WireRig::Throttle(size_t slice, size_t room) {
  slice_ = slice;
  room_ = room;
  Pump();
}

void WireRig::Pass(Duration time) {
  now_ += time;
  Pump();
}

void WireRig::Pump() {
  do Settle();
  while ((peer_.connected() && peer_.Pump(now_)) ||
         (services_.rdma && services_.rdma->Poll(now_)) || !failures_.empty());
  Settle();
}

void WireRig::Settle() {
  for (const auto& [ticket, error] : std::exchange(failures_, {})) {
    if (Message* message = ledger_.Find(ticket)) peer_.Fail(*message, error);
  }
  while (Call* call = ledger_.TakeChanged()) ledger_.Report(*call);
  for (JaxXhost_Report report; ledger_.TakeReports(&report, 1);) {
    if (report.released) Release(posted_.at(report.user_id - 1));
  }
}

void WireRig::Release(Posted& posted) {
  Require(!!posted.memory, "a call is released once");
  Require(!services_.rdma || !fabric().Covers(*posted.memory), "released memory is not pinned");
  posted.last_contents = *std::exchange(posted.memory, nullptr);
  const Call& call = *posted.call;
  const Parcel& parcel = *call.messages[0].parcel;
  Require(parcel.stage != Parcel::kLaunched, "no stream still uses released memory");
  if (call.error) {
    const std::string& text = call.error->message;
    Require(Printable(text, SIZE_MAX) == text, "a peer's text is escaped");
  } else if (!call.cuda) {
    Require(parcel.moved >= parcel.payload.size(), "success means that the bytes have moved");
  }

  std::string_view contents = posted.last_contents;
  auto blank = [](std::string_view part) { return part.find_first_not_of(kBlank) == part.npos; };
  if (parcel.direction == Direction::kSend || parcel.moved == 0 || call.cuda) {
    Require(blank(contents), "only incoming host bytes change memory");
  } else if (posted.shape == Shape::kStrided || posted.shape == Shape::kNibbles) {
    for (size_t gap = 16; gap < contents.size(); gap += 32) {
      Require(blank(contents.substr(gap, 16)), "nothing outside a region is written");
    }
  }
}

std::vector<Frame> WireRig::TakeOutput() {
  std::vector<Frame> frames;
  std::string_view rest = output_;
  while (rest.size() >= sizeof(FrameHeader)) {
    auto header = BodyReader(rest).Get<FrameHeader>();
    Require(WithinLimits(header), "our own frames are well formed");
    if (rest.size() < sizeof header + header.size) break;
    std::string body(rest.substr(sizeof header, header.size));
    rest.remove_prefix(sizeof header + header.size);
    if (header.kind == FrameKind::kMoving) continue;
    frames.push_back({header.kind, header.id, header.value, std::move(body)});
  }
  output_.erase(0, output_.size() - rest.size());
  return frames;
}

const std::string& WireRig::memory(uint64_t ticket) const {
  const Posted& posted = posted_.at(ticket - 1);
  return posted.memory ? *posted.memory : posted.last_contents;
}

std::string WireRig::loss() const {
  return peer_.lost() ? peer_.Check(Direction::kSend, "unused")->message : "";
}

}  // namespace xhost::test
