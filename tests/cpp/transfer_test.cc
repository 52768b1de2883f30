// Transfers that succeed: sizes, order, snapshots, ties and what a session reports of them.
#include "cluster.h"

namespace xhost::test {
namespace {

ON_EVERY_NETWORK(Transfers);

TEST_P(Transfers, SizesAroundEveryThresholdArrive) {
  std::vector<size_t> sizes = {0};
  // Read-ahead, inlining, packing, ring slices, chunks, the ring and stripes, and bulk copies.
  for (size_t edge :
       {size_t{2}, size_t{512}, 16 * KiB, 32 * KiB, 64 * KiB, 128 * KiB, MiB, 4 * MiB, 8 * MiB}) {
    sizes.insert(sizes.end(), {edge - 1, edge, edge + 1});
  }
  for (size_t size : sizes) {
    Bytes source = Noise(size, size), target(size, '-');
    Event send = a.Send(1, source), receive = b.Receive(0, target);
    ASSERT_TRUE(Ok(receive.Wait())) << size;
    ASSERT_TRUE(Ok(send.Wait())) << size;
    EXPECT_TRUE(Same(target, source));
    EXPECT_EQ(send.Progress(), std::pair(size, size));
    EXPECT_EQ(receive.Progress(), std::pair(size, size));
  }
  EXPECT_NE(a.Stats().find(std::string("\"1\":\"") + GetParam().transport), std::string::npos);
}

TEST_P(Transfers, CallsMatchInOrderOnEachTag) {
  constexpr int kEach = 20;
  std::vector<Bytes> sources, targets(2 * kEach, Bytes(100, '-'));
  std::vector<Event> events;
  for (int i = 0; i < 2 * kEach; ++i) sources.push_back(Noise(100, i));
  for (int i = 0; i < 2 * kEach; ++i) events.push_back(a.Send(1, sources[i], {i % 2 ? "odd" : ""}));
  for (int i = 1; i < 2 * kEach; i += 2) ASSERT_TRUE(Ok(b.Receive(0, targets[i], {"odd"}).Wait()));
  EXPECT_TRUE(events[0].Pending());
  for (int i = 0; i < 2 * kEach; i += 2) events.push_back(b.Receive(0, targets[i]));
  for (const Event& event : events) ASSERT_TRUE(Ok(event.Wait()));
  EXPECT_EQ(targets, sources);
}

TEST_P(Transfers, OneCallSendsReceivesAndCopiesWhatItReceived) {
  Bytes from_a = Noise(300 * KiB, 1), from_b = Noise(5 * MiB, 2);
  Bytes at_b(from_a.size(), '-'), copy = at_b, at_c(from_b.size(), '-');
  std::vector<JaxXhost_Spec> specs = {Spec(1, 1, Whole(at_b), Whole(copy)),
                                      Spec(0, 1, {}, Whole(at_b)), Spec(1, 2, Whole(from_b), {})};
  std::vector<Event> of_spec;
  Event middle = b.Start(specs, {.event_of_spec = &of_spec});
  ASSERT_TRUE(Ok(a.Send(1, from_a).Wait()));
  ASSERT_TRUE(Ok(of_spec.at(0).Wait()));
  ASSERT_TRUE(Ok(middle.Wait(JaxXhost_Received)));
  EXPECT_TRUE(Same(copy, from_a));
  EXPECT_TRUE(of_spec[2].Pending());
  EXPECT_TRUE(middle.Pending());
  ASSERT_TRUE(Ok(c.Receive(1, at_c).Wait()));
  ASSERT_TRUE(Ok(middle.Wait()));
  EXPECT_TRUE(Same(at_c, from_b));
}

TEST_P(Transfers, ManySpecsPairInOrder) {
  std::vector<Bytes> sources, targets;
  for (size_t i = 0; i < 1500; ++i) sources.push_back(Noise(i * i % 7001, i));
  for (const Bytes& source : sources) targets.emplace_back(source.size(), '-');
  std::vector<JaxXhost_Spec> specs;
  for (size_t i = 0; i < sources.size(); ++i) {
    specs.push_back(Spec(0, 1, Whole(sources[i]), Whole(targets[i]), i));
  }
  Event send = a.Start(specs);
  ASSERT_TRUE(Ok(b.Start(specs).Wait()));
  ASSERT_TRUE(Ok(send.Wait()));
  EXPECT_GT(send.Progress().first, 4 * MiB);
  EXPECT_TRUE(targets == sources);
}

TEST_P(Transfers, TheyAdvanceWhileNobodyWaits) {
  for (uint64_t i = 1; i <= 30; ++i) {
    Bytes source = Noise(i % 10 ? 64 : 5 * MiB, i), target(source.size(), '-');
    SleepMicroseconds(i * 100);  // So that the engines' threads are in every state of rest.
    Event receive = b.Receive(0, target), send = a.Send(1, source);
    for (int look = 0; send.Pending() && look < kPatience * 1000; ++look) SleepMicroseconds(1000);
    ASSERT_TRUE(Ok(send.Wait(JaxXhost_Released, 0)));
    ASSERT_TRUE(Ok(receive.Wait(JaxXhost_Released, 0)));
    EXPECT_TRUE(Same(target, source));
  }
}

TEST_P(Transfers, OneSendMoreThanAChannelHoldsWaitsForRoom) {
  Bytes source = "x", target = "-";
  std::vector<Event> sends;
  for (int i = 0; i < 1025; ++i) sends.push_back(a.Send(1, source));
  EXPECT_TRUE(Ok(sends[1023].Wait(JaxXhost_Enqueued, 0)));
  EXPECT_TRUE(Failed(sends[1024].Wait(JaxXhost_Enqueued, 0.02), Outcome::kPending));
  ASSERT_TRUE(Ok(b.Receive(0, target).Wait()));
  EXPECT_TRUE(Ok(sends[1024].Wait(JaxXhost_Enqueued)));
  a.Close();
}

TEST_P(Transfers, ASnapshotIsNotReadAfterTheCall) {
  for (size_t size : {size_t{100}, 200 * KiB, 9 * MiB}) {
    for (bool receiver_first : {false, true}) {
      Bytes wanted = Noise(size, size), kept = Noise(3000, 7);
      Bytes first(size, '-'), second(kept.size(), '-'), third = first, local = first;
      auto source = std::make_unique<Bytes>(wanted);
      JaxXhost_Memory snapshot = Whole(*source, JaxXhost_Snapshot);
      std::vector<JaxXhost_Spec> specs = {Spec(0, 1, snapshot, Whole(first)),
                                          Spec(0, 1, Whole(kept), Whole(second)),
                                          Spec(0, 1, snapshot, Whole(third))};
      Event receive = receiver_first ? b.Start(specs) : Event();
      if (receiver_first) RoundTrip(1, 0);
      std::vector<JaxXhost_Spec> with_copy = specs;
      with_copy.push_back(Spec(0, 0, snapshot, Whole(local)));
      Event send = a.Start(with_copy);
      source->assign(size, '!');
      source.reset();
      if (!receiver_first) receive = b.Start(specs);
      ASSERT_TRUE(Ok(receive.Wait()));
      ASSERT_TRUE(Ok(send.Wait()));
      for (const Bytes* target : {&first, &third, &local}) EXPECT_TRUE(Same(*target, wanted));
      EXPECT_TRUE(Same(second, kept));
    }
  }
}

TEST_P(Transfers, TiedSourcesAreSentOnceOnlyToTiedDestinations) {
  Bytes shared = Noise(70 * KiB, 1), other = Noise(999, 2);
  for (bool tied : {true, false}) {
    Bytes first(shared.size(), '-'), between(other.size(), '-'), last = first;
    std::vector<JaxXhost_Spec> specs = {
        Spec(0, 1, Whole(shared, JaxXhost_Snapshot), Whole(first), 0),
        Spec(0, 1, Whole(shared, JaxXhost_Snapshot), Whole(tied ? first : last), 1),
        Spec(0, 1, Whole(other), Whole(between), 2)};
    Event send = a.Start(specs, {.src_ties = {{1, 0}}});
    ASSERT_TRUE(Ok(b.Start(specs, {.dst_ties = std::vector<JaxXhost_Tie>(tied, {1, 0})}).Wait()));
    ASSERT_TRUE(Ok(send.Wait()));
    EXPECT_EQ(send.Progress().first, (tied ? 1 : 2) * shared.size() + other.size());
    EXPECT_TRUE(Same(first, shared));
    EXPECT_TRUE(Same(tied ? first : last, shared));
    EXPECT_TRUE(Same(between, other));
  }
}

TEST_P(Transfers, ConnectingTakesNoTurnAndTouchesNothing) {
  Bytes source = "source", target = "------";
  ASSERT_TRUE(Ok(c.Receive(0, target, {.connect_only = true}).Wait()));
  EXPECT_EQ(target, "------");
  EXPECT_NE(c.Stats().find("\"transports\":{\"0\":"), std::string::npos);
  Event send = a.Send(2, source);
  ASSERT_TRUE(Ok(c.Receive(0, target).Wait()));
  ASSERT_TRUE(Ok(send.Wait()));
  EXPECT_EQ(target, source);
}

TEST_P(Transfers, NotesArriveInOrder) {
  std::vector<Bytes> notes = {"first", "", Noise(3 * MiB, 1), "last"};
  for (const Bytes& note : notes) {
    ASSERT_TRUE(Ok(Outcome::Of(Api().Session_SendNote(c.get(), 1, {note.data(), note.size()}))));
  }
  EXPECT_TRUE(b.Notices(JaxXhost_NoticeNote, "", notes.size()) == notes);
}

TEST_P(Transfers, ACallWhoseEventWasDroppedGoesOnAndIsReportedOnce) {
  Bytes source = Noise(1000, 1), target(1000, '-');
  a.Send(1, source, {.user_id = 42});
  ASSERT_TRUE(Ok(b.Receive(0, target).Wait()));
  ASSERT_EQ(a.Notices(JaxXhost_NoticeReports).size(), 1u);
  JaxXhost_Report reports[2];
  bool troubled = true;
  ASSERT_EQ(Api().Session_Collect(a.get(), reports, 2, &troubled), 1u);
  EXPECT_EQ(reports[0].user_id, 42u);
  EXPECT_TRUE(reports[0].released && !reports[0].failed && !troubled);
  EXPECT_TRUE(Same(target, source));
}

}  // namespace
}  // namespace xhost::test
