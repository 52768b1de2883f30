// Jobs that join and leave an open session.
#include "cluster.h"

namespace xhost::test {
namespace {

using Handle = std::shared_ptr<JaxXhost_Session>;

Handle Open(const Network& network) {
  JaxXhost_Session_Create_Args args{.struct_size = sizeof args,
                                    .process_count = 1,
                                    .transport = network.transport,
                                    .stripes = network.stripes,
                                    .encrypt = network.encrypt,
                                    .open = 1};
  EXPECT_TRUE(Ok(Outcome::Of(Api().Session_Create(&args))));
  return {args.session, Api().Session_Destroy};
}

// One end of a link between two jobs of one process each. The sender has the rank 0.
struct End {
  End(const Handle& host, int rank) {
    const char* names[] = {"the sender", "the receiver"};
    JaxXhost_Join_Args args{sizeof args, host.get(), rank, 2, 1 - rank, 1, names};
    auto assign = [](void* card, JaxXhost_Bytes text) {
      static_cast<std::string*>(card)->assign(text.data, text.size);
    };
    EXPECT_TRUE(Ok(Outcome::Of(Api().Session_Join(&args, assign, &card))));
    session = {args.joined, Api().Session_Destroy};
    first_peer = args.first_peer;
  }

  void Meet(const End& other) const {
    JaxXhost_Bytes bytes{other.card.data(), other.card.size()};
    EXPECT_TRUE(Ok(Outcome::Of(Api().Session_Introduce(session.get(), &bytes, 1))));
  }

  Event Start(const Bytes& bytes, double timeout = kPatience) const {
    JaxXhost_Spec spec = Spec(0, 1, Whole(bytes), Whole(bytes));
    JaxXhost_Transfer_Args args{.struct_size = sizeof args,
                                .session = session.get(),
                                .specs = &spec,
                                .num_specs = 1,
                                .timeout_seconds = timeout};
    JaxXhost_Error* error = Api().CrossHostTransferBuffers(&args);
    return error ? Event(Outcome::Of(error)) : Event(args.event);
  }

  Handle session;
  std::string card;
  int first_peer;
};

class OpenSession : public testing::TestWithParam<Network> {
 protected:
  Handle host = Open(GetParam()), guest = Open(GetParam());
};
INSTANTIATE_TEST_SUITE_P(, OpenSession, testing::Values(kShm, kTcp, kEncrypted));

TEST_P(OpenSession, GroupsWithTheSameRanksAreKeptApartAndOneMayLeave) {
  End to_first(host, 0), to_second(host, 0), first(guest, 1), second(guest, 1);
  Bytes one = Noise(5 * MiB, 1), two = Noise(5 * MiB, 2), got(5 * MiB, '-');
  Event unwanted = to_first.Start(one), send = to_second.Start(two);  // Before anybody has dialed.
  to_first.Meet(first);
  second.Meet(to_second);
  Event stranded = first.Start(got);
  ASSERT_TRUE(Ok(stranded.Wait()));
  EXPECT_TRUE(Same(got, one));
  ASSERT_TRUE(Ok(unwanted.Wait()));

  unwanted = to_first.Start(one);
  Api().Session_Close(to_first.session.get());
  Outcome outcome = unwanted.Wait(JaxXhost_Released, 0);
  EXPECT_TRUE(Failed(outcome, JaxXhost_Cancelled));
  EXPECT_EQ(outcome.peer, to_first.first_peer);
  EXPECT_TRUE(Failed(to_first.Start(one).Wait(), JaxXhost_InvalidArgument, "closed"));
  EXPECT_TRUE(Failed(first.Start(got).Wait(), JaxXhost_PeerFailed, "the sender"));

  ASSERT_TRUE(Ok(second.Start(got).Wait()));
  EXPECT_TRUE(Same(got, two));
  EXPECT_TRUE(Ok(send.Wait()));
}

TEST_P(OpenSession, TheCardOfAGroupThatHasLeftLetsNobodyIn) {
  End old(host, 0), late(guest, 1);
  Api().Session_Close(old.session.get());
  End newer(host, 0);
  Bytes secret = "secret", got = "------";
  Event send = newer.Start(secret);
  late.Meet(old);
  EXPECT_TRUE(Failed(late.Start(got, 0.2).Wait(), JaxXhost_Timeout));
  EXPECT_TRUE(send.Pending());
}

TEST_P(OpenSession, GroupsLeaveAtAnyMomentFromSeveralThreads) {
  std::vector<std::jthread> threads;
  for (int seed = 0; seed < 3; ++seed) {
    threads.emplace_back([&, seed] {
      Bytes sent = Noise(MiB, seed);
      for (int round = 0; round < 12; ++round) {
        Bytes got(MiB, '-');
        End sender(host, 0), receiver(guest, 1);
        sender.Meet(receiver);
        receiver.Meet(sender);
        Event send = sender.Start(sent), receive = receiver.Start(got);
        SleepMicroseconds(round * round * 200);
        Api().Session_Close(sender.session.get());
        EXPECT_NE(send.Wait(JaxXhost_Released, 0).code, Outcome::kPending);
        Api().Session_Close(receiver.session.get());
        if (Ok(receive.Wait(JaxXhost_Released, 0))) EXPECT_TRUE(Same(got, sent));
      }
    });
  }
}

TEST(Joining, WrongArgumentsAreRefused) {
  MemoryStore store;
  Session closed_to_guests(store, 0, 1, kShm);
  Handle host = Open(kShm);
  const char* names[] = {"a", "b"};
  constexpr size_t size = sizeof(JaxXhost_Join_Args);
  for (JaxXhost_Join_Args args :
       std::initializer_list<JaxXhost_Join_Args>{{size, closed_to_guests.get(), 0, 2, 1, 1, names},
                                                 {size, host.get(), 1, 2, 1, 1, names},
                                                 {size, host.get(), 0, 2, 1, 2, names},
                                                 {size, host.get(), 0, 2, 1, 0, names},
                                                 {size, host.get(), 0, 2, 1, 1, nullptr},
                                                 {8, host.get(), 0, 2, 1, 1, names}}) {
    EXPECT_TRUE(
        Failed(Outcome::Of(Api().Session_Join(&args, nullptr, nullptr)), JaxXhost_InvalidArgument));
  }
  JaxXhost_Bytes card{"x", 1};
  EXPECT_TRUE(
      Failed(Outcome::Of(Api().Session_Introduce(host.get(), &card, 1)), JaxXhost_InvalidArgument));
}

}  // namespace
}  // namespace xhost::test
