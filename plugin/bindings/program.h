// A call's plan in flat form, and its expansion into specs once the addresses are known.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "jax_xhost/extension.h"

namespace xhost::bindings {

namespace nb = nanobind;

using Matrix = nb::ndarray<const int64_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Indices = nb::ndarray<const int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Selection = std::tuple<int64_t, std::optional<Indices>, std::optional<Indices>>;

// The columns of a piece, as in _plan.py. Its extents follow.
enum Column {
  kSrcDevice,
  kDstDevice,
  kSrcBuffer,
  kDstBuffer,
  kOrigin,
  kSrcOffset,
  kDstOffset,
  kSelection,
  kExtents
};

// The buffers of one side of a leaf.
struct Buffers {
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;
  bool row_major;
  bool packed;  // Each piece has a buffer of its own, which it fills from the start.
  int32_t mode;
  std::string table;
};

struct LeafProgram {
  Matrix pieces;
  int32_t bits;
  int32_t axis;
  Buffers src, dst;
};

struct Program {
  struct Entry {
    nb::object owner;  // Of `leaf`, which leaves with equal signatures share.
    const LeafProgram* leaf;
    uint32_t index;  // Of the leaf. Entries are in the order in which they travel.
    size_t first_src, first_dst, first_selection;
  };

  std::vector<Entry> entries;
  std::vector<JaxXhost_Channel> channels;
  std::string description;
  bool cuda = false;
};

// The specs of one call. They point into the program and the selections.
class Expansion {
 public:
  // Null destinations give specs that only name their devices; null sources, ones to be supplied.
  Expansion(const Program& program, const std::vector<uintptr_t>* sources,
            const std::vector<uintptr_t>* destinations, const std::vector<Selection>& selections,
            const std::vector<JaxXhost_Tie>& dst_ties);

  std::vector<JaxXhost_Spec> specs;

 private:
  JaxXhost_Memory Describe(const LeafProgram& leaf, const Buffers& side, uintptr_t address,
                           int64_t offset, const int64_t* extents, const int64_t* indices,
                           bool adds);

  std::vector<JaxXhost_Region> regions_;
  std::vector<int64_t> extents_;
};

}  // namespace xhost::bindings
