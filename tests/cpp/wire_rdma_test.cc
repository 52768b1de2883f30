// The rdma transport's frames, right and wrong, on a fabric that misbehaves when told to.
#include <gtest/gtest.h>

#include "wire_rig.h"

namespace xhost::test {
namespace {

using enum FrameKind;
using enum Direction;

class WireRdma : public testing::Test {
 protected:
  WireRdma() { Greet(rig); }

  static void Greet(WireRig& wire) {
    wire.Feed({kFabric, 0, 0, wire.fabric().dialect});
    wire.Feed({kSource, 0, 0, "there"});
    wire.TakeOutput();
  }
  uint64_t Receive(Shape shape, const std::string& tag = "") {
    uint64_t id = rig.Post(kReceive, tag, shape);
    rig.Feed(StartFrame(id));
    rig.TakeOutput();
    return id;
  }
  std::vector<Frame> Sent(FrameKind kind) {
    std::vector<Frame> frames = rig.TakeOutput();
    std::erase_if(frames, [&](const Frame& frame) { return frame.kind != kind; });
    return frames;
  }
  bool Holds(uint64_t id, char byte) {
    return rig.memory(id).find_first_not_of(byte) == std::string::npos;
  }

  WireRig rig{true};
  FakeFabric& fabric = rig.fabric();
};

TEST_F(WireRdma, SumsAreMadeOnceAndInOrderThoughReadsAreRefusedFailAndOvertake) {
  uint64_t id = Receive(Shape::kAdding);
  fabric.mood = FakeFabric::kConnecting;
  rig.Feed(GrantFrame(id, 0, 13).Encode() + GrantFrame(id, 13, 51).Encode());
  for (auto mood : {FakeFabric::kFails, FakeFabric::kHangs}) {
    fabric.mood = mood;
    rig.Pass(1s);
    ASSERT_TRUE(Holds(id, WireRig::kBlank));
  }
  rig.Feed({kSource, 0, 0, "elsewhere"});
  EXPECT_EQ(fabric.endpoints_opened, 3);
  fabric.mood = FakeFabric::kWorks;
  rig.Pass(1s);
  EXPECT_EQ(Sent(kTaken).size(), 2u);
  EXPECT_FALSE(rig.call(id).released);
  rig.Feed({kEnd, id, 64});
  EXPECT_TRUE(rig.call(id).released && !rig.call(id).error);
  EXPECT_TRUE(Holds(id, static_cast<char>(WireRig::kBlank + FakeFabric::kRemote)));
}

TEST_F(WireRdma, AFailedReceiveStopsItsReadsAndSparesOtherTags) {
  uint64_t failing = Receive(Shape::kHuge, "a"), healthy = Receive(Shape::kPlain, "b");
  fabric.mood = FakeFabric::kHangs;
  rig.Feed(GrantFrame(failing, 0, kChunkBytes).Encode() + GrantFrame(healthy, 0, 64).Encode());
  ASSERT_TRUE(fabric.Covers(rig.memory(failing)));
  ASSERT_FALSE(fabric.Covers(rig.memory(healthy)));
  ASSERT_EQ(fabric.being_written.size(), 2u);
  rig.TimeOut(failing);
  EXPECT_EQ(Sent(kDropped).size(), 1u);
  fabric.mood = FakeFabric::kWorks;
  rig.Feed({kMoving});
  rig.Feed({kEnd, healthy, 64});
  EXPECT_TRUE(Holds(failing, WireRig::kBlank));
  EXPECT_TRUE(Holds(healthy, FakeFabric::kRemote));
  EXPECT_TRUE(rig.call(healthy).released && !rig.call(healthy).error);
}

TEST_F(WireRdma, AReceiveThatIsThrownAwayReadsNoMoreAndItsSenderSucceeds) {
  uint64_t id = Receive(Shape::kPlain);
  fabric.mood = FakeFabric::kHangs;
  rig.Feed(GrantFrame(id, 0, 24));
  rig.Orphan(id);
  EXPECT_EQ(Sent(kDropped).size(), 1u);
  fabric.mood = FakeFabric::kWorks;
  rig.Feed(GrantFrame(id, 24, 40));
  EXPECT_EQ(Sent(kTaken).size(), 1u);
  rig.Feed(Frame{kEnd, id, 24}.Encode() + Frame{kEnd, id, 40}.Encode());
  EXPECT_EQ(Sent(kDone).size(), 1u);
  EXPECT_TRUE(Holds(id, WireRig::kBlank));
}

TEST_F(WireRdma, ASendPinsOneWindowInPlaceAndNothingOnceItIsTaken) {
  uint64_t send = rig.Post(kSend, "", Shape::kHuge);
  rig.Feed(OfferFrame(9, "", Shape::kHuge));
  constexpr size_t kSpans = rdma::kWindow * kChunkBytes / rdma::kSpanBytes;
  EXPECT_EQ(fabric.registered.size(), kSpans);
  EXPECT_TRUE(fabric.Covers(rig.memory(send)));
  for (uint64_t at = 0; at < rig.memory(send).size(); at += kChunkBytes) {
    rig.Feed({kTaken, 9, at + kChunkBytes});  // Out of turn.
    rig.Feed({kTaken, 9, at});
    rig.Feed({kTaken, 9, at});
    ASSERT_EQ(Sent(kEnd).size(), 1u);
    ASSERT_LE(fabric.registered.size(), kSpans + 1);
  }
  EXPECT_TRUE(fabric.registered.empty());
  rig.Feed({kDone, 9});
  EXPECT_TRUE(rig.call(send).released && !rig.call(send).error);
}

TEST_F(WireRdma, AFailedSendIsNeverConfirmedAndTheOthersGoOnAtANewAddress) {
  uint64_t failing = rig.Post(kSend, "a", Shape::kHuge);
  rig.Post(kSend, "b", Shape::kPlain);
  rig.Feed(OfferFrame(8, "a", Shape::kHuge).Encode() + OfferFrame(9, "b", Shape::kPlain).Encode());
  std::string first = Sent(kSource).at(0).body;
  rig.TimeOut(failing);
  EXPECT_EQ(fabric.registered.size(), 1u);
  EXPECT_NE(Sent(kSource).at(0).body, first);
  rig.Feed(Frame{kTaken, 8, 0}.Encode() + Frame{kTaken, 9, 0}.Encode());
  std::vector<Frame> confirmed = Sent(kEnd);
  ASSERT_EQ(confirmed.size(), 1u);
  EXPECT_EQ(confirmed[0].id, 9u);
}

TEST_F(WireRdma, AFabricThatKeepsFailingIsBlamed) {
  uint64_t id = Receive(Shape::kPlain);
  fabric.mood = FakeFabric::kFails;
  rig.Feed(GrantFrame(id, 0, 64));
  for (int i = 0; i < 8; ++i) {
    ASSERT_FALSE(rig.call(id).error);
    rig.Pass(2s);
  }
  EXPECT_EQ(rig.call(id).error.value().message, "the cable is loose");
}

TEST_F(WireRdma, AFabricThatNeverConnectsIsNamedAtTheDeadline) {
  uint64_t id = Receive(Shape::kPlain);
  fabric.mood = FakeFabric::kConnecting;
  rig.Feed(GrantFrame(id, 0, 64));
  rig.TimeOut(id);
  EXPECT_NE(rig.call(id).error.value().message.find("RDMA has no connection"), std::string::npos);
}

TEST_F(WireRdma, MemoryThatCannotBePinnedFailsItsTransfer) {
  fabric.mood = FakeFabric::kFull;
  uint64_t receive = Receive(Shape::kPlain), send = rig.Post(kSend, "", Shape::kPlain);
  rig.Feed(GrantFrame(receive, 0, 64).Encode() + OfferFrame(9, "", Shape::kPlain).Encode());
  for (uint64_t id : {receive, send}) {
    EXPECT_EQ(rig.call(id).error.value().message, "nothing more can be pinned");
  }
}

TEST_F(WireRdma, AMalformedFrameLosesThePeerAndWritesNothing) {
  auto grant = [](uint64_t id, uint64_t at, uint64_t size) {
    return GrantFrame(id, at, size).Encode();
  };
  std::string too_many, too_large = grant(2, 0, kChunkBytes + 1);
  for (uint64_t at = 0; at <= rdma::kWindow; ++at) too_many += grant(1, at, 1);
  const std::string cases[] = {
      grant(1, 0, 0),
      grant(1, 0, 65),
      grant(1, 1, 8),
      grant(1, 0, ~uint64_t{0}),
      grant(1, 0, 64) + grant(1, 64, 1),
      grant(1, 0, 8) + grant(1, 0, 8),
      grant(1, 0, 64) + Frame{kEnd, 1, 64}.Encode(),
      too_large,
      too_many,
      Frame{kGrant, 1, 0, "short"}.Encode(),
      Frame{kSource}.Encode(),
      Frame{kSource, 0, 0, std::string(kMaxFabricText + 1, 'a')}.Encode(),
      Frame{kFabric, 0, 0, fabric.dialect}.Encode(),
      Frame{kTaken, 9, 0, "body"}.Encode(),
      Frame{kDone, 9}.Encode(),
  };
  for (const std::string& bytes : cases) {
    SCOPED_TRACE(&bytes - cases);
    WireRig wire(true);
    Greet(wire);
    wire.Feed(StartFrame(wire.Post(kReceive, "", Shape::kPlain)));
    wire.Feed(
        StartFrame(wire.Post(kReceive, "", bytes == too_large ? Shape::kHuge : Shape::kPlain)));
    wire.Post(kSend, "", Shape::kPlain);
    wire.Feed(OfferFrame(9, "", Shape::kPlain));
    wire.fabric().mood = FakeFabric::kHangs;
    ASSERT_EQ(wire.loss(), "");
    wire.Feed(bytes);
    EXPECT_NE(wire.loss().find("broke the protocol"), std::string::npos) << wire.loss();
    EXPECT_EQ(wire.memory(1), std::string(64, WireRig::kBlank));
    EXPECT_TRUE(wire.fabric().registered.empty());
  }
}

TEST_F(WireRdma, AGrantNeedsAnAgreedFabricAndAnAddress) {
  for (auto [ours, theirs] : {std::pair{false, "fake"}, {true, "another"}, {true, "fake"}}) {
    WireRig wire(ours);
    wire.Feed({kFabric, 0, 0, theirs});
    wire.Feed(StartFrame(wire.Post(kReceive, "", Shape::kPlain)));
    ASSERT_EQ(wire.loss(), "");
    wire.Feed(GrantFrame(1, 0, 64));
    EXPECT_NE(wire.loss().find("broke the protocol"), std::string::npos) << wire.loss();
  }
}

}  // namespace
}  // namespace xhost::test
