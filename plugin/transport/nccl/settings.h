// What the environment says about NCCL: our own variables, and others that would do harm.
#pragma once

#include "base/clock.h"
#include "base/error.h"

namespace xhost::cuda {

inline constexpr int kMostCtas = 64;  // NCCL's own limit.

struct Settings {
  // A waiting operation occupies this many of the GPU's multiprocessors. More may move bytes
  // faster.
  int max_ctas = 8;
  // For each GPU. More take more of its memory; fewer are joined again more often.
  int communicators = 32;
  Duration idle = 600s;
};

Result<Settings> ReadSettings();

// Adds the way around NCCL to an error which says that it cannot be used.
Error SuggestStaging(Error error);

}  // namespace xhost::cuda
