// Threads against each other. Each test allows every order of events, and checks what must hold in
// all of them. Buffers are freed as soon as they are released, for the sanitizers to watch.
#include <algorithm>
#include <atomic>
#include <random>

#include "cluster.h"

namespace xhost::test {
namespace {

ON_EVERY_NETWORK(Races);

void InParallel(int count, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads;
  for (int i = 0; i < count; ++i) threads.emplace_back(body, i);
}

bool OneOf(const Outcome& outcome, std::initializer_list<int> codes) {
  return std::find(codes.begin(), codes.end(), outcome.code) != codes.end();
}

size_t SizeFor(uint64_t seed) {
  constexpr size_t kSizes[] = {1, 24, 500, 16 * KiB, 17 * KiB, 130 * KiB};
  return seed % 37 == 0 ? 4 * MiB + 5 : kSizes[seed % std::size(kSizes)];
}

TEST_P(Races, ManyThreadsExchangeAllToAllFromFirstContact) {
  InParallel(3 * 4, [&](int thread) {
    int rank = thread % 3, group = thread / 3;
    for (int round = 0; round < 12; ++round) {
      auto value = [&](int from, int to) {
        uint64_t seed = ((group * 12 + round) * 3 + from) * 3 + to;
        return Noise(SizeFor(seed), seed);
      };
      int next = (rank + 1) % 3, previous = (rank + 2) % 3;
      Bytes out[] = {value(rank, next), value(rank, previous)};
      Bytes wanted[] = {value(next, rank), value(previous, rank)};
      Bytes in[] = {Bytes(wanted[0].size(), '-'), Bytes(wanted[1].size(), '-')};
      JaxXhost_Mode mode = round % 3 ? JaxXhost_Copy : JaxXhost_Snapshot;
      Event event = all[rank]->Start(
          {Spec(rank, next, Whole(out[0], mode), {}), Spec(rank, previous, Whole(out[1]), {}),
           Spec(next, rank, {}, Whole(in[0])), Spec(previous, rank, {}, Whole(in[1]))},
          {.tag = std::to_string(group)});
      EXPECT_LE(event.Progress().first, event.Progress().second);
      if (round % 4 == 0) all[rank]->Stats();
      ASSERT_TRUE(Ok(event.Wait()));
      EXPECT_TRUE(Same(in[0], wanted[0]));
      EXPECT_TRUE(Same(in[1], wanted[1]));
    }
  });
}

// A waiting caller drives the I/O for a moment. It must not take the wake-up that tells the
// engine's sleeping thread of the new deadline.
TEST_P(Races, ADeadlineSetWhileTheEngineSleepsIsKept) {
  RoundTrip(0, 1);
  Bytes target = "-";
  for (int i = 0; i < 60; ++i) {
    SleepMicroseconds(2000);
    ASSERT_TRUE(Failed(b.Receive(0, target, {.tag = std::to_string(i), .timeout = 0.005}).Wait(),
                       JaxXhost_Timeout));
  }
}

TEST_P(Races, ACancelEitherWinsWithNothingWrittenOrLosesWithAllWritten) {
  InParallel(3, [&](int thread) {
    std::mt19937 random(thread);
    for (int i = 0; i < 40; ++i) {
      CallOptions options{.tag = std::to_string(thread * 1000 + i)};
      size_t size = i % 10 ? SizeFor(i) : 5 * MiB;
      Bytes source = Noise(size, i), blank(size, '-'), target = blank;
      Event send = a.Send(1, source, options), receive = b.Receive(0, target, options);
      if (random() % 2) SleepMicroseconds(random() % 300);
      const Event &mine = i % 2 ? send : receive, &theirs = i % 2 ? receive : send;
      bool won = mine.Cancel();
      ASSERT_TRUE(Failed(mine.Wait(), won ? JaxXhost_Cancelled : Outcome::kOk));
      ASSERT_TRUE(Failed(theirs.Wait(), won ? JaxXhost_PeerFailed : Outcome::kOk));
      EXPECT_TRUE(Same(target, won ? blank : source));
    }
  });
}

TEST_P(Races, NothingIsWrittenAfterATimeout) {
  std::mt19937 random(1);
  for (int i = 0; i < 24; ++i) {
    std::string tag = std::to_string(i);
    double brief = 1e-6 * (1 << random() % 13);
    Bytes wanted = Noise(i % 3 ? 2 * MiB : 6 * MiB, i), target(wanted.size(), '-');
    auto source = std::make_unique<Bytes>(wanted);
    Event send = a.Send(1, *source, {.tag = tag, .timeout = i % 2 ? brief : kPatience});
    Outcome sent;
    std::jthread sender([&] {
      sent = send.Wait();
      source.reset();
    });
    Outcome received =
        b.Receive(0, target, {.tag = tag, .timeout = i % 2 ? kPatience : brief}).Wait();
    Bytes at_the_end = target;
    sender.join();
    RoundTrip(0, 1);
    EXPECT_TRUE(Same(target, received.code == Outcome::kOk ? wanted : at_the_end));
    EXPECT_TRUE(OneOf(i % 2 ? sent : received, {Outcome::kOk, JaxXhost_Timeout}));
    EXPECT_TRUE(OneOf(i % 2 ? received : sent, {Outcome::kOk, JaxXhost_PeerFailed}));
    EXPECT_TRUE(sent.code != Outcome::kOk || received.code == Outcome::kOk) << received.message;
  }
}

TEST_P(Races, NoRefusalOrCancelLetsACallMatchTheWrongPartner) {
  constexpr int kChannels = 60, kCalls = 8;
  struct Turn {
    bool disturbed = false;
    bool refused = false;
    Bytes bytes;
    Outcome outcome;
  };
  std::vector<std::vector<Turn>> turns(2, std::vector<Turn>(kChannels * kCalls));
  InParallel(2, [&](int end) {
    std::mt19937 random(end);
    for (int channel = 0; channel < kChannels; ++channel) {
      CallOptions options{.tag = std::to_string(channel)};
      std::vector<Event> events;
      for (int i = channel * kCalls; i < (channel + 1) * kCalls; ++i) {
        Turn& turn = turns[end][i];
        turn.bytes = end ? Bytes(20 * KiB, '-') : Noise(20 * KiB, i);
        bool both_refuse = i % 11 == 0;
        turn.refused = both_refuse || random() % 24 == 0;
        turn.disturbed = turn.refused && !both_refuse;
        events.push_back(turn.refused ? all[end]->Refuse({1 - end, !end}, "no", options.tag)
                         : end        ? b.Receive(0, turn.bytes, options)
                                      : a.Send(1, turn.bytes, options));
        if (size_t victim = random() % (8 * kCalls); victim < events.size()) {
          turns[end][channel * kCalls + victim].disturbed |= events[victim].Cancel();
        }
      }
      for (int i = 0; i < kCalls; ++i) turns[end][channel * kCalls + i].outcome = events[i].Wait();
    }
  });

  int delivered = 0;
  bool healthy = true;
  for (int i = 0; i < kChannels * kCalls; ++i) {
    const Turn &send = turns[0][i], &receive = turns[1][i];
    healthy = (healthy || i % kCalls == 0) && !send.disturbed && !receive.disturbed;
    for (const Turn* turn : {&send, &receive}) {
      ASSERT_TRUE(OneOf(turn->outcome, {Outcome::kOk, JaxXhost_Cancelled, JaxXhost_PeerFailed}))
          << i << ": " << turn->outcome.message;
      EXPECT_TRUE(!healthy || Ok(turn->outcome)) << i << ": " << turn->outcome.message;
    }
    auto succeeded = [](const Turn& turn) { return !turn.refused && Ok(turn.outcome); };
    if (succeeded(send) || succeeded(receive)) {
      EXPECT_TRUE(Same(receive.bytes, send.bytes)) << i;
      ++delivered;
    }
  }
  EXPECT_GT(delivered, kChannels);
}

TEST_P(Races, ClosingUnderLoadEndsEveryCall) {
  for (int round = 0; round < 6; ++round) {
    MemoryStore own_store;
    Session ends[] = {{own_store, 0, 2, GetParam()}, {own_store, 1, 2, GetParam()}};
    std::atomic<int> delivered = 0;
    InParallel(6, [&](int thread) {
      if (thread >= 4) {  // Two threads close: the same end, or one each.
        for (int i = 0; delivered < round * 3 && i < kPatience * 1000; ++i) SleepMicroseconds(1000);
        return ends[round % 3 == 2 ? thread % 2 : round % 3].Close();
      }
      CallOptions options{.tag = std::to_string(thread / 2)};
      Outcome outcome;
      for (int i = 0; Ok(outcome); ++i) {
        Bytes wanted = Noise(thread / 2 ? 5 * MiB : SizeFor(i + 1), i), target(wanted.size(), '-');
        JaxXhost_Memory source = Whole(wanted, i % 3 == 2 ? JaxXhost_Snapshot : JaxXhost_Copy);
        outcome = ends[thread % 2].Start({Spec(0, 1, source, Whole(target))}, options).Wait();
        if (thread % 2 == 0 || !Ok(outcome)) continue;
        EXPECT_TRUE(Same(target, wanted));
        ++delivered;
      }
      EXPECT_TRUE(
          OneOf(outcome, {JaxXhost_Cancelled, JaxXhost_PeerFailed, JaxXhost_InvalidArgument}))
          << outcome.message;
    });
  }
}

}  // namespace
}  // namespace xhost::test
