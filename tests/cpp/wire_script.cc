#include "wire_script.h"

#include <fstream>

#include "connect/handshake.h"
#include "wire_rig.h"

namespace xhost::test {
namespace {

// A step is five bytes (what, three operands and a length), then that many bytes of text.
enum Step : uint8_t {
  kPostSend,        // Tag, shape, manner.
  kPostReceive,     // The same.
  kTimeOut,         // Ticket.
  kMakeReady,       // Ticket.
  kFinishOnDevice,  // Ticket.
  kThrottle,        // Slice, room.
  kBytes,           // The text, as it stands.
  kFrame,           // Kind, id, value; the text is the body.
  kValidOffer,      // Tag and kind, id, shape and value. The fuzzer could hardly guess the digests.
  kLargeData,       // Id, size.
  kCard,
  kHello,
  kStepCount,
};

std::string Tag(uint8_t number) { return std::string(number % 3, 't'); }

template <class Enum>
Enum Pick(uint8_t number) {
  return static_cast<Enum>(number % static_cast<uint8_t>(Enum::kCount));
}

Card OwnCard() {
  return {"host", *Address::Parse("127.0.0.1", 1), "-", std::string(kTokenBytes, 't'), "auto", 2};
}

void TryCard(std::string_view text) {
  auto card = Card::Decode(std::string(text));
  if (!card) return;
  auto again = Card::Decode(card->Encode());
  Require(again && again->Encode() == card->Encode(), "a card survives encoding");
  Require(card->token.size() == kTokenBytes && card->stripes <= kMaxStripes, "a card is in range");
  Require(Address::Unix(card->local_socket).size <= sizeof(sockaddr_storage), "a name fits");
}

void TryHello(std::string_view bytes) {
  static const Card card = OwnCard();
  auto hello = BodyReader(bytes).Get<Hello>();
  if (hello.Objection(card, 0, 2)) return;
  Require(std::string_view(hello.token.data(), kTokenBytes) == card.token, "the token is right");
  Require(hello.from == 1 && hello.stripe >= -1 && hello.stripe < 2, "a greeting is in range");
}

void Take(WireRig& rig, Step step, uint8_t a, uint8_t b, uint8_t c, std::string_view text) {
  switch (step) {
    case kPostSend:
    case kPostReceive:
      rig.Post(step == kPostSend ? Direction::kSend : Direction::kReceive, Tag(a), Pick<Shape>(b),
               Pick<Manner>(c));
      return;
    case kTimeOut:
      return rig.TimeOut(a);
    case kMakeReady:
      return rig.MakeReady(a);
    case kFinishOnDevice:
      return rig.FinishOnDevice(a);
    case kThrottle:
      return rig.Throttle(a ? a : kChunkBytes, b == 255 ? SIZE_MAX : b * b);
    case kBytes:
      return rig.Feed(text);
    case kFrame:
      return rig.Feed({static_cast<FrameKind>(a), b, c == 255 ? 20000u : c, std::string(text)});
    case kValidOffer: {
      Frame frame = OfferFrame(b, Tag(a), Pick<Shape>(c), static_cast<Offer::Kind>(a / 3 % 6));
      frame.value = c / 128;
      return rig.Feed(frame);
    }
    case kLargeData:
      return rig.Feed({FrameKind::kData, a, 0, std::string(b % 4 * 10000 + c, 'L')});
    case kCard:
      return TryCard(text);
    default:
      return TryHello(text);
  }
}

std::string Do(Step step, auto a, auto b, auto c, const std::string& text = "") {
  return std::string{static_cast<char>(step), static_cast<char>(a), static_cast<char>(b),
                     static_cast<char>(c), static_cast<char>(text.size())} +
         text;
}

}  // namespace

int RunScript(std::string_view script) {
  WireRig rig(script.starts_with(std::string{kFrame, static_cast<char>(FrameKind::kFabric)}));
  while (script.size() >= 5) {
    auto byte = [&](int i) { return static_cast<uint8_t>(script[i]); };
    std::string_view text = script.substr(5, byte(4));
    Take(rig, static_cast<Step>(byte(0) % kStepCount), byte(1), byte(2), byte(3), text);
    script.remove_prefix(5 + text.size());
  }
  int successes = 0;
  for (uint64_t ticket = 1; ticket <= rig.posted(); ++ticket) {
    const Call& call = rig.call(ticket);
    successes += call.released && !call.error && !call.refusal;
  }
  return successes;
}

std::vector<Seed> Seeds() {
  using enum FrameKind;
  auto frame = [](FrameKind kind, int id, int value = 0, const std::string& body = "") {
    return Do(kFrame, kind, id, value, body);
  };
  auto offer = [](int tag, int id, Shape shape, Offer::Kind kind = Offer::kReady) {
    return Do(kValidOffer, tag + 3 * kind, id, shape);
  };
  auto start = [&](int id) { return frame(kStart, id, 0, StartFrame(id).body); };
  auto complaint = [](int tag, bool draining) {
    return Complaint{Tag(tag), false, draining, "why"}.Encode();
  };
  auto finish = [](int ticket) { return Do(kFinishOnDevice, ticket, 0, 0); };

  std::vector<Seed> seeds;
  for (Shape shape :
       {Shape::kPlain, Shape::kStrided, Shape::kAdding, Shape::kNibbles, Shape::kTied}) {
    int size = shape == Shape::kNibbles ? 16 : 64;
    seeds.push_back({Do(kThrottle, 7, 255, 0) + Do(kPostReceive, 1, shape, 0) + start(1) +
                         frame(kData, 1, 0, "abc") +
                         frame(kData, 1, 3, std::string(size - 3, 'd')) + frame(kEnd, 1, size),
                     1});
    seeds.push_back({Do(kPostSend, 0, shape, Manner::kNotReady) +
                         Do(kBytes, 0, 0, 0, OfferFrame(9, "", shape).Encode()) +
                         Do(kMakeReady, 1, 0, 0) + frame(kMoving, 0) + frame(kDone, 9),
                     1});
  }
  seeds.push_back({Do(kPostReceive, 0, Shape::kLarge, Manner::kHeld) + start(1) +
                       Do(kLargeData, 1, 2, 0) + frame(kEnd, 1, 255),
                   1});
  seeds.push_back({Do(kThrottle, 0, 30, 0) + Do(kPostSend, 1, Shape::kLarge, 0) +
                       Do(kPostSend, 2, Shape::kPlain, 0) + offer(1, 8, Shape::kLarge) +
                       offer(2, 9, Shape::kPlain, Offer::kHeld) + frame(kGo, 9, 3) +
                       frame(kGo, 9, 255) + Do(kTimeOut, 1, 0, 0) + Do(kThrottle, 0, 255, 0) +
                       frame(kDone, 9),
                   1});
  seeds.push_back({Do(kPostSend, 0, 0, Manner::kRefused) + Do(kPostSend, 0, Shape::kEmpty, 0) +
                       Do(kPostReceive, 0, 0, Manner::kRefused) +
                       offer(0, 7, Shape::kEmpty, Offer::kRefused) + offer(0, 8, Shape::kEmpty) +
                       frame(kDone, 8) + frame(kSendFailed, 3, 0, complaint(0, false)),
                   1});
  seeds.push_back({Do(kPostSend, 1, Shape::kPlain, 0) + offer(1, 7, Shape::kLarge) +
                       frame(kReceiveFailed, 7, 0, complaint(1, false)) +
                       Do(kPostReceive, 1, Shape::kPlain, 0) +
                       frame(kDisagree, 2, 0,
                             BodyWriter().Put(TermsOf(Shape::kLarge)).Text("options\nleaf").Take()),
                   0});
  seeds.push_back({Do(kPostSend, 1, Shape::kPlain, Manner::kUnbound) +
                       offer(1, 7, Shape::kPlain, Offer::kOpen) + Do(kMakeReady, 1, 0, 0) +
                       Do(kValidOffer, 1, 7, 128 + int(Shape::kPlain)) + frame(kDone, 7) +
                       Do(kPostReceive, 1, Shape::kEmpty, Manner::kUnbound) +
                       frame(kDescribe, 2, 0, "side") + Do(kMakeReady, 2, 0, 0) + start(2),
                   2});
  for (int tag : {0, 1}) {
    seeds.push_back({Do(kPostSend, tag, Shape::kCuda, 0) + offer(tag, 7, Shape::kCuda) + finish(1) +
                         frame(kDone, 7) + Do(kPostReceive, tag, Shape::kCuda, 0) + start(2) +
                         frame(kNccl, 0, 0, "id") + finish(2) + frame(kEnd, 2, 64),
                     2});
  }
  seeds.push_back({Do(kPostReceive, 1, Shape::kCuda, 0) + Do(kTimeOut, 1, 0, 0) + start(1) +
                       finish(1) + frame(kEnd, 1, 64) + Do(kPostSend, 1, Shape::kCuda, 0) +
                       offer(1, 7, Shape::kCuda) + frame(kReceiveFailed, 7, 0, complaint(1, true)) +
                       finish(2) + frame(kDone, 7),
                   0});
  auto grant = [&](int at, int size) { return frame(kGrant, 1, at, GrantFrame(1, at, size).body); };
  seeds.push_back({frame(kFabric, 0, 0, "fake") + Do(kPostReceive, 0, Shape::kStrided, 0) +
                       start(1) + frame(kSource, 0, 0, "a") + grant(0, 3) +
                       frame(kSource, 0, 0, "b") + grant(3, 61) + frame(kEnd, 1, 64) +
                       Do(kPostSend, 0, Shape::kPlain, 0) + Do(kPostSend, 1, Shape::kNibbles, 0) +
                       offer(0, 8, Shape::kPlain) + offer(1, 9, Shape::kNibbles) +
                       frame(kTaken, 8) + frame(kDropped, 9) + frame(kDone, 8) + frame(kDone, 9),
                   3});
  Hello hello{.from = 1};
  hello.token.fill('t');
  seeds.push_back({Do(kCard, 0, 0, 0, OwnCard().Encode()) +
                       Do(kHello, 0, 0, 0, BodyWriter().Put(hello).Take()) +
                       frame(kNote, 0, 0, "note") + frame(kGoodbye, 0),
                   0});
  return seeds;
}

std::vector<std::string> Corpus() {
  std::vector<std::string> scripts;
  std::ifstream file(XHOST_CORPUS);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with('#')) continue;
    std::string& script = scripts.emplace_back();
    for (size_t i = 0; i < line.size(); i += 2) {
      script += static_cast<char>(std::stoi(line.substr(i, 2), nullptr, 16));
    }
  }
  return scripts;
}

}  // namespace xhost::test
