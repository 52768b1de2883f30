// A strided, possibly indexed part of a buffer, seen as a sequence of bytes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "base/error.h"
#include "memory/accumulate.h"

namespace xhost {

// Copies and checks each index list of a call once, however many regions use it.
class IndexCache {
 public:
  struct List {
    std::vector<int64_t> values;
    int64_t smallest = 0;
    int64_t largest = 0;
  };
  std::shared_ptr<const List> Get(const int64_t* values, int64_t count);

 private:
  std::map<std::pair<const int64_t*, int64_t>, std::shared_ptr<const List>> lists_;
};

// The sequence is made of runs: equal stretches of adjacent memory, placed by `dims`. Lengths
// count units. A unit is a byte, or one element where elements narrower than a byte do not fill
// whole bytes; the sequence then packs them tightly and is padded to a whole byte at its end.
class Region {
 public:
  struct Dim {
    uint64_t extent;
    uint64_t stride;
    const int64_t* indices;  // Or null.

    uint64_t Offset(uint64_t i) const { return (indices ? indices[i] : i) * stride; }
  };

  // Checks that the region lies inside the memory.
  static Result<Region> Create(const JaxXhost_Memory& memory, IndexCache& indices);

  uint64_t size() const { return size_; }  // Of the sequence, in bytes.
  uint64_t run() const { return run_; }
  const std::vector<Dim>& dims() const { return dims_; }  // Outermost first.
  char* base() const { return base_; }
  void set_base(void* base) { base_ = static_cast<char*>(base); }
  // Whether plain copies of its runs are all that it takes.
  bool plain() const { return unit_bits_ == 8 && !adder_; }
  // Scatter takes multiples of this many bytes.
  size_t granule() const { return granule_; }

  void Gather(uint64_t at, char* out, uint64_t bytes) const;
  void Scatter(uint64_t at, const char* in, uint64_t bytes) const;

  // Calls visit(offset from base(), length) for units [at, at + count) until it returns false.
  template <class Visit>
  void ForEachRun(uint64_t at, uint64_t count, Visit visit) const;

 private:
  void Simplify(uint64_t element_bits);
  template <class Visit>
  void ForEachPacked(uint64_t at, uint64_t bytes, Visit visit) const;

  char* base_ = nullptr;
  uint64_t start_ = 0;
  uint64_t run_ = 0;
  uint64_t units_ = 0;
  uint64_t size_ = 0;
  uint32_t unit_bits_ = 8;
  uint32_t granule_ = 1;
  std::vector<Dim> dims_;
  std::shared_ptr<const IndexCache::List> indices_;
  Adder adder_ = nullptr;
  const uint8_t* table_ = nullptr;
};

template <class Visit>
void Region::ForEachRun(uint64_t at, uint64_t count, Visit visit) const {
  if (count == 0) return;
  if (dims_.empty()) {
    visit(start_ + at, count);
    return;
  }
  const Dim inner = dims_.back();
  uint64_t skip = at % run_;
  uint64_t i = at / run_ % inner.extent;
  for (uint64_t outer = at / run_ / inner.extent;; ++outer, i = 0) {
    uint64_t origin = start_;
    uint64_t rest = outer;
    for (size_t d = dims_.size() - 1; d-- > 0; rest /= dims_[d].extent) {
      origin += dims_[d].Offset(rest % dims_[d].extent);
    }
    for (; i < inner.extent; ++i, skip = 0) {
      uint64_t length = std::min(run_ - skip, count);
      count -= length;
      if (!visit(origin + inner.Offset(i) + skip, length) || count == 0) return;
    }
  }
}

}  // namespace xhost
