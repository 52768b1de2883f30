#include "memory/region.h"

#include <cstring>

#include "base/text.h"

namespace xhost {
namespace {

// Fixed sizes compile to single moves, which is what transposed layouts consist of.
inline void CopyRun(char* out, const char* in, uint64_t bytes) {
  if (bytes == 4) {
    std::memcpy(out, in, 4);
  } else if (bytes == 2) {
    std::memcpy(out, in, 2);
  } else {
    std::memcpy(out, in, bytes);
  }
}

// total += a * b, or false on overflow.
bool AddProduct(uint64_t& total, uint64_t a, uint64_t b) {
  uint64_t product;
  return !__builtin_mul_overflow(a, b, &product) && !__builtin_add_overflow(total, product, &total);
}

}  // namespace

std::shared_ptr<const IndexCache::List> IndexCache::Get(const int64_t* values, int64_t count) {
  auto& slot = lists_[{values, count}];
  if (!slot) {
    auto [smallest, largest] = std::minmax_element(values, values + count);
    slot = std::make_shared<List>(List{{values, values + count}, *smallest, *largest});
  }
  return slot;
}

Result<Region> Region::Create(const JaxXhost_Memory& memory, IndexCache& indices) {
  constexpr uint64_t kMaxBytes = uint64_t{1} << 56;  // Keeps bit counts far from overflow.
  Region region;
  region.base_ = static_cast<char*>(memory.data);
  if (memory.size > kMaxBytes || (!memory.data && memory.size)) {
    return Invalid("its memory is null or its size is absurd");
  }
  const JaxXhost_Region* given = memory.region;
  bool adds = memory.mode != JaxXhost_Copy && memory.mode != JaxXhost_Snapshot &&
              memory.mode != JaxXhost_Supplied && memory.mode != JaxXhost_Staged;
  if (!given) {
    if (adds) return Invalid("adding needs a region, for the width of the elements");
    region.run_ = region.units_ = region.size_ = memory.size;
    return region;
  }

  int bits = given->element_bits;
  if (!(bits == 1 || bits == 2 || bits == 4 || (bits > 0 && bits % 8 == 0))) {
    return Invalid(Cat("element_bits is ", bits, ", not 1, 2, 4 or a multiple of 8"));
  }
  if (given->rank < 0 || given->rank > JAX_XHOST_MAX_RANK || given->offset < 0 ||
      (given->rank && (!given->extents || !given->strides)) ||
      (given->indices && (given->index_dim < 0 || given->index_dim >= given->rank))) {
    return Invalid("its region's rank, offset, extents, strides or index_dim are out of range");
  }
  if (adds) {
    region.adder_ = FindAdder(memory.mode, bits);
    region.table_ = memory.table;
    region.granule_ = std::max(bits / 8, 1);
    if (!region.adder_ || (memory.mode == JaxXhost_AddByTable && !memory.table)) {
      return Invalid(Cat("mode ", memory.mode, " cannot add elements of ", bits, " bits"));
    }
  }
  for (int d = 0; d < given->rank; ++d) {
    if (given->extents[d] < 0 || given->strides[d] < 0) {
      return Invalid("its region has a negative extent or stride");
    }
    if (given->extents[d] == 0) return region;
  }

  uint64_t elements = 1;
  uint64_t last = region.start_ = given->offset;
  for (int d = 0; d < given->rank; ++d) {
    Dim dim{static_cast<uint64_t>(given->extents[d]), static_cast<uint64_t>(given->strides[d]),
            nullptr};
    uint64_t furthest = dim.extent - 1;
    if (given->indices && d == given->index_dim) {
      region.indices_ = indices.Get(given->indices, given->extents[d]);
      if (region.indices_->smallest < 0) return Invalid("its region has a negative index");
      dim.indices = region.indices_->values.data();
      furthest = region.indices_->largest;
    }
    if (!AddProduct(last, furthest, dim.stride) ||
        __builtin_mul_overflow(elements, dim.extent, &elements)) {
      return Invalid("its region's size overflows");
    }
    if (dim.extent == 1) {
      region.start_ += dim.Offset(0);
    } else {
      region.dims_.push_back(dim);
    }
  }
  if (last >= memory.size * 8 / bits || elements > kMaxBytes * 8 / bits) {
    return Invalid(Cat("its region reaches element ", last, " of a buffer of ",
                       memory.size * 8 / bits, " elements"));
  }
  region.size_ = (elements * bits + 7) / 8;
  region.units_ = elements;
  region.Simplify(bits);
  return region;
}

// Merges adjacent dimensions, then turns elements into bytes if all runs are whole bytes.
void Region::Simplify(uint64_t bits) {
  run_ = 1;
  for (; !dims_.empty() && !dims_.back().indices && dims_.back().stride == run_; dims_.pop_back()) {
    run_ *= dims_.back().extent;
  }
  for (size_t d = dims_.size(); d-- > 1;) {
    Dim &outer = dims_[d - 1], &inner = dims_[d];
    if (outer.indices || inner.indices || outer.stride != inner.extent * inner.stride) continue;
    outer = {outer.extent * inner.extent, inner.stride, nullptr};
    dims_.erase(dims_.begin() + d);
  }
  uint64_t all = start_ | run_;
  for (const Dim& dim : dims_) all |= dim.stride;
  if (bits < 8 && (adder_ || all * bits % 8)) {
    unit_bits_ = bits;
    return;
  }
  for (uint64_t* length : {&start_, &run_, &units_}) *length = *length * bits / 8;
  for (Dim& dim : dims_) dim.stride = dim.stride * bits / 8;
}

// Calls visit(bit offset in memory, bit offset in the packed bytes) for each element.
template <class Visit>
void Region::ForEachPacked(uint64_t at, uint64_t bytes, Visit visit) const {
  uint64_t first = at * 8 / unit_bits_;
  uint64_t packed = 0;
  ForEachRun(first, std::min(bytes * 8 / unit_bits_, units_ - first), [&](uint64_t i, uint64_t n) {
    for (; n--; ++i, packed += unit_bits_) visit(i * unit_bits_, packed);
    return true;
  });
}

void Region::Gather(uint64_t at, char* out, uint64_t bytes) const {
  if (unit_bits_ == 8) {
    ForEachRun(at, bytes, [&, base = base_](uint64_t offset, uint64_t length) {
      CopyRun(out, base + offset, length);
      out += length;
      return true;
    });
    return;
  }
  std::memset(out, 0, bytes);
  int mask = (1 << unit_bits_) - 1;
  ForEachPacked(at, bytes, [&](uint64_t bit, uint64_t packed) {
    out[packed / 8] |= static_cast<char>((base_[bit / 8] >> bit % 8 & mask) << packed % 8);
  });
}

void Region::Scatter(uint64_t at, const char* in, uint64_t bytes) const {
  if (unit_bits_ == 8) {
    ForEachRun(at, bytes, [&, base = base_, adder = adder_](uint64_t offset, uint64_t length) {
      if (adder) {
        adder(base + offset, in, length, table_);
      } else {
        CopyRun(base + offset, in, length);
      }
      in += length;
      return true;
    });
    return;
  }
  int mask = (1 << unit_bits_) - 1;
  ForEachPacked(at, bytes, [&](uint64_t bit, uint64_t packed) {
    char& byte = base_[bit / 8];
    int value = in[packed / 8] >> packed % 8 & mask;
    if (adder_) value = table_[(byte >> bit % 8 & mask) << 8 | value] & mask;
    byte = static_cast<char>((byte & ~(mask << bit % 8)) | value << bit % 8);
  });
}

}  // namespace xhost
