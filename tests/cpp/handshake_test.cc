// Cards and greetings, right and wrong.
#include "connect/handshake.h"

#include <poll.h>

#include "cluster.h"
#include "net/socket.h"

namespace xhost::test {
namespace {

Card CardOf(MemoryStore& store, int rank) {
  auto card = Card::Decode(store.Get("jax_xhost/default/" + std::to_string(rank)));
  EXPECT_TRUE(card);
  return card ? *card : Card{};
}

bool Ready(const Fd& socket, short event) {
  pollfd watched{socket.get(), event, 0};
  return poll(&watched, 1, kPatience * 1000) == 1;
}

// What the listener says before it closes the connection.
std::string Greet(const Card& card, const Hello& hello) {
  Fd socket = Dial(card.address);
  if (!Ready(socket, POLLOUT) ||
      !SendWithFd(socket, {reinterpret_cast<const char*>(&hello), sizeof hello}, {}) ||
      !Ready(socket, POLLIN)) {
    return "no reaction";
  }
  Magic answer;
  return {answer.data(), static_cast<size_t>(std::max<ssize_t>(
                             recv(socket.get(), answer.data(), answer.size(), 0), 0))};
}

TEST(Handshake, WrongGreetingsAndSilenceDisturbNothing) {
  MemoryStore store;
  Session a(store, 0, 3, kStriped), b(store, 1, 3, kStriped);
  Card card = CardOf(store, 0);
  ASSERT_EQ(card.address.host(), "127.0.0.1");
  Hello valid{.from = 2};
  card.token.copy(valid.token.data(), kTokenBytes);
  Fd silent = Dial(card.address);
  void (*const spoilers[])(Hello&) = {
      [](Hello& hello) { hello.magic[7] ^= 1; }, [](Hello& hello) { hello.token.back() ^= 1; },
      [](Hello& hello) { ++hello.version; },     [](Hello& hello) { hello.from = -1; },
      [](Hello& hello) { hello.from = 0; },      [](Hello& hello) { hello.from = 3; },
      [](Hello& hello) { hello.stripe = -2; },   [](Hello& hello) { hello.stripe = 2; },
      [](Hello& hello) { hello.stripes = -1; },  [](Hello& hello) { hello.stripes = 17; },
  };
  for (auto spoil : spoilers) {
    Hello hello = valid;
    spoil(hello);
    EXPECT_EQ(Greet(card, hello), "");
  }
  EXPECT_EQ(a.Notices(JaxXhost_NoticeWarning, "its token is wrong").size(), 1u);
  EXPECT_EQ(Greet(card, valid), std::string(kAccepted.data(), kAccepted.size()));

  Bytes source = "source", target = "------";
  Event send = b.Send(0, source);
  EXPECT_TRUE(Ok(a.Receive(1, target).Wait()));
  EXPECT_TRUE(Ok(send.Wait()));
  EXPECT_EQ(target, source);
}

TEST(Handshake, AWrongCardFailsTheCallAndSaysWhy) {
  std::string token(kTokenBytes, 't'), start = "jax_xhost " + std::to_string(kProtocolVersion);
  const std::pair<std::string, const char*> cases[] = {
      {"garbage", "malformed"},
      {"jax_xhost 999 anything", "protocol version 999"},
      {"jax_xhost 1 host 127.0.0.1 1 - " + token + " tcp 0", "version 1 and this process 3"},
      {start + " host 127.0.0.1 0 - " + token + " tcp 0 " + token + " 0", "malformed"},
      {start + " host 127.0.0.1 1 - short tcp 0 " + token + " 0", "malformed"},
      {start + " host 127.0.0.1 1 - " + token + " tcp 17 " + token + " 0", "malformed"},
      {start + " host 127.0.0.1 1 - " + token + " tcp 0 short 0", "malformed"},
      {start + " host 127.0.0.1 1 - " + token + " tcp 0 " + token, "malformed"},
  };
  ASSERT_TRUE(Card::Decode(start + " host 127.0.0.1 1 - " + token + " tcp 0 " + token + " 0"));
  for (const auto& [card, text] : cases) {
    ASSERT_FALSE(Card::Decode(card)) << card;
    MemoryStore store;
    store.Put("jax_xhost/default/1", card);
    Bytes target = "-";
    EXPECT_TRUE(
        Failed(Session(store, 0, 2, kTcp).Receive(1, target).Wait(), JaxXhost_PeerFailed, text));
  }
}

TEST(Handshake, EndsThatInsistOnDifferentTransportsSaySo) {
  MemoryStore store;
  Session a(store, 0, 2, kShm), b(store, 1, 2, kTcp);
  Bytes source = "x", target = "-";
  EXPECT_TRUE(Failed(a.Send(1, source).Wait(), JaxXhost_PeerFailed, "set to 'shm'"));
  EXPECT_TRUE(Failed(b.Receive(0, target).Wait(), JaxXhost_PeerFailed, "set to 'shm'"));
}

TEST(Handshake, EitherEndMayBeTheOnlyOneThatCanDial) {
  for (int hidden : {0, 1}) {
    MemoryStore store;
    Session a(store, hidden, 2, {"hidden", "tcp", -1, true, "127.0.0.3"});
    Session b(store, 1 - hidden, 2, kTcp);
    Bytes source = "x", target = "-";
    Event send = b.Send(hidden, source);
    EXPECT_TRUE(Failed(send.Wait(JaxXhost_Ended, 0.05), Outcome::kPending));
    EXPECT_TRUE(Ok(a.Receive(1 - hidden, target).Wait()));
    EXPECT_TRUE(Ok(send.Wait()));
    EXPECT_EQ(target, source);
  }
}

TEST(Handshake, ADialThatReachesASilentStrangerYields) {
  MemoryStore store;
  Session a(store, 0, 2, kTcp), b(store, 1, 2, {"hidden", "tcp", -1, false, "127.0.0.3"});
  Address advertised = *Address::Parse("127.0.0.3", CardOf(store, 1).address.port());
  Result<Fd> stranger = Listen(advertised);
  ASSERT_TRUE(stranger);
  Bytes source = "x", target = "-";
  Event send = a.Send(1, source);
  ASSERT_TRUE(Ready(*stranger, POLLIN));
  Fd silent = Accept(*stranger);
  ASSERT_TRUE(Ready(silent, POLLIN));
  EXPECT_TRUE(Ok(b.Receive(0, target).Wait()));
  EXPECT_TRUE(Ok(send.Wait()));
}

TEST(Handshake, ANameThatDoesNotResolveIsNoEndYet) {
  MemoryStore store;
  // With its empty label, it is refused before any name server is asked.
  Session a(store, 0, 2, kTcp), b(store, 1, 2, {"hidden", "tcp", -1, false, "no..name"});
  Bytes source = "x", target = "-";
  Event send = a.Send(1, source);
  EXPECT_TRUE(Failed(a.Send(1, source, {.tag = "hasty", .timeout = 2}).Wait(), JaxXhost_Timeout,
                     "cannot resolve 'no..name'"));
  EXPECT_TRUE(Ok(b.Receive(0, target).Wait()));
  EXPECT_TRUE(Ok(send.Wait()));
}

TEST(Handshake, APeerElsewhereThatKeepsRefusingIsGivenUp) {
  MemoryStore store;
  Session a(store, 0, 2, kTcp), b(store, 1, 2, {"hidden", "tcp", -1, false, "127.0.0.3"});
  Bytes source = "x";
  Outcome outcome = a.Send(1, source).Wait();
  for (const char* text : {"127.0.0.3", "it has exited", "JAX_XHOST_ADVERTISE"}) {
    EXPECT_TRUE(Failed(outcome, JaxXhost_PeerFailed, text));
  }
}

TEST(Handshake, AClientOfVersion1KnowsNothingOfPortsOrEncryption) {
  JaxXhost_Session_Create_Args args{.process_count = 1, .advertise = "not a host"};
  args.struct_size = sizeof args;
  EXPECT_TRUE(
      Failed(Outcome::Of(Api().Session_Create(&args)), JaxXhost_InvalidArgument, "advertise"));
  args.struct_size = offsetof(JaxXhost_Session_Create_Args, ports);
  EXPECT_TRUE(Ok(Outcome::Of(Api().Probe(&args, nullptr, nullptr))));
  ASSERT_TRUE(Ok(Outcome::Of(Api().Session_Create(&args))));
  Api().Session_Destroy(args.session);
}

TEST(Handshake, ASendWaitsForAPeerThatStartsLater) {
  MemoryStore store;
  Bytes source = "x", target = "-";
  Session a(store, 0, 2, {"auto", "auto", -1});
  Event send = a.Send(1, source);
  EXPECT_TRUE(Failed(send.Wait(JaxXhost_Ended, 0.05), Outcome::kPending));
  Session b(store, 1, 2, kTcp);
  EXPECT_TRUE(Ok(b.Receive(0, target).Wait()));
  EXPECT_TRUE(Ok(send.Wait()));
  EXPECT_EQ(target, source);
}

}  // namespace
}  // namespace xhost::test
