// Loads the CUDA driver and NCCL, and turns their results into errors.
#pragma once

#include "base/error.h"
#include "transport/nccl/api.h"

namespace xhost::cuda {

// Loads both at first use, for the life of the process. It also refuses an environment in which
// NCCL would not behave as we rely on. Returns NCCL's version.
Result<int> Load();

// Only after Load has succeeded.
const DriverTable& Driver();
const NcclTable& Nccl();

Failure CheckCuda(CuResult result, const char* call);
// ncclInProgress is no failure.
Failure CheckNccl(NcclResult result, const char* call);

}  // namespace xhost::cuda

#define XHOST_CUDA(name, ...) \
  ::xhost::cuda::CheckCuda(::xhost::cuda::Driver().name(__VA_ARGS__), #name)
#define XHOST_NCCL(name, ...) \
  ::xhost::cuda::CheckNccl(::xhost::cuda::Nccl().name(__VA_ARGS__), #name)
