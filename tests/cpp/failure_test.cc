// Mismatches, refusals, cancellations, timeouts and closing, each in a fixed order of events.
#include "cluster.h"

namespace xhost::test {
namespace {

class Failures : public Cluster {
 protected:
  // The untagged channel from a to b fails every call on both ends, and the others go on.
  void ExpectOnlyThatChannelFailed(int code_at_a, int code_at_b) {
    RoundTrip(0, 1);
    RoundTrip(1, 0);
    EXPECT_TRUE(Failed(a.Send(1, source).Wait(), code_at_a));
    EXPECT_TRUE(Failed(b.Receive(0, target).Wait(), code_at_b));
    EXPECT_TRUE(Failed(a.Check(kToB), code_at_a, "earlier transfer"));
    EXPECT_TRUE(Failed(b.Check(kFromA), code_at_b, "earlier transfer"));
    EXPECT_TRUE(Ok(b.Check({0, true})));
    EXPECT_EQ(target, blank);
  }

  static constexpr JaxXhost_Channel kToB{1, true}, kFromA{0, false};
  const Bytes source = Noise(64, 1), blank = Bytes(64, '-');
  Bytes target = blank;
};
INSTANTIATE_TEST_SUITE_P(, Failures, testing::Values(kShm, kTcp));

TEST_P(Failures, DifferentDescriptionsShowBothViewsOnBothEnds) {
  Event send = a.Send(1, source, {.description = "same\nf32[16]\x1b"});
  Event later = a.Send(1, source);
  Event receive = b.Receive(0, target, {.description = "same\ns32[16]"});
  for (const Event& event : {send, receive}) {
    EXPECT_TRUE(Failed(event.Wait(), JaxXhost_Mismatch, "(process 0) has [f32[16]\\x1b]"));
    EXPECT_TRUE(Failed(event.Wait(), JaxXhost_Mismatch, "(process 1) has [s32[16]]"));
  }
  EXPECT_EQ(send.Wait().peer, 1);
  EXPECT_EQ(receive.Wait().peer, 0);
  EXPECT_TRUE(Failed(later.Wait(), JaxXhost_Mismatch, "earlier transfer"));
  EXPECT_EQ(later.Wait().cause, send.Wait().cause);
  ExpectOnlyThatChannelFailed(JaxXhost_Mismatch, JaxXhost_Mismatch);
}

TEST_P(Failures, EqualTotalsThatAreCutDifferentlyDisagree) {
  Bytes half = source.substr(32);
  Event send =
      a.Start({Spec(0, 1, Whole(half), {}), Spec(0, 1, Whole(half), {})}, {.description = "same"});
  EXPECT_TRUE(Failed(b.Receive(0, target, {.description = "same"}).Wait(), JaxXhost_Mismatch,
                     "cut differently"));
  EXPECT_TRUE(Failed(send.Wait(), JaxXhost_Mismatch, "cut differently"));
  ExpectOnlyThatChannelFailed(JaxXhost_Mismatch, JaxXhost_Mismatch);
}

TEST_P(Failures, IndicesDisagreeOnlyWhereBothEndsKnowThem) {
  Bytes first = blank;
  Event agreed = a.Send(1, source, {.pages = {5, 77, 0}});
  EXPECT_TRUE(Ok(b.Receive(0, first, {.pages = {5, 0, 88}}).Wait()));
  Event send = a.Send(1, source, {.pages = {5, 77, 0}});
  EXPECT_TRUE(
      Failed(b.Receive(0, target, {.pages = {5, 78, 0}}).Wait(), JaxXhost_Mismatch, "src_index"));
  EXPECT_TRUE(Ok(agreed.Wait()));
  EXPECT_TRUE(Failed(send.Wait(), JaxXhost_Mismatch, "src_index"));
  ExpectOnlyThatChannelFailed(JaxXhost_Mismatch, JaxXhost_Mismatch);
}

TEST_P(Failures, TiedDestinationsNeedTiedSources) {
  std::vector<JaxXhost_Spec> specs = {Spec(0, 1, Whole(source), Whole(target), 0),
                                      Spec(0, 1, Whole(blank), Whole(target), 1)};
  Event send = a.Start(specs), receive = b.Start(specs, {.dst_ties = {{1, 0}}});
  EXPECT_TRUE(Failed(send.Wait(), JaxXhost_Mismatch, "distinct sources"));
  EXPECT_TRUE(Failed(receive.Wait(), JaxXhost_Mismatch, "distinct sources"));
  ExpectOnlyThatChannelFailed(JaxXhost_Mismatch, JaxXhost_Mismatch);
}

TEST_P(Failures, ASenderThatDisagreesKeepsTheOthersFromWritingOrSaysThatTheyHave) {
  Bytes from_c = blank;
  Event agreeing = c.Send(1, source), disagreeing = a.Send(1, source, {.description = "other"});
  RoundTrip(2, 1);
  Outcome outcome = b.Start({Spec(0, 1, {}, Whole(target)), Spec(2, 1, {}, Whole(from_c))}).Wait();
  EXPECT_TRUE(Failed(outcome, JaxXhost_Mismatch));
  EXPECT_TRUE(Failed(disagreeing.Wait(), JaxXhost_Mismatch));
  EXPECT_TRUE(Ok(agreeing.Wait()));
  EXPECT_EQ(from_c, Failed(outcome, JaxXhost_Mismatch, "already written") ? source : blank);
}

TEST_P(Failures, AnAbsentSenderDoesNotHoldUpTheOthers) {
  Bytes from_c = blank;
  Event call = b.Start({Spec(0, 1, {}, Whole(target)), Spec(2, 1, {}, Whole(from_c))});
  EXPECT_TRUE(Ok(c.Send(1, source).Wait()));
  EXPECT_FALSE(call.Cancel());
  EXPECT_TRUE(Failed(a.Send(1, source, {.description = "other"}).Wait(), JaxXhost_Mismatch));
  EXPECT_TRUE(Failed(call.Wait(), JaxXhost_Mismatch, "already written"));
  EXPECT_EQ(from_c, source);
}

TEST_P(Failures, ARefusedSendTakesItsTurn) {
  a.Refuse(kToB, "bad\nleaf");
  Event later = a.Send(1, source);
  EXPECT_TRUE(Failed(b.Receive(0, target).Wait(), JaxXhost_PeerFailed, "bad\\x0aleaf"));
  EXPECT_TRUE(Failed(later.Wait(), JaxXhost_PeerFailed));
  ExpectOnlyThatChannelFailed(JaxXhost_PeerFailed, JaxXhost_PeerFailed);
}

TEST_P(Failures, ARefusedReceiveTakesItsTurn) {
  b.Refuse(kFromA, "bad leaf");
  Event later = b.Receive(0, target);
  EXPECT_TRUE(Failed(a.Send(1, source).Wait(), JaxXhost_PeerFailed, "bad leaf"));
  EXPECT_TRUE(Failed(later.Wait(), JaxXhost_PeerFailed));
  ExpectOnlyThatChannelFailed(JaxXhost_PeerFailed, JaxXhost_PeerFailed);
}

TEST_P(Failures, AChannelGoesOnIfBothEndsRefuse) {
  a.Refuse(kToB, "wrong here");
  Event send = a.Send(1, source);
  b.Refuse(kFromA, "wrong here too");
  EXPECT_TRUE(Ok(b.Receive(0, target).Wait()));
  EXPECT_TRUE(Ok(send.Wait()));
  EXPECT_EQ(target, source);
}

TEST_P(Failures, ARefusalOutlivesItsSession) {
  Event receive = b.Receive(0, target, {.tag = "other", .connect_only = true});
  ASSERT_TRUE(Ok(receive.Wait()));
  a.Refuse(kToB, "bad leaf");
  a.Close();
  EXPECT_TRUE(Failed(b.Receive(0, target).Wait(), JaxXhost_PeerFailed, "bad leaf"));
}

TEST_P(Failures, CancellingASendSparesEarlierOnesAndFailsLaterOnes) {
  Bytes first = blank;
  Event earlier = a.Send(1, source), cancelled = a.Send(1, source), later = a.Send(1, source);
  ASSERT_TRUE(cancelled.Cancel());
  EXPECT_FALSE(cancelled.Cancel());
  EXPECT_TRUE(Failed(cancelled.Wait(), JaxXhost_Cancelled));
  EXPECT_TRUE(Failed(later.Wait(), JaxXhost_Cancelled));
  EXPECT_TRUE(Ok(b.Receive(0, first).Wait()));
  EXPECT_TRUE(Ok(earlier.Wait()));
  EXPECT_FALSE(earlier.Cancel());
  EXPECT_EQ(first, source);
  EXPECT_TRUE(Failed(b.Receive(0, target).Wait(), JaxXhost_PeerFailed, "cancelled"));
  ExpectOnlyThatChannelFailed(JaxXhost_Cancelled, JaxXhost_PeerFailed);
}

TEST_P(Failures, CancellingAReceiveSparesEarlierOnesAndFailsLaterOnes) {
  Bytes first = blank;
  Event earlier = b.Receive(0, first), cancelled = b.Receive(0, target);
  Event later = b.Receive(0, target);
  ASSERT_TRUE(cancelled.Cancel());
  EXPECT_TRUE(Failed(later.Wait(), JaxXhost_Cancelled));
  RoundTrip(1, 0);
  EXPECT_TRUE(Ok(a.Check(kToB)));
  EXPECT_TRUE(Ok(a.Send(1, source).Wait()));
  EXPECT_TRUE(Ok(earlier.Wait()));
  EXPECT_EQ(first, source);
  ExpectOnlyThatChannelFailed(JaxXhost_PeerFailed, JaxXhost_Cancelled);
}

TEST_P(Failures, ATimeoutComesNoEarlierThanAskedAndExplainsItself) {
  Bytes other = blank;
  Event bystander = b.Receive(2, other, {.tag = "bystander"});
  auto start = std::chrono::steady_clock::now();
  Outcome outcome = b.Receive(0, target, {.timeout = 0.1}).Wait();
  EXPECT_GE(std::chrono::steady_clock::now() - start, std::chrono::milliseconds(100));
  for (const char* text : {"from process 0", "peer's call", "0 of 64 bytes", "'bystander'"}) {
    EXPECT_TRUE(Failed(outcome, JaxXhost_Timeout, text));
  }
  EXPECT_TRUE(bystander.Cancel());
  ExpectOnlyThatChannelFailed(JaxXhost_PeerFailed, JaxXhost_Timeout);
}

TEST_P(Failures, ASendThatTimedOutIsNeverDelivered) {
  EXPECT_TRUE(Failed(a.Send(1, source, {.timeout = 0.01}).Wait(), JaxXhost_Timeout));
  ExpectOnlyThatChannelFailed(JaxXhost_Timeout, JaxXhost_PeerFailed);
}

TEST_P(Failures, AFailedCallWritesNothingMoreAndShiftsNoHealthyChannel) {
  Bytes from_c = blank, second = Noise(64, 2);
  Event call = b.Start({Spec(0, 1, {}, Whole(target)), Spec(2, 1, {}, Whole(from_c))});
  a.Refuse(kToB, "bad leaf");
  ASSERT_TRUE(Failed(call.Wait(), JaxXhost_PeerFailed, "bad leaf"));
  EXPECT_TRUE(Ok(c.Send(1, source).Wait()));
  EXPECT_EQ(from_c, blank);
  Event send = c.Send(1, second);
  EXPECT_TRUE(Ok(b.Receive(2, from_c).Wait()));
  EXPECT_TRUE(Ok(send.Wait()));
  EXPECT_EQ(from_c, second);
}

TEST_P(Failures, ClosingEndsBothSidesAndSparesOtherPeers) {
  RoundTrip(0, 1);
  Event own = a.Send(1, source, {.tag = "own"}), theirs = b.Receive(0, target);
  a.Close();
  EXPECT_TRUE(Failed(own.Wait(), JaxXhost_Cancelled));
  EXPECT_TRUE(Failed(theirs.Wait(), JaxXhost_PeerFailed, "process 0 has closed"));
  EXPECT_TRUE(Failed(a.Send(1, source).Wait(), JaxXhost_InvalidArgument, "closed"));
  EXPECT_EQ(b.Notices(JaxXhost_NoticePeerLost).size(), 1u);
  RoundTrip(1, 2);
}

TEST_P(Failures, FlushingWaitsForSendsAndCancelsUnmatchedReceives) {
  Bytes unmatched = blank;
  Event send = a.Send(1, source), receive = a.Receive(1, unmatched);
  EXPECT_FALSE(Api().Session_Flush(a.get(), 0.02));
  EXPECT_TRUE(Failed(receive.Wait(JaxXhost_Released, 0), JaxXhost_Cancelled));
  Event late = b.Receive(0, target);
  EXPECT_TRUE(Api().Session_Flush(a.get(), kPatience));
  a.Close();
  EXPECT_TRUE(Ok(send.Wait()));
  EXPECT_TRUE(Ok(late.Wait()));
  EXPECT_EQ(target, source);
}

TEST_P(Failures, AnEventOutlivesItsSession) {
  MemoryStore lonely_store;
  Event event = Session(lonely_store, 0, 2, GetParam()).Send(1, source);
  EXPECT_TRUE(Failed(event.Wait(), JaxXhost_Cancelled));
  EXPECT_FALSE(event.Cancel());
  EXPECT_EQ(event.Progress().second, source.size());
}

}  // namespace
}  // namespace xhost::test
