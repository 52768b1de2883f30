// The parts of the CUDA driver and of NCCL that we call, as tables filled by dlopen.
//
// Nothing links against either library, so one build serves CPU, CUDA 12 and CUDA 13.
// `make test-abi` compares every declaration here with the real cuda.h and nccl.h.
#pragma once

#include <climits>
#include <cstddef>
#include <cstdint>

namespace xhost::cuda {

using CuResult = int;
using CuDevice = int;
using CuPointer = unsigned long long;
using CuContext = struct CuContextHandle*;
using CuStream = struct CuStreamHandle*;
using CuEvent = struct CuEventHandle*;

inline constexpr CuResult kCuSuccess = 0;
inline constexpr CuResult kCuNotReady = 600;
inline constexpr unsigned kCuStreamNonBlocking = 1;
inline constexpr unsigned kCuEventDisableTiming = 2;
inline constexpr int kCuMemoryUnified = 4;

struct CuCopy2D {  // CUDA_MEMCPY2D
  struct Side {
    size_t x_bytes = 0;
    size_t y = 0;
    int memory_type = kCuMemoryUnified;
    void* host = nullptr;
    CuPointer device = 0;
    void* array = nullptr;
    size_t pitch = 0;
  };
  Side src;
  Side dst;
  size_t width_bytes = 0;
  size_t height = 0;
};

using NcclResult = int;
using NcclComm = struct NcclCommHandle*;

inline constexpr NcclResult kNcclSuccess = 0;
inline constexpr NcclResult kNcclInProgress = 7;
inline constexpr int kNcclUint8 = 1;

struct NcclId {  // ncclUniqueId
  char bytes[128];
};

// ncclConfig_t as of NCCL 2.17. Later versions accept it and default the fields it lacks.
struct NcclConfig {
  size_t size = sizeof(NcclConfig);
  unsigned magic = 0xcafebeef;
  unsigned version = 21700;
  int blocking = 0;
  int cga_cluster_size = INT_MIN;  // INT_MIN is NCCL's "undefined".
  int min_ctas = INT_MIN;
  int max_ctas = INT_MIN;
  const char* net_name = nullptr;
};

// X(exported symbol, return type, parameter types...)
#define XHOST_CUDA_FUNCTIONS(X)                                      \
  X(cuInit, CuResult, unsigned)                                      \
  X(cuGetErrorString, CuResult, CuResult, const char**)              \
  X(cuDeviceGet, CuResult, CuDevice*, int)                           \
  X(cuDevicePrimaryCtxRetain, CuResult, CuContext*, CuDevice)        \
  X(cuDevicePrimaryCtxRelease_v2, CuResult, CuDevice)                \
  X(cuCtxPushCurrent_v2, CuResult, CuContext)                        \
  X(cuCtxPopCurrent_v2, CuResult, CuContext*)                        \
  X(cuCtxGetStreamPriorityRange, CuResult, int*, int*)               \
  X(cuStreamCreateWithPriority, CuResult, CuStream*, unsigned, int)  \
  X(cuStreamDestroy_v2, CuResult, CuStream)                          \
  X(cuStreamQuery, CuResult, CuStream)                               \
  X(cuStreamWaitEvent, CuResult, CuStream, CuEvent, unsigned)        \
  X(cuEventCreate, CuResult, CuEvent*, unsigned)                     \
  X(cuEventDestroy_v2, CuResult, CuEvent)                            \
  X(cuEventRecord, CuResult, CuEvent, CuStream)                      \
  X(cuEventQuery, CuResult, CuEvent)                                 \
  X(cuMemAlloc_v2, CuResult, CuPointer*, size_t)                     \
  X(cuMemFree_v2, CuResult, CuPointer)                               \
  X(cuMemcpyAsync, CuResult, CuPointer, CuPointer, size_t, CuStream) \
  X(cuMemcpy2DAsync_v2, CuResult, const CuCopy2D*, CuStream)

#define XHOST_NCCL_FUNCTIONS(X)                                                   \
  X(ncclGetVersion, NcclResult, int*)                                             \
  X(ncclGetErrorString, const char*, NcclResult)                                  \
  X(ncclGetLastError, const char*, NcclComm)                                      \
  X(ncclGetUniqueId, NcclResult, NcclId*)                                         \
  X(ncclCommInitRankConfig, NcclResult, NcclComm*, int, NcclId, int, NcclConfig*) \
  X(ncclCommGetAsyncError, NcclResult, NcclComm, NcclResult*)                     \
  X(ncclCommAbort, NcclResult, NcclComm)                                          \
  X(ncclGroupStart, NcclResult)                                                   \
  X(ncclGroupEnd, NcclResult)                                                     \
  X(ncclSend, NcclResult, const void*, size_t, int, int, NcclComm, CuStream)      \
  X(ncclRecv, NcclResult, void*, size_t, int, int, NcclComm, CuStream)

#define XHOST_DECLARE_FUNCTION(name, result, ...) result (*name)(__VA_ARGS__) = nullptr;

struct DriverTable {
  XHOST_CUDA_FUNCTIONS(XHOST_DECLARE_FUNCTION)
};

struct NcclTable {
  XHOST_NCCL_FUNCTIONS(XHOST_DECLARE_FUNCTION)
};

#undef XHOST_DECLARE_FUNCTION

}  // namespace xhost::cuda
