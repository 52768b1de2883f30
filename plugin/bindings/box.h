// What the loops over the elements of arrays share: those of digest.cc and of gaps.cc.
#pragma once

#include <nanobind/ndarray.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <bit>
#include <cstdint>
#include <optional>
#include <tuple>
#include <vector>

#include "bindings/common.h"

namespace xhost::bindings {

static_assert(std::endian::native == std::endian::little);

using ByteArray = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
// Element i of an array has bit i % 64 of word i / 64.
using Mask = nb::ndarray<uint64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// The shape of a row-major array, and the corner and the extents of a box in it.
using Box = std::tuple<std::vector<uint64_t>, std::vector<uint64_t>, std::vector<uint64_t>>;

// A box's elements in row-major order, as runs of equal length that are contiguous in the array.
class Runs {
 public:
  explicit Runs(const Box& box) {
    const auto& [shape, corner, extents] = box;
    if (corner.size() != shape.size() || extents.size() != shape.size())
      throw nb::value_error("a box of another rank than its array");
    bool contiguous = true;
    for (size_t d = shape.size(); d-- > 0;) {
      if (extents[d] > shape[d] || corner[d] > shape[d] - extents[d])
        throw nb::value_error("a box outside its array");
      first_ += corner[d] * array_size_;
      if (contiguous) {
        length_ *= extents[d];
      } else {
        outer_.push_back({extents[d], array_size_});
      }
      contiguous = contiguous && extents[d] == shape[d];
      size_ *= extents[d];
      array_size_ *= shape[d];
    }
  }

  uint64_t size() const { return size_; }
  uint64_t array_size() const { return array_size_; }
  uint64_t length() const { return length_; }
  uint64_t count() const { return size_ ? size_ / length_ : 0; }

  // The position in the array of a run's first element.
  uint64_t Start(uint64_t run) const {
    uint64_t position = first_;
    for (const Axis& axis : outer_) {
      if (run < axis.extent) return position + run * axis.stride;
      position += run % axis.extent * axis.stride;
      run /= axis.extent;
    }
    return position;
  }

 private:
  struct Axis {
    uint64_t extent, stride;
  };

  std::vector<Axis> outer_;  // From minor to major.
  uint64_t first_ = 0, length_ = 1, size_ = 1, array_size_ = 1;
};

inline void CheckMask(const Mask& mask, uint64_t elements) {
  if (mask.size() != (elements + 63) / 64) throw nb::value_error("a mask of the wrong size");
}

// Each compiles `body`, and all that it calls, for more instructions than every x86 processor has.
#if defined(__x86_64__)
[[gnu::target("avx512f,avx512dq,avx512bw,avx512vl,bmi,bmi2,popcnt"), gnu::flatten]]
uint64_t WithAvx512(auto body) {
  return body();
}
[[gnu::target("avx2,bmi,bmi2,popcnt"), gnu::flatten]]
uint64_t WithAvx2(auto body) {
  return body();
}
#endif

// Runs a loop over so many bytes with the processor's best instructions.
uint64_t RunLoop(size_t bytes, auto body) {
  constexpr size_t kWorthReleasing = 16 << 10;  // Getting the GIL back costs more than less does.
  std::optional<nb::gil_scoped_release> released;
  if (bytes >= kWorthReleasing) released.emplace();
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl"))
    return WithAvx512(body);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2")) return WithAvx2(body);
#endif
  return body();
}

}  // namespace xhost::bindings
