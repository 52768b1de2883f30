// Sources whose memory comes batch by batch, after the two ends have agreed on all of them.
#include <list>
#include <thread>

#include "cluster.h"

namespace xhost::test {
namespace {

JaxXhost_Memory Later(uintptr_t number, size_t size) {
  return {.data = reinterpret_cast<void*>(number), .size = size, .mode = JaxXhost_Supplied};
}

ON_EVERY_NETWORK(Supplying);

TEST_P(Supplying, ADrainedBatchMayBeFreedAndServesPeersAndCopiesAlike) {
  const size_t sizes[] = {5 * MiB, 3, 100 * KiB, 4 * MiB + 1};
  std::vector<JaxXhost_Spec> sends, to_b, to_c;
  Bytes got[3][4];
  for (uint32_t i = 0; i < 4; ++i) {
    for (auto& row : got) row[i].resize(sizes[i]);
    for (int to : {0, 1, 2})
      sends.push_back(Spec(0, to, Later(i + 1, sizes[i]), Whole(got[0][i]), i));
    to_b.push_back(Spec(0, 1, {}, Whole(got[1][i]), i));
    to_c.push_back(Spec(0, 2, {}, Whole(got[2][i]), i));
  }
  Event send = a.Start(sends), first = b.Start(to_b), second;
  for (int i = 0; i < 4; ++i) {
    Bytes batch = Noise(sizes[i], i);
    EXPECT_TRUE(first.Pending());
    ASSERT_TRUE(Ok(send.Supply(batch)));
    if (i == 0) {
      EXPECT_EQ(send.Wait(JaxXhost_Drained, 0.05).code, Outcome::kPending);
      second = c.Start(to_c);
    }
    ASSERT_TRUE(Ok(send.Wait(JaxXhost_Drained)));
  }
  for (const Event& event : {send, first, second}) ASSERT_TRUE(Ok(event.Wait()));
  for (auto& row : got) {
    for (int i = 0; i < 4; ++i) EXPECT_TRUE(Same(row[i], Noise(sizes[i], i)));
  }
}

TEST_P(Supplying, ACallThatIsGivenUpMidwayTellsItsPeerWhy) {
  Bytes sent = Noise(KiB, 1), got[2] = {Bytes(KiB, '-'), Bytes(KiB, '-')};
  Event send = a.Start({Spec(0, 1, Later(1, KiB), {}), Spec(0, 1, Later(2, KiB), {})});
  Event receive = b.Start({Spec(0, 1, {}, Whole(got[0])), Spec(0, 1, {}, Whole(got[1]))});
  ASSERT_TRUE(Ok(send.Supply(sent)));
  ASSERT_TRUE(Ok(send.Wait(JaxXhost_Drained)));
  Api().Event_Fail(send.get(), JaxXhost_System, "out of cheese");
  EXPECT_TRUE(Failed(send.Wait(), JaxXhost_System, "cheese"));
  EXPECT_TRUE(Failed(receive.Wait(), JaxXhost_PeerFailed, "cheese"));
  EXPECT_TRUE(Ok(send.Supply(sent)));
  EXPECT_TRUE(Same(got[1], Bytes(KiB, '-')));
}

// Two buffers' worth at a time, as a caller would. Each spec has `size` bytes but the last.
void Stage(const Event& event, int peer, bool sources, Bytes& whole, size_t size) {
  std::list<Bytes> lent;
  uint64_t end = 0, emptied = 0;
  while (emptied < whole.size()) {
    JaxXhost_Staging staging{.peer = peer, .sources = sources};
    ASSERT_TRUE(Ok(Outcome::Of(Api().Event_Lend(event.get(), &staging))));
    if (staging.next > 0 && lent.size() < 2) {
      size_t length = std::min(size, whole.size() - end);
      staging.data = lent.emplace_back(whole.begin() + end, whole.begin() + end + length).data();
      end += length;
    } else if (!lent.empty() && emptied + lent.front().size() <= staging.through) {
      std::ranges::copy(lent.front(), whole.begin() + emptied);
      emptied += lent.front().size();
      staging.emptied = sources ? 0 : emptied;
      lent.pop_front();
      EXPECT_TRUE(sources || event.Pending());
    } else if (sources && event.Wait(JaxXhost_Released, 0.001).code != Outcome::kPending) {
      return;
    } else {
      std::this_thread::yield();
    }
    ASSERT_TRUE(Ok(Outcome::Of(Api().Event_Lend(event.get(), &staging))));
  }
}

TEST_P(Supplying, StagedEndsAreCutAsEachLikesAndReuseTheirBuffers) {
  const size_t total = 5 * MiB + 3;
  auto cut = [&](size_t size) {
    std::vector<JaxXhost_Spec> specs;
    for (size_t at = 0; at < total; at += size) {
      JaxXhost_Memory memory = Later(specs.size() + 1, std::min(size, total - at));
      memory.mode = JaxXhost_Staged;
      specs.push_back(Spec(0, 1, memory, memory));
    }
    return specs;
  };
  Bytes sent = Noise(total, 1), got(total, '-'), direct(total, '-');
  CallOptions options{.description = "the same"};
  Event send = a.Start(cut(MiB), options), receive = b.Start(cut(700 * KiB), options);
  std::jthread reader([&] { Stage(send, 1, true, sent, MiB); });
  Stage(receive, 0, false, got, 700 * KiB);
  reader.join();
  ASSERT_TRUE(Ok(send.Wait()) && Ok(receive.Wait()));
  EXPECT_TRUE(Same(got, sent));

  send = a.Start({Spec(0, 1, Whole(sent), {})}, options);
  receive = b.Start(cut(MiB), options);
  ASSERT_TRUE(Ok(send.Wait(JaxXhost_Agreed)));
  EXPECT_EQ(send.Wait(JaxXhost_Ended, 0.05).code, Outcome::kPending);
  EXPECT_EQ(send.Progress().first, 0u);
  Stage(receive, 0, false, direct, MiB);
  ASSERT_TRUE(Ok(send.Wait()));
  EXPECT_TRUE(Same(direct, sent));
}

TEST_P(Supplying, OnlySourcesOfSuchACallCanBeSupplied) {
  Bytes bytes(8, 'x');
  EXPECT_TRUE(Ok(a.Start({}).Supply(bytes)));  // It has none, so this does nothing.
  EXPECT_TRUE(Failed(b.Start({Spec(0, 1, {}, Later(1, 8))}).Wait(), JaxXhost_InvalidArgument));
  EXPECT_TRUE(Failed(a.Start({Spec(0, 1, Later(0, 8), {})}).Wait(), JaxXhost_InvalidArgument));
}

}  // namespace
}  // namespace xhost::test
