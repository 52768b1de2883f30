// Frames from a peer, right and wrong, and moments in mid-transfer that real threads rarely hit.
#include <gtest/gtest.h>

#include "wire_rig.h"
#include "wire_script.h"

namespace xhost::test {
namespace {

using enum FrameKind;
using enum Direction;

std::string Blank(size_t size) { return std::string(size, WireRig::kBlank); }

std::vector<FrameKind> Kinds(const std::vector<Frame>& frames) {
  std::vector<FrameKind> kinds;
  for (const Frame& frame : frames) kinds.push_back(frame.kind);
  return kinds;
}

bool Succeeded(const Call& call) { return call.released && !call.error; }

TEST(Wire, AReceiveSurvivesBeingCutAnywhere) {
  std::string data(64, '\1'), sums(64, WireRig::kBlank + 1);
  for (Shape shape : {Shape::kPlain, Shape::kAdding}) {
    for (size_t slice = 1; slice <= 200; ++slice) {
      WireRig rig;
      rig.Throttle(slice, SIZE_MAX);
      uint64_t id = rig.Post(kReceive, "", shape);
      rig.Feed(StartFrame(id).Encode() + Frame{kData, id, 0, data.substr(0, 13)}.Encode() +
               Frame{kData, id, 13, data.substr(13)}.Encode());
      ASSERT_FALSE(rig.call(id).released);
      rig.Feed({kEnd, id, 64});
      ASSERT_TRUE(Succeeded(rig.call(id))) << slice;
      ASSERT_EQ(rig.memory(id), shape == Shape::kPlain ? data : sums) << slice;
      ASSERT_EQ(Kinds(rig.TakeOutput()), (std::vector{kOffer, kDone}));
    }
  }
}

TEST(Wire, AMalformedFrameLosesThePeerAndWritesNothing) {
  auto header = [](auto kind, uint32_t size) {
    return BodyWriter().Put(FrameHeader{static_cast<FrameKind>(kind), size, 1, 0}).Take();
  };
  auto offer = [](auto spoil) {
    Frame frame = OfferFrame(7, "", Shape::kPlain);
    spoil(frame.body);
    return frame.Encode();
  };
  const std::string cases[] = {
      header(0, 0),
      header(1000, 0),
      header(kData, 0),
      header(kData, kChunkBytes + 1),
      header(kEnd, 1),
      header(kOffer, UINT32_MAX),
      header(kNote, 2 * kMaxDescriptionBytes),
      Frame{kData, 1, 0, std::string(65, 'x')}.Encode(),
      Frame{kData, 1, 64, "x"}.Encode(),
      Frame{kData, 1, ~uint64_t{0}, "xx"}.Encode(),
      Frame{kData, 2, 8, "12345678"}.Encode(),  // Sums must come in order.
      Frame{kEnd, 1, 64}.Encode(),
      StartFrame(1).Encode(),
      Frame{kStart, 1, 0, "short"}.Encode(),
      Frame{kDone, 9}.Encode(),
      Frame{kDisagree, 1, 0, "short"}.Encode(),
      Frame{kSendFailed, 1, 0, "\xff\xff\xff\xff"}.Encode(),
      Frame{kReceiveFailed, 9, 0, Complaint{}.Encode() + "more"}.Encode(),
      OfferFrame(7, std::string(kMaxTagBytes + 1, 't'), Shape::kPlain).Encode(),
      OfferFrame(7, "", Shape::kPlain, static_cast<Offer::Kind>(200)).Encode(),
      header(kDescribe, 2 * kMaxDescriptionBytes),
      Frame{kOffer, 7, 1, OfferFrame(7, "", Shape::kPlain, Offer::kAsking).body}.Encode(),
      offer([](std::string& body) { body.pop_back(); }),
      offer([](std::string& body) { body += "tie"; }),
  };
  for (const std::string& bytes : cases) {
    SCOPED_TRACE(&bytes - cases);
    WireRig rig;
    rig.Feed(StartFrame(rig.Post(kReceive, "", Shape::kPlain)));
    rig.Feed(StartFrame(rig.Post(kReceive, "", Shape::kAdding)));
    rig.Post(kSend, "", Shape::kPlain);
    rig.Feed(OfferFrame(9, "", Shape::kPlain, Offer::kHeld));
    ASSERT_EQ(rig.loss(), "");
    rig.Feed(bytes);
    EXPECT_NE(rig.loss().find("broke the protocol"), std::string::npos) << rig.loss();
    for (uint64_t ticket : {1, 2, 3}) {
      const Call& call = rig.call(ticket);
      EXPECT_TRUE(call.released && call.error && call.error->code == JaxXhost_PeerFailed);
      EXPECT_EQ(rig.memory(ticket), Blank(64));
    }
  }
}

TEST(Wire, AnAcknowledgementInMidSendIsNoSuccess) {
  WireRig rig;
  rig.Throttle(kChunkBytes, 1000);
  uint64_t send = rig.Post(kSend, "", Shape::kLarge);
  rig.Feed(OfferFrame(9, "", Shape::kLarge));
  rig.Feed({kDone, 9});
  EXPECT_FALSE(Succeeded(rig.call(send)));
}

TEST(Wire, DataGoesOnlyToAReceiveThatHasStarted) {
  WireRig rig;
  uint64_t send = rig.Post(kSend, "", Shape::kPlain),
           receive = rig.Post(kReceive, "", Shape::kPlain);
  for (uint64_t id : {send, receive, uint64_t{99}}) rig.Feed({kData, id, 0, std::string(64, 'x')});
  EXPECT_EQ(rig.memory(send), Blank(64));
  EXPECT_EQ(rig.memory(receive), Blank(64));
}

TEST(Wire, AReceiveThatFailsInMidChunkDropsTheRestAndSparesOtherTags) {
  WireRig rig;
  uint64_t failing = rig.Post(kReceive, "a", Shape::kPlain);
  uint64_t healthy = rig.Post(kReceive, "b", Shape::kPlain);
  rig.Feed(StartFrame(failing).Encode() + StartFrame(healthy).Encode());
  std::string chunk = Frame{kData, failing, 0, std::string(64, 'x')}.Encode();
  rig.Feed(chunk.substr(0, sizeof(FrameHeader) + 10));
  rig.TimeOut(failing);
  rig.Feed(chunk.substr(sizeof(FrameHeader) + 10) + Frame{kEnd, failing, 64}.Encode());
  rig.Feed({kData, healthy, 0, std::string(64, 'y')});
  rig.Feed({kEnd, healthy, 64});
  EXPECT_EQ(rig.memory(failing), std::string(10, 'x') + Blank(54));
  EXPECT_EQ(rig.memory(healthy), std::string(64, 'y'));
  EXPECT_EQ(Kinds(rig.TakeOutput()), (std::vector{kOffer, kOffer, kReceiveFailed, kDone}));
}

TEST(Wire, ASendThatFailsInMidChunkIsPaddedAndNeverConfirmed) {
  WireRig rig;
  rig.Throttle(kChunkBytes, 1000);
  uint64_t send = rig.Post(kSend, "", Shape::kLarge);
  rig.Feed(OfferFrame(9, "", Shape::kLarge));
  rig.TimeOut(send);
  EXPECT_TRUE(rig.call(send).released);
  rig.Throttle(kChunkBytes, SIZE_MAX);
  std::vector<Frame> frames = rig.TakeOutput();
  ASSERT_EQ(Kinds(frames), (std::vector{kStart, kData, kSendFailed}));
  EXPECT_EQ(frames[1].body.front(), WireRig::kBlank);
  EXPECT_EQ(frames[1].body.find_first_not_of('\0', 1000), std::string::npos);
}

TEST(Wire, SeedsReachTheirEndsAndSurviveEveryCutAndFlip) {
  int spoiled = 0;
  for (const auto& [script, successes] : Seeds()) {
    EXPECT_EQ(RunScript(script), successes) << Printable(script);
    for (size_t i = 0; i < script.size(); ++i) {
      std::string flipped = script;
      flipped[i] ^= static_cast<char>(1 << i % 8);
      spoiled += RunScript(flipped) < successes;
      EXPECT_LE(RunScript(script.substr(0, i)), successes);
    }
  }
  EXPECT_GT(spoiled, 0);
}

TEST(Wire, InputsThatTheFuzzerFoundBreakNoInvariant) {
  int successes = 0;
  for (const std::string& script : Corpus()) successes += RunScript(script);
  EXPECT_GT(successes, 0);
}

}  // namespace
}  // namespace xhost::test
