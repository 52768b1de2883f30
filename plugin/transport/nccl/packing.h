// Describes part of a strided region in device memory as a few two-dimensional copies.
#pragma once

#include <deque>

#include "memory/region.h"
#include "transport/nccl/resources.h"

namespace xhost::cuda {

struct Copy {
  CuPointer to, from;
  uint64_t to_pitch, from_pitch;
  uint64_t width, height;
  bool by_rows = false;

  // Makes one launch, and leaves in `height` the rows that are still to do.
  Failure EnqueueSome(CuStream stream);
};

// Appends the copies that move bytes [at, at + size) of a region into contiguous memory at
// `packed`, or with `unpack` out of it. Adjacent runs merge, and evenly spaced ones share a copy.
void PlanCopies(const Region& region, uint64_t at, uint64_t size, CuPointer packed, bool unpack,
                std::deque<Copy>& copies);

// Where those bytes start if they are contiguous, else 0.
CuPointer ContiguousAt(const Region& region, uint64_t at, uint64_t size);

}  // namespace xhost::cuda
