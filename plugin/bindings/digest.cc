#include "bindings/digest.h"

#include <algorithm>
#include <array>

#include "bindings/box.h"

namespace xhost::bindings {
namespace {

// Elements that are compared and then hashed. With few, the next ones load while these are hashed.
constexpr uint64_t kBlock = 512;
// A position's key is the product of one for its group and one for its place in that group.
constexpr uint64_t kGroup = 1024;

using TwoWords = std::array<uint64_t, 2>;

constexpr uint64_t Mix(uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

constexpr auto kPlaceKeys = [] {
  std::array<uint64_t, kGroup> keys;
  for (uint64_t place = 0; place < kGroup; ++place) keys[place] = Mix(place) | 1;
  return keys;
}();

uint64_t GroupKey(uint64_t group) { return Mix(kGroup + group) | 1; }

// A product loses the top bits of a wide element, so those are mixed into the others first.
uint64_t NumberOf(TwoWords bits) { return Mix(Mix(bits[0]) ^ bits[1]); }
uint64_t NumberOf(uint64_t bits) { return Mix(bits); }

template <class T>
T ElementAt(const uint8_t* data, uint64_t index) {
  T element;
  std::memcpy(&element, data + index * sizeof(T), sizeof(T));
  return element;
}

// Few processors multiply vectors of 64 bits, but all multiply and add those of 16. So for narrow
// elements a key is cut into signed limbs, and each limb's products are summed in 32 bits. The
// first four are so short that kBlock products fit. The others' sums may wrap round, since the bits
// that are lost would lie beyond the 64th.
constexpr std::array kLimbShifts = {0, 8, 16, 24, 32, 48, 64};
constexpr size_t kLimbs = kLimbShifts.size() - 1;
static_assert(kBlock * 128 * 32768 <= uint64_t{1} << 31);

struct NarrowKeys {
  alignas(64) int16_t limbs[kLimbs][kGroup];
  uint64_t sum_before[kGroup + 1];  // Of the keys of all earlier places.
};

constexpr NarrowKeys kNarrowKeys = [] {
  NarrowKeys keys{};
  for (uint64_t place = 0; place < kGroup; ++place) {
    uint64_t rest = kPlaceKeys[place];
    keys.sum_before[place + 1] = keys.sum_before[place] + rest;
    for (size_t limb = 0; limb < kLimbs; ++limb) {
      int bits = kLimbShifts[limb + 1] - kLimbShifts[limb];
      int64_t lowest = static_cast<int64_t>(rest << (64 - bits)) >> (64 - bits);
      keys.limbs[limb][place] = static_cast<int16_t>(lowest);
      rest = (rest - lowest) >> bits;
    }
  }
  return keys;
}();

// The sum of at most kBlock elements' numbers, each times its place's key, from `place` on.
template <class T>
uint64_t SumInGroup(const uint8_t* data, uint64_t place, uint64_t count) {
  uint64_t sum = 0;
  if constexpr (sizeof(T) > 2) {
    for (uint64_t i = 0; i < count; ++i)
      sum += kPlaceKeys[place + i] * NumberOf(ElementAt<T>(data, i));
  } else {
    constexpr int kBias = 32768;  // Less this, an element fits a signed number.
    uint32_t sums[kLimbs] = {};
    for (uint64_t i = 0; i < count; ++i) {
      auto element = static_cast<int16_t>(ElementAt<T>(data, i) - kBias);
      for (size_t limb = 0; limb < kLimbs; ++limb)
        sums[limb] += element * kNarrowKeys.limbs[limb][place + i];
    }
    for (size_t limb = 0; limb < kLimbs; ++limb)
      sum += static_cast<uint64_t>(static_cast<int32_t>(sums[limb])) << kLimbShifts[limb];
    sum += kBias * (kNarrowKeys.sum_before[place + count] - kNarrowKeys.sum_before[place]);
  }
  return sum;
}

// Adds up the terms of a shard's elements, from the first on.
template <class T>
class TermSum {
 public:
  TermSum(const uint8_t* data, const Runs& runs) : data_(data), runs_(runs) {}

  uint64_t Next(uint64_t count) {
    uint64_t sum = 0;
    while (count) {
      if (!left_in_run_) {
        position_ = runs_.Start(next_run_++);
        left_in_run_ = runs_.length();
      }
      uint64_t place = position_ % kGroup;
      uint64_t some = std::min({count, left_in_run_, kGroup - place, kBlock});
      sum += GroupKey(position_ / kGroup) * SumInGroup<T>(data_, place, some);
      data_ += some * sizeof(T);
      position_ += some;
      left_in_run_ -= some;
      count -= some;
    }
    return sum;
  }

 private:
  const uint8_t* data_;
  const Runs& runs_;
  uint64_t next_run_ = 0, position_ = 0, left_in_run_ = 0;
};

// For at most kBlock elements. It writes whole words of the mask.
template <class T>
void CompareBlock(const uint8_t* before, const uint8_t* after, uint64_t count, uint64_t* mask) {
  uint8_t differs[kBlock];
  for (uint64_t i = 0; i < count; ++i)
    differs[i] = ElementAt<T>(before, i) != ElementAt<T>(after, i);
  uint64_t padded = (count + 63) / 64 * 64;
  std::fill(differs + count, differs + padded, 0);
  auto* bytes = reinterpret_cast<uint8_t*>(mask);
  // The product has the lowest bits of eight bytes side by side in its top byte.
  for (uint64_t i = 0; i < padded / 8; ++i)
    bytes[i] = ElementAt<uint64_t>(differs, i) * 0x0102040810204080 >> 56;
}

// Calls `body` with a value of the type that is as wide as the shard's elements.
uint64_t WithElementType(const ByteArray& shard, const Runs& runs, auto body) {
  auto fits = [&](auto element) { return shard.size() == runs.size() * sizeof(element); };
  if (fits(uint8_t{})) return RunLoop(shard.size(), [&] { return body(uint8_t{}); });
  if (fits(uint16_t{})) return RunLoop(shard.size(), [&] { return body(uint16_t{}); });
  if (fits(uint32_t{})) return RunLoop(shard.size(), [&] { return body(uint32_t{}); });
  if (fits(uint64_t{})) return RunLoop(shard.size(), [&] { return body(uint64_t{}); });
  if (fits(TwoWords{})) return RunLoop(shard.size(), [&] { return body(TwoWords{}); });
  throw nb::value_error("a shard whose size does not fit its box");
}

uint64_t SumTerms(const ByteArray& shard, const Box& box) {
  Runs runs(box);
  return WithElementType(
      shard, runs, [&]<class T>(T) { return TermSum<T>(shard.data(), runs).Next(runs.size()); });
}

uint64_t SumTermsAndCompare(const ByteArray& shard, const Box& box, const ByteArray& before,
                            const Mask& mask) {
  Runs runs(box);
  CheckMask(mask, runs.size());
  if (before.size() != shard.size()) throw nb::value_error("shards of different sizes");
  return WithElementType(shard, runs, [&]<class T>(T) {
    TermSum<T> terms(shard.data(), runs);
    uint64_t sum = 0;
    for (uint64_t at = 0; at < runs.size(); at += kBlock) {
      uint64_t count = std::min(kBlock, runs.size() - at), offset = at * sizeof(T);
      CompareBlock<T>(before.data() + offset, shard.data() + offset, count, mask.data() + at / 64);
      sum += terms.Next(count);
    }
    return sum;
  });
}

}  // namespace

void BindDigest(nb::module_& m) {
  m.def("sum_terms", &SumTerms);
  m.def("sum_terms_and_compare", &SumTermsAndCompare, nb::arg(), nb::arg(), nb::arg(),
        nb::arg().noconvert());
}

}  // namespace xhost::bindings
