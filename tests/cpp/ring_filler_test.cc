// Both ways of filling a ring, and the choice between them.
#include "memory/ring_filler.h"

#include <random>

#include "cluster.h"

namespace xhost::test {
namespace {

void Repeat(RingFiller& filler, int trials, Duration cached, Duration bypassing) {
  while (trials--) filler.Weigh(cached, bypassing);
}

TEST(RingFiller, TheCacheIsUsedUnlessItIsClearlySlower) {
  RingFiller filler;
  EXPECT_FALSE(filler.bypasses());
  Repeat(filler, 100, 12us, 10us);
  EXPECT_FALSE(filler.bypasses());
  Repeat(filler, 100, 0us, 0us);  // A coarse clock.
  EXPECT_FALSE(filler.bypasses());
}

TEST(RingFiller, OneTrialChangesNothingAndTwoDoHoweverLongTheChoiceStood) {
  RingFiller filler;
  Repeat(filler, 100, 8us, 10us);
  filler.Weigh(1s, 10us);
  EXPECT_FALSE(filler.bypasses());
  filler.Weigh(40us, 10us);
  EXPECT_TRUE(filler.bypasses());

  Repeat(filler, 100, 40us, 10us);
  filler.Weigh(40us, 1s);
  EXPECT_TRUE(filler.bypasses());
  filler.Weigh(8us, 10us);
  EXPECT_FALSE(filler.bypasses());
}

// The lengths add up to many trials.
TEST(RingFiller, EachWayCopiesExactlyItsBytesAtAnyLengthAndAlignment) {
  constexpr size_t kLongest = 128 << 10, kMargin = 128;
  std::mt19937 random(1);
  Bytes source(kLongest + kMargin, '\0');
  for (char& byte : source) byte = static_cast<char>(random() | 1);

  for (bool bypass : {false, true}) {
    RingFiller filler;
    for (int i = 0; i < 1500; ++i) {
      Repeat(filler, 3, bypass ? 40us : 8us, 10us);
      ASSERT_EQ(filler.bypasses(), bypass);
      size_t bytes = random() % (kLongest >> i % 6);
      size_t from = random() % kMargin, to = random() % kMargin;
      Bytes ring(bytes + 2 * kMargin, '\0');
      Bytes expected = Bytes(ring).replace(to, bytes, source, from, bytes);
      filler.Copy(ring.data() + to, source.data() + from, bytes);
      filler.Finish();
      ASSERT_TRUE(ring == expected) << bytes << " bytes from " << from << " to " << to;
    }
  }
}

}  // namespace
}  // namespace xhost::test
