#include "bindings/program.h"

#include <algorithm>
#include <unordered_set>

namespace xhost::bindings {
namespace {

uint64_t Bytes(const int64_t* extents, size_t rank, int bits) {
  uint64_t total = bits;
  for (size_t d = 0; d < rank; ++d) total *= extents[d];
  return (total + 7) / 8;
}

const int64_t* DataOf(const std::optional<Indices>& indices, int64_t count) {
  if (indices && static_cast<int64_t>(indices->size()) != count)
    throw nb::value_error("wrong count");
  return indices ? indices->data() : nullptr;
}

}  // namespace

Expansion::Expansion(const Program& program, const std::vector<uintptr_t>* sources,
                     const std::vector<uintptr_t>* destinations,
                     const std::vector<Selection>& selections,
                     const std::vector<JaxXhost_Tie>& dst_ties) {
  size_t count = 0, extents = 0;
  for (const Program::Entry& entry : program.entries) {
    count += entry.leaf->pieces.shape(0);
    extents += entry.leaf->pieces.shape(0) * entry.leaf->src.shape.size();
  }
  specs.reserve(count);
  regions_.reserve(2 * count);  // Specs point into these two, so they must not move.
  if (!selections.empty()) extents_.reserve(extents);
  std::unordered_set<uint32_t> tied;
  for (const JaxXhost_Tie& tie : dst_ties) tied.insert(tie.leaf);

  for (const auto& [owner, leaf, index, first_src, first_dst, first_selection] : program.entries) {
    size_t rank = leaf->src.shape.size();
    for (size_t i = 0; i < leaf->pieces.shape(0); ++i) {
      const int64_t* row = leaf->pieces.data() + i * (kExtents + rank);
      JaxXhost_Spec spec{row[kSrcDevice], row[kDstDevice], {}, {}, index};
      if (!destinations) {
        specs.push_back(spec);
        continue;
      }
      bool has_src = row[kSrcBuffer] >= 0, has_dst = row[kDstBuffer] >= 0;
      if (has_src && has_dst && tied.contains(index)) continue;  // The first leaf's copy serves it.

      const int64_t *box = row + kExtents, *src_pages = nullptr, *dst_pages = nullptr;
      if (row[kSelection] >= 0) {
        const auto& [pages, src, dst] = selections.at(first_selection + row[kSelection]);
        if (pages == 0) continue;
        src_pages = DataOf(src, pages);
        dst_pages = DataOf(dst, pages);
        extents_.insert(extents_.end(), box, box + rank);
        box = extents_.data() + extents_.size() - rank;
        extents_[extents_.size() - rank + leaf->axis] = pages;
      }
      bool fans_out = row[kOrigin] >= 0;  // It copies what another piece has received.
      if (fans_out) {
        spec.src = Describe(*leaf, leaf->dst, destinations->at(first_dst + row[kSrcBuffer]),
                            row[kDstOffset], box, dst_pages, false);
      } else if (has_src) {
        size_t buffer = first_src + row[kSrcBuffer];
        spec.src = Describe(*leaf, leaf->src, sources ? sources->at(buffer) : buffer + 1,
                            row[kSrcOffset], box, src_pages, false);
        spec.src.mode = sources ? leaf->src.mode : JaxXhost_Supplied;
      }
      if (has_dst) {
        int32_t mode = fans_out ? JaxXhost_Copy : leaf->dst.mode;
        spec.dst = Describe(*leaf, leaf->dst, destinations->at(first_dst + row[kDstBuffer]),
                            row[kDstOffset], box, dst_pages, mode != JaxXhost_Copy);
        spec.dst.mode = mode;
      }
      specs.push_back(spec);
    }
  }
}

JaxXhost_Memory Expansion::Describe(const LeafProgram& leaf, const Buffers& side, uintptr_t address,
                                    int64_t offset, const int64_t* extents, const int64_t* indices,
                                    bool adds) {
  size_t rank = side.shape.size();
  JaxXhost_Memory memory{};
  memory.data = reinterpret_cast<void*>(address);
  memory.size = Bytes(side.packed ? extents : side.shape.data(), rank, leaf.bits);
  memory.table = side.table.empty() ? nullptr : reinterpret_cast<const uint8_t*>(side.table.data());
  bool whole =
      side.row_major && !indices && !adds && std::equal(extents, extents + rank, side.shape.data());
  if (!whole && !side.packed) {
    memory.region =
        &regions_.emplace_back(JaxXhost_Region{leaf.bits, static_cast<int32_t>(rank), offset,
                                               extents, side.strides.data(), indices, leaf.axis});
  }
  return memory;
}

}  // namespace xhost::bindings
