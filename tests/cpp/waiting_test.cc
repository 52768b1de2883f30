// When a waiting thread spins, and what wakes a sleeping one.
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>

#include "cluster.h"
#include "engine/crowding.h"
#include "transport/tcp.h"

namespace xhost::test {
namespace {

class Yields : public testing::Test {
 protected:
  void Yield(Duration takes, int times = 1) {
    for (; times; --times, now += takes) crowding.Yielded(now, now + takes);
  }
  Duration SitOutThePause() {
    Time start = now;
    while (crowding.crowded(now)) now += 1ms;
    return now - start;
  }

  Crowding crowding;
  Time now = Clock::now();
};

TEST_F(Yields, RareLossesDoNotStopTheSpinning) {
  for (int i = 0; i < 10; ++i) {
    Yield(20ms);
    EXPECT_FALSE(crowding.crowded(now));
    Yield(1us, 1000);
  }
}

TEST_F(Yields, OneStallThatTwoThreadsSeeCountsOnce) {
  crowding.Yielded(now, now + 5ms);
  crowding.Yielded(now + 1us, now + 5ms);
  EXPECT_FALSE(crowding.crowded(now + 5ms));
}

TEST_F(Yields, RepeatedLossesStopItForLongerAndLongerUntilTheCoreIsFree) {
  Yield(3ms);
  for (Duration pause : {30ms, 60ms, 120ms, 240ms, 480ms, 500ms, 500ms}) {
    Yield(1us, 5);
    Yield(3ms);
    EXPECT_EQ(SitOutThePause(), pause);
  }
  Yield(1us, 1000);
  Yield(3ms, 2);
  EXPECT_EQ(SitOutThePause(), 30ms);
}

ON_EVERY_NETWORK(Leases);

// A pause as long as the lease would let the transfer through even if every call renewed that. So
// it takes a round without one to pass.
TEST_P(Leases, ARunOfCallsThatOnlyPostReceivesHoldsUpNoOtherTransfer) {
  constexpr Duration kLongestLease = 5ms;  // Which many pieces earn.
  RoundTrip(0, 1);
  Bytes sent = Noise(KiB, 1), got(KiB, 0), unused(1, 0);
  std::vector<JaxXhost_Spec> specs(300, Spec(2, 1, {}, Whole(unused)));
  bool got_through = false;
  for (Time limit = Clock::now() + 60s; !got_through && Clock::now() < limit;) {
    Event receive = b.Receive(0, got);
    Time previous = Clock::now();
    std::vector<Event> posted{b.Start(specs)};
    Event send = a.Send(1, sent);
    while (posted.size() < 200) {
      bool ended = !send.Pending();
      Time start = Clock::now();
      posted.push_back(b.Start(specs));
      if (Clock::now() - std::exchange(previous, start) >= kLongestLease) break;
      if ((got_through = ended)) break;
    }
    ASSERT_TRUE(Ok(receive.Wait()));
    ASSERT_TRUE(Ok(send.Wait()));
  }
  EXPECT_TRUE(got_through);
  EXPECT_TRUE(Same(got, sent));
  b.Close();
}

TEST_P(Leases, ABoundedWaitEndsWhileAnotherTransferNeverPauses) {
  Bytes source = Noise(16 * MiB, 1), target(16 * MiB, 0), unused(1, 0);
  Event copy = a.Start(std::vector(20'000, Spec(0, 0, Whole(source), Whole(target))));
  EXPECT_EQ(a.Receive(1, unused).Wait(JaxXhost_Ended, 0.02).code, Outcome::kPending);
  auto [moved, total] = copy.Progress();
  EXPECT_GT(moved, 0u);
  EXPECT_LT(moved, total);
  a.Close();
}

class Socket : public testing::Test {
 protected:
  void SetUp() override {
    auto make = [] { return socket(AF_INET, SOCK_STREAM, 0); };
    Fd listener = Fd::Open(make);
    sockaddr_in in{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    auto* address = reinterpret_cast<sockaddr*>(&in);
    socklen_t size = sizeof in;
    ASSERT_EQ(bind(listener.get(), address, size), 0);
    ASSERT_EQ(listen(listener.get(), 1), 0);
    ASSERT_EQ(getsockname(listener.get(), address, &size), 0);
    writer = Fd::Open(make);
    ASSERT_EQ(connect(writer.get(), address, size), 0);
    reader = MakeTcpStream(
        Fd::Open([&] { return accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK); }));
    ASSERT_EQ(Read(), 0u);
  }
  size_t Read() {
    char buffer[64];
    iovec span{buffer, sizeof buffer};
    return *reader->Read({&span, 1}, false);
  }
  bool Wakes(int milliseconds) {
    pollfd watched{reader->fd(), POLLIN, 0};
    return poll(&watched, 1, milliseconds) == 1;
  }

  Fd writer;
  std::unique_ptr<Stream> reader;
};

TEST_F(Socket, ATrickleWakesNobodyAndIsReadOnceTheMarkIsLifted) {
  ASSERT_TRUE(reader->Expect(256 << 10));
  ASSERT_EQ(send(writer.get(), "abc", 3, 0), 3);
  EXPECT_FALSE(Wakes(50));
  EXPECT_FALSE(reader->Expect(0));
  EXPECT_GT(reader->Readable(), 0u);
  EXPECT_TRUE(Wakes(30'000));
  EXPECT_EQ(Read(), 3u);
}

TEST_F(Socket, AReadLiftsTheMarkThatAnotherThreadSleepsBehind) {
  ASSERT_TRUE(reader->Expect(256 << 10));
  EXPECT_EQ(Read(), 0u);
  ASSERT_EQ(send(writer.get(), "abc", 3, 0), 3);
  EXPECT_TRUE(Wakes(30'000));
}

TEST_F(Socket, ThePeersEndWakesASleeperWhateverItExpects) {
  ASSERT_TRUE(reader->Expect(256 << 10));
  writer = {};
  EXPECT_TRUE(Wakes(30'000));
}

}  // namespace
}  // namespace xhost::test
