// Strided, indexed, packed and adding regions, against a reference that takes one element at a
// time.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

#include "cluster.h"

namespace xhost::test {
namespace {

struct Layout {
  int32_t bits;
  std::vector<int64_t> extents, strides, indices;
  int32_t index_dim = 0;
  int64_t offset = 0;
  size_t buffer_bytes = 0;

  JaxXhost_Region Region() const {
    return {bits,           static_cast<int32_t>(extents.size()),       offset,   extents.data(),
            strides.data(), indices.empty() ? nullptr : indices.data(), index_dim};
  }

  // Where its elements lie, in row-major order.
  std::vector<int64_t> Places() const {
    std::vector<int64_t> places = {offset};
    for (int d = 0; d < std::ssize(extents); ++d) {
      std::vector<int64_t> longer;
      bool indexed = d == index_dim && !indices.empty();
      for (int64_t place : places) {
        for (int64_t i = 0; i < extents[d]; ++i) {
          longer.push_back(place + (indexed ? indices[i] : i) * strides[d]);
        }
      }
      places.swap(longer);
    }
    return places;
  }
};

// A window of a larger array whose dimensions may be permuted.
Layout RandomLayout(std::mt19937& random, int bits, const std::vector<int64_t>& extents,
                    bool repeats, bool permute = true) {
  Layout layout{bits, extents, extents};
  int rank = static_cast<int>(extents.size());
  std::vector<int> order(rank);
  std::iota(order.rbegin(), order.rend(), 0);
  if (permute && random() % 3 == 0) std::shuffle(order.begin(), order.end(), random);
  int indexed = rank && random() % 2 ? static_cast<int>(random() % rank) : -1;
  int64_t elements = 1;
  for (int d : order) {
    int64_t margin = random() % 2 ? 0 : random() % 4;
    layout.strides[d] = elements;
    if (d == indexed) {
      layout.index_dim = d;
      layout.indices.resize(extents[d] + margin);
      std::iota(layout.indices.begin(), layout.indices.end(), 0);
      std::shuffle(layout.indices.begin(), layout.indices.end(), random);
      if (repeats && extents[d] > 1) layout.indices[extents[d] - 1] = layout.indices[0];
    } else {
      layout.offset += random() % (margin + 1) * elements;
    }
    elements *= extents[d] + margin;
  }
  layout.buffer_bytes = (elements * bits + 7) / 8;
  return layout;
}

const uint8_t* Table() {
  static const std::vector<uint8_t> table = [] {
    std::vector<uint8_t> sums(1 << 16);
    for (size_t i = 0; i < sums.size(); ++i) sums[i] = static_cast<uint8_t>(3 * (i >> 8) + i + 1);
    return sums;
  }();
  return table.data();
}

void MoveElement(int bits, JaxXhost_Mode mode, const char* source, int64_t from, char* target,
                 int64_t to) {
  if (bits >= 8 && mode == JaxXhost_Copy) {
    std::memcpy(target + to * bits / 8, source + from * bits / 8, bits / 8);
    return;
  }
  uint64_t mask = ~uint64_t{0} >> (64 - bits), in = 0, out = 0;
  size_t width = (bits + 7) / 8, shift = to * bits % 8;
  std::memcpy(&in, source + from * bits / 8, width);
  std::memcpy(&out, target + to * bits / 8, width);
  uint64_t value = in >> from * bits % 8 & mask, old = out >> shift & mask;
  if (mode == JaxXhost_AddInteger) value += old;
  if (mode == JaxXhost_AddByTable) value = Table()[old * 256 + value];
  out = (out & ~(mask << shift)) | (value & mask) << shift;
  std::memcpy(target + to * bits / 8, &out, width);
}

class Regions : public Cluster {
 protected:
  // To another process, and within one.
  void Compare(const Layout& from, const Layout& to, JaxXhost_Mode read, JaxXhost_Mode write) {
    Bytes source = Noise(from.buffer_bytes, 1), before = Noise(to.buffer_bytes, 2), wanted = before;
    std::vector<int64_t> reads = from.Places(), writes = to.Places();
    for (size_t i = 0; i < reads.size(); ++i) {
      MoveElement(to.bits, write, source.data(), reads[i], wanted.data(), writes[i]);
    }
    JaxXhost_Region src_region = from.Region(), dst_region = to.Region();
    for (int receiver : {1, 0}) {
      Bytes target = before;
      JaxXhost_Spec spec = Spec(0, receiver, Whole(source, read), Whole(target, write));
      spec.src.region = &src_region;
      spec.dst.region = &dst_region;
      spec.dst.table = Table();
      Event send = a.Start({spec});
      if (receiver) {
        ASSERT_TRUE(Ok(b.Start({spec}).Wait()));
      }
      ASSERT_TRUE(Ok(send.Wait()));
      ASSERT_TRUE(Same(target, wanted)) << "at process " << receiver;
    }
  }
};
INSTANTIATE_TEST_SUITE_P(, Regions, testing::Values(kShm, kTcp, kStriped));

TEST_P(Regions, SmallOnesOfEveryKindMatchTheReference) {
  for (int seed = 0; seed < 400 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed * 3 + GetParam().stripes + GetParam().name[0]);
    int bits = std::array{1, 2, 4, 8, 16, 24, 32, 64, 128}[random() % 9];
    std::vector<int64_t> extents(random() % 5);
    for (int64_t& extent : extents) extent = random() % 30 ? 1 + random() % 8 : 0;
    JaxXhost_Mode write = JaxXhost_Copy;
    if (random() % 3 == 0 && bits != 24 && bits != 128) {
      write = bits < 8 || (bits == 8 && random() % 2) ? JaxXhost_AddByTable : JaxXhost_AddInteger;
    }
    Layout from = RandomLayout(random, bits, extents, true);
    Layout to = RandomLayout(random, bits, extents, write != JaxXhost_Copy);
    Compare(from, to, random() % 2 ? JaxXhost_Copy : JaxXhost_Snapshot, write);
  }
}

// Slices, chunks and stripes cut these in the middle of runs and of elements.
TEST_P(Regions, LargeOnesMatchTheReference) {
  struct Case {
    int bits;
    std::vector<int64_t> extents;
    JaxXhost_Mode write;
  };
  const Case cases[] = {
      {8 * 100, {7, 601, 11}, JaxXhost_Copy},  {8 * 3, {3, 401, 43}, JaxXhost_Copy},
      {8 * 9, {1500, 41}, JaxXhost_Copy},      {8 * 1031, {83, 101}, JaxXhost_Copy},
      {64, {5, 97, 281}, JaxXhost_AddInteger}, {4, {3, 331, 301}, JaxXhost_Copy}};
  std::mt19937 random(GetParam().stripes + GetParam().name[0]);
  for (const auto& [bits, extents, write] : cases) {
    SCOPED_TRACE(bits);
    Layout from = RandomLayout(random, bits, extents, true, bits < 100);
    Layout to = RandomLayout(random, bits, extents, write != JaxXhost_Copy, bits < 100);
    Compare(from, to, random() % 2 ? JaxXhost_Copy : JaxXhost_Snapshot, write);
  }
}

// Adds the lists through a local copy, as elements of `bits` bits.
template <class T>
std::vector<T> Sums(std::vector<T> old, std::vector<T> added, JaxXhost_Mode mode, int bits) {
  MemoryStore store;
  size_t bytes = old.size() * sizeof(T);
  int64_t extent = bytes * 8 / bits, stride = 1;
  JaxXhost_Region region{bits, 1, 0, &extent, &stride};
  JaxXhost_Spec spec = Spec(0, 0, {.data = added.data(), .size = bytes},
                            {.data = old.data(), .size = bytes, .region = &region, .mode = mode});
  EXPECT_TRUE(Ok(Session(store, 0, 1, kShm).Start({spec}).Wait()));
  return old;
}

TEST(Adding, FloatsAndComplexNumbersAddByComponent) {
  for (int parts : {1, 2}) {
    JaxXhost_Mode mode = parts == 1 ? JaxXhost_AddFloat : JaxXhost_AddComplex;
    EXPECT_EQ(Sums<float>({1.5, -2}, {0.25, 8}, mode, 32 * parts), (std::vector<float>{1.75, 6}));
    EXPECT_EQ(Sums<double>({1.5, -2}, {0.25, 8}, mode, 64 * parts), (std::vector<double>{1.75, 6}));
  }
}

TEST(Adding, SixteenBitFloatsRoundToNearestEven) {
  for (int fraction_bits : {10, 7}) {
    const int top = (1 << (15 - fraction_bits)) - 1, bias = top / 2;
    auto value = [&](uint16_t bits) {
      int exponent = bits >> fraction_bits & top, fraction = bits & ((1 << fraction_bits) - 1);
      double size = exponent == top ? (fraction ? NAN : INFINITY)
                                    : std::ldexp(fraction + (exponent ? 1 << fraction_bits : 0),
                                                 std::max(exponent, 1) - bias - fraction_bits);
      return bits >> 15 ? -size : size;
    };
    auto rounded = [&](double exact) {
      if (!std::isfinite(exact) || exact == 0) return exact;
      double step = std::ldexp(1, std::max(std::ilogb(exact), 1 - bias) - fraction_bits);
      double near = std::nearbyint(exact / step) * step;
      return std::ilogb(near) > bias ? near * INFINITY : near;
    };
    std::mt19937 random(fraction_bits);
    std::vector<uint16_t> old, added;
    for (int i = 0; i < 2 << 16; ++i) {  // Every value, with any other and with one near it.
      old.push_back(i / 2);
      added.push_back(i % 2 ? random() : i / 2 ^ (random() & 0x8fff));
    }
    auto mode = fraction_bits == 10 ? JaxXhost_AddFloat : JaxXhost_AddBFloat16;
    std::vector<uint16_t> sums = Sums(old, added, mode, 16);
    for (size_t i = 0; i < sums.size(); ++i) {
      double got = value(sums[i]), wanted = rounded(value(old[i]) + value(added[i]));
      bool same = std::isnan(wanted) ? std::isnan(got)
                                     : got == wanted && std::signbit(got) == std::signbit(wanted);
      ASSERT_TRUE(same) << std::hex << old[i] << " + " << added[i] << " gave " << sums[i];
    }
  }
}

}  // namespace
}  // namespace xhost::test
