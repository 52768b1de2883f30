#include "bindings/gaps.h"

#include <nanobind/stl/pair.h>

#include <span>

#include "bindings/box.h"

namespace xhost::bindings {
namespace {

using Positions = nb::ndarray<int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

constexpr uint64_t kLongGap = 255;

constexpr size_t kLongestGapBytes = 11;

// Returns where the next one goes.
char* WriteGap(char* out, uint64_t gap) {
  if (gap >= kLongGap) {
    *out++ = static_cast<char>(kLongGap);
    for (gap -= kLongGap; gap >= 128; gap >>= 7) *out++ = static_cast<char>(gap | 128);
  }
  *out++ = static_cast<char>(gap);
  return out;
}

// Calls `visit` with each position, which is below `limit`. The gaps may be a peer's.
void ReadGaps(const ByteArray& gaps, uint64_t limit, auto visit) {
  uint64_t next = 0;
  for (const uint8_t *at = gaps.data(), *end = at + gaps.size(); at != end;) {
    uint64_t gap = *at++;
    bool continues = gap == kLongGap;
    for (int shift = 0; continues; shift += 7) {
      if (at == end || shift > 56) throw nb::value_error("a malformed position");
      continues = *at >= 128;
      gap += uint64_t{*at++ & 127u} << shift;
    }
    if (gap >= limit - next) throw nb::value_error("a position outside its piece");
    visit(next + gap);
    next += gap + 1;
  }
}

// Collects rising positions, and writes their gaps a batch at a time.
class GapWriter {
 public:
  // Adds `first` plus the number of each bit that is set.
  void Add(uint64_t word, uint64_t first) {
    uint64_t* out = positions_ + waiting_;
    waiting_ += std::popcount(word);
    // Taking a few too many costs less than a branch for each bit, which cannot be predicted.
    constexpr uint64_t kTop = uint64_t{1} << 63;  // Counting the zeros of 0 would be a branch too.
    do {
      for (int i = 0; i < 4; ++i, word &= word - 1) *out++ = first + std::countr_zero(word | kTop);
    } while (word);
    if (waiting_ >= kBatch) Flush();
  }

  void Flush() {
    char bytes[(kBatch + 64) * kLongestGapBytes], *out = bytes;
    uint64_t next = next_;
    for (uint64_t position : std::span(positions_, waiting_))
      out = WriteGap(out, position - std::exchange(next, position + 1));
    gaps_.append(bytes, out);
    next_ = next;
    count_ += std::exchange(waiting_, 0);
  }

  const std::string& gaps() const { return gaps_; }
  uint64_t count() const { return count_; }

 private:
  static constexpr uint32_t kBatch = 512;

  uint64_t positions_[kBatch + 64];
  uint32_t waiting_ = 0;
  uint64_t next_ = 0, count_ = 0;
  std::string gaps_;
};

// The marked elements of a box, by their positions in that box, and how many they are.
std::pair<nb::bytes, uint64_t> EncodeGaps(const Mask& mask, const Box& box) {
  Runs runs(box);
  CheckMask(mask, runs.array_size());
  GapWriter writer;
  uint64_t marked = RunLoop(runs.size() / 8, [&] {
    const uint64_t *words = mask.data(), length = runs.length();
    for (uint64_t run = 0, last = runs.count(); run < last; ++run) {
      uint64_t start = runs.Start(run), end = start + length, shift = run * length - start;
      for (uint64_t first = start / 64 * 64; first < end; first += 64) {
        uint64_t word = words[first / 64];
        if (first < start) word &= ~uint64_t{0} << (start - first);
        if (end - first < 64) word &= ~(~uint64_t{0} << (end - first));
        writer.Add(word, first + shift);
      }
    }
    writer.Flush();
    return writer.count();
  });
  return {nb::bytes(writer.gaps().data(), writer.gaps().size()), marked};
}

uint64_t CountMarks(const Mask& mask) {
  return RunLoop(mask.size(), [&] {
    uint64_t count = 0;
    for (uint64_t word : std::span(mask.data(), mask.size())) count += std::popcount(word);
    return count;
  });
}

// Turns positions in a box into positions in its array. They must fill `positions` exactly.
void DecodeGaps(const ByteArray& gaps, const Box& box, const Positions& positions) {
  Runs runs(box);
  uint64_t found = RunLoop(positions.nbytes(), [&] {
    int64_t *out = positions.data(), *end = out + positions.size();
    uint64_t run_end = 0, shift = 0, length = runs.length();
    ReadGaps(gaps, runs.size(), [&](uint64_t position) {
      if (out == end) throw nb::value_error("more positions than values");
      if (position >= run_end) {
        uint64_t run = position / length;
        run_end = (run + 1) * length;
        shift = runs.Start(run) - run * length;
      }
      *out++ = static_cast<int64_t>(position + shift);
    });
    return out - positions.data();
  });
  if (found != positions.size()) throw nb::value_error("fewer positions than values");
}

void MarkGaps(const ByteArray& gaps, const Mask& mask) {
  RunLoop(gaps.size(), [&] {
    uint64_t* words = mask.data();
    ReadGaps(gaps, 64 * mask.size(),
             [&](uint64_t position) { words[position / 64] |= uint64_t{1} << position % 64; });
    return 0;
  });
}

}  // namespace

void BindGaps(nb::module_& m) {
  m.def("count_marks", &CountMarks);
  m.def("encode_gaps", &EncodeGaps);
  m.def("decode_gaps", &DecodeGaps, nb::arg(), nb::arg(), nb::arg().noconvert());
  m.def("mark_gaps", &MarkGaps, nb::arg(), nb::arg().noconvert());
}

}  // namespace xhost::bindings
