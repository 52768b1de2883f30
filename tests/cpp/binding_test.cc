// Calls that take their turn first and get their memory later, and calls that say where they are
// from.
#include "cluster.h"

namespace xhost::test {
namespace {

constexpr JaxXhost_Channel kToB{1, true}, kFromA{0, false};

Event Turn(Session& session, JaxXhost_Channel channel, CallOptions options = {}) {
  options.channels.push_back(channel);
  options.bind_later = true;
  return session.Start({}, options);
}

ON_EVERY_NETWORK(Binding);

TEST_P(Binding, TurnsKeepTheirOrderWhateverTheOrderOfBinding) {
  Bytes sent[3], got[3];
  for (int i = 0; i < 3; ++i) sent[i] = Noise(MiB, i), got[i] = Bytes(MiB, '-');
  Event sends[] = {Turn(a, kToB), a.Send(1, sent[1]), Turn(a, kToB)};
  Event receives[] = {b.Receive(0, got[0]), Turn(b, kFromA), Turn(b, kFromA)};
  ASSERT_TRUE(Ok(sends[2].Bind(Spec(0, 1, Whole(sent[2]), {}))));
  ASSERT_TRUE(Ok(receives[2].Bind(Spec(0, 1, {}, Whole(got[2])))));
  ASSERT_TRUE(Ok(receives[1].Bind(Spec(0, 1, {}, Whole(got[1])))));
  RoundTrip(0, 1);
  for (const Event& receive : receives) EXPECT_TRUE(receive.Pending());
  ASSERT_TRUE(Ok(sends[0].Bind(Spec(0, 1, Whole(sent[0]), {}))));
  for (int i = 0; i < 3; ++i) {
    EXPECT_TRUE(Ok(receives[i].Wait()));
    EXPECT_TRUE(Ok(sends[i].Wait()));
    EXPECT_TRUE(Same(got[i], sent[i]));
  }
}

TEST_P(Binding, EachEndLearnsTheOthersSideBeforeItBinds) {
  Bytes sent = Noise(KiB, 1), got(KiB, '-'), long_side = Noise(5 * MiB, 2);
  Event send = Turn(a, kToB, {.side = long_side});
  EXPECT_EQ(send.Wait(JaxXhost_Met, 0.01).code, Outcome::kPending);
  Event receive = Turn(b, kFromA, {.side = "ours"});
  ASSERT_TRUE(Ok(send.Wait(JaxXhost_Met)));
  ASSERT_TRUE(Ok(receive.Wait(JaxXhost_Met)));
  EXPECT_EQ(send.PeerSide(), "ours");
  EXPECT_TRUE(Same(receive.PeerSide(), long_side));
  ASSERT_TRUE(Ok(send.Bind(Spec(0, 1, Whole(sent), {}))));
  ASSERT_TRUE(Ok(receive.Bind(Spec(0, 1, {}, Whole(got)))));
  EXPECT_TRUE(Ok(receive.Wait()));
  EXPECT_TRUE(Ok(send.Wait()));
  EXPECT_TRUE(Same(got, sent));
}

TEST_P(Binding, AReceiveMayGiveItsSideAfterItHasHeardTheSenders) {
  Bytes sent = Noise(KiB, 1), got(KiB, '-');
  EXPECT_TRUE(Failed(Turn(a, kToB, {.side_later = true}).Wait(), JaxXhost_InvalidArgument));
  Event receive = Turn(b, kFromA, {.side_later = true});
  Event send = Turn(a, kToB, {.side = "theirs"});
  ASSERT_TRUE(Ok(receive.Wait(JaxXhost_Met)));
  EXPECT_EQ(receive.PeerSide(), "theirs");
  RoundTrip(0, 1);
  EXPECT_EQ(send.Wait(JaxXhost_Met, 0.01).code, Outcome::kPending);
  ASSERT_EQ(Api().Event_Describe(receive.get(), {"ours", 4}, KiB), nullptr);
  ASSERT_TRUE(Ok(receive.Bind(Spec(0, 1, {}, Whole(got)))));
  ASSERT_TRUE(Ok(send.Wait(JaxXhost_Met)));
  EXPECT_EQ(send.PeerSide(), "ours");
  ASSERT_TRUE(Ok(send.Bind(Spec(0, 1, Whole(sent), {}))));
  EXPECT_TRUE(Ok(receive.Wait()));
  EXPECT_TRUE(Same(got, sent));
}

TEST_P(Binding, MemoryThatIsBoundAheadServesOnlyThePeerSideThatItNames) {
  for (bool peer_first : {false, true}) {
    for (std::string guess : {"theirs", "their", "theirs too"}) {
      SCOPED_TRACE(guess);
      Bytes sent = Noise(KiB, 1), untouched(KiB, '-'), ahead = untouched, later = untouched;
      Event receive = Turn(b, kFromA, {.side = "ours"});
      auto bind_ahead = [&] { return receive.Bind(Spec(0, 1, {}, Whole(ahead)), guess); };
      ASSERT_TRUE(peer_first || Ok(bind_ahead()));
      Event send = Turn(a, kToB, {.side = "theirs"});
      ASSERT_TRUE(Ok(receive.Wait(JaxXhost_Met)));
      ASSERT_TRUE(!peer_first || Ok(bind_ahead()));
      ASSERT_TRUE(Ok(receive.Bind(Spec(0, 1, {}, Whole(later)))));
      ASSERT_TRUE(Ok(send.Bind(Spec(0, 1, Whole(sent), {}))));
      EXPECT_TRUE(Ok(receive.Wait()));
      EXPECT_TRUE(Ok(send.Wait()));
      EXPECT_TRUE(Same(ahead, guess == "theirs" ? sent : untouched));
      EXPECT_TRUE(Same(later, guess == "theirs" ? untouched : sent));
    }
  }
}

TEST_P(Binding, PeersWhoseSidesDifferAreAMismatch) {
  Event receive = Turn(b, kFromA, {.channels = {{2, false}}, .side = "ours"});
  Event first = Turn(a, kToB, {.side = "one"}), second = Turn(c, kToB, {.side = "another"});
  EXPECT_TRUE(Failed(receive.Wait(), JaxXhost_Mismatch));
  EXPECT_NE(first.Wait().code, Outcome::kPending);
  EXPECT_NE(second.Wait().code, Outcome::kPending);
}

TEST_P(Binding, AnUnboundTurnThatEndsTellsThePeerWhy) {
  Bytes sent = Noise(KiB, 1), got(KiB, '-');
  EXPECT_TRUE(Failed(Turn(a, kToB, {.tag = "late", .timeout = 0.01}).Wait(), JaxXhost_Timeout));
  EXPECT_TRUE(Failed(b.Receive(0, got, {.tag = "late"}).Wait(), JaxXhost_PeerFailed, "progress"));

  Event cancelled = Turn(b, kFromA, {.tag = "cancelled"});
  ASSERT_TRUE(cancelled.Cancel());
  EXPECT_TRUE(Ok(cancelled.Bind(Spec(0, 1, {}, Whole(got)))));
  EXPECT_TRUE(a.Send(1, sent, {.tag = "cancelled"}).Wait().cancelled);

  Event failed = Turn(a, kToB, {.tag = "failed"});
  Api().Event_Fail(failed.get(), JaxXhost_System, "no plan");
  Outcome outcome = b.Receive(0, got, {.tag = "failed"}).Wait();
  EXPECT_TRUE(Failed(outcome, JaxXhost_PeerFailed, "no plan"));
  EXPECT_FALSE(outcome.cancelled);
  EXPECT_TRUE(Same(got, Bytes(KiB, '-')));
}

TEST_P(Binding, ThePeerHearsWhyItsOwnPartnerFailedThoughALaterOneFailedFirst) {
  Bytes got(KiB, '-');
  Event first = Turn(a, kToB), second = Turn(a, kToB);
  ASSERT_TRUE(second.Cancel());
  Api().Event_Fail(first.get(), JaxXhost_Mismatch, "other shapes");
  Outcome outcome = b.Receive(0, got).Wait();
  EXPECT_TRUE(Failed(outcome, JaxXhost_Mismatch, "other shapes"));
  EXPECT_FALSE(outcome.cancelled);
}

TEST_P(Binding, MemoryForAChannelWithoutATurnIsRefusedAndTheTurnStays) {
  Bytes sent = Noise(KiB, 1), got(KiB, '-');
  Event send = Turn(a, kToB), receive = b.Receive(0, got);
  EXPECT_TRUE(Failed(send.Bind(Spec(0, 2, Whole(sent), {})), JaxXhost_InvalidArgument));
  ASSERT_TRUE(Ok(send.Bind(Spec(0, 1, Whole(sent), {}))));
  EXPECT_TRUE(Ok(receive.Wait()));
  EXPECT_TRUE(Ok(send.Wait()));
  EXPECT_TRUE(Same(got, sent));
}

TEST_P(Binding, FieldsBeyondAnOlderClientsStructAreNotRead) {
  constexpr size_t kVersion1 = 208;
  Bytes sent = Noise(KiB, 1), got(KiB, '-');
  CallOptions old{.bind_later = true, .side = "unread", .struct_size = kVersion1};
  Event send = a.Send(1, sent, old);
  EXPECT_TRUE(Ok(b.Receive(0, got, old).Wait()));
  EXPECT_TRUE(Ok(send.Wait()));
  EXPECT_TRUE(Same(got, sent));
  old.struct_size -= 8;
  EXPECT_TRUE(Failed(a.Send(1, sent, old).Wait(), JaxXhost_InvalidArgument, "struct_size"));
}

TEST_P(Binding, ATurnFromWhereThePeerSawACopyIsAMismatch) {
  Bytes sent = Noise(KiB, 1), own = Noise(KiB, 2), got(KiB, '-');
  Event stray = a.Send(1, sent, {.origin = {.site = 1, .src = 10, .dst = 20}});
  EXPECT_TRUE(Ok(b.Start({Spec(1, 1, Whole(own), Whole(got))}, {.origin = {1, 12, 20}}).Wait()));
  EXPECT_TRUE(Failed(b.Receive(0, got, {.origin = {2, 10, 20}}).Wait(), JaxXhost_Mismatch));
  EXPECT_TRUE(Failed(stray.Wait(), JaxXhost_Mismatch, "not making the same call"));
  EXPECT_TRUE(Same(got, own));
}

}  // namespace
}  // namespace xhost::test
