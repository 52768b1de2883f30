// Compiles only if plugin/transport/nccl/api.h agrees with the real cuda.h and nccl.h.
#include "transport/nccl/api.h"

#include <cuda.h>
#include <nccl.h>

#include <string_view>

#include "layout.h"

using namespace xhost::cuda;

WE_SPELL(CUctx_st, CuContextHandle);
WE_SPELL(CUstream_st, CuStreamHandle);
WE_SPELL(CUevent_st, CuEventHandle);
WE_SPELL(CUDA_MEMCPY2D, CuCopy2D);
WE_SPELL(ncclComm, NcclCommHandle);
WE_SPELL(ncclUniqueId, NcclId);
WE_SPELL(ncclConfig_t, NcclConfig);

// The headers rename a function with a macro once a newer version has replaced it.
#define EXPANDED(name) #name
#define SAME_FUNCTION(name, result, ...)                                             \
  static_assert(std::is_same_v<Ours<decltype(::name)>, result(__VA_ARGS__)>, #name); \
  static_assert(std::string_view(EXPANDED(name)) == #name, #name " has a newer version");
XHOST_CUDA_FUNCTIONS(SAME_FUNCTION)
XHOST_NCCL_FUNCTIONS(SAME_FUNCTION)

SAME_VALUE(kCuSuccess, CUDA_SUCCESS);
SAME_VALUE(kCuNotReady, CUDA_ERROR_NOT_READY);
SAME_VALUE(kCuStreamNonBlocking, CU_STREAM_NON_BLOCKING);
SAME_VALUE(kCuEventDisableTiming, CU_EVENT_DISABLE_TIMING);
SAME_VALUE(kCuMemoryUnified, CU_MEMORYTYPE_UNIFIED);
SAME_VALUE(kNcclSuccess, ncclSuccess);
SAME_VALUE(kNcclInProgress, ncclInProgress);
SAME_VALUE(kNcclUint8, ncclUint8);

SAME_SIZE(CuCopy2D, CUDA_MEMCPY2D);
#define SAME_SIDE(side)                                                    \
  SAME_FIELD(CuCopy2D, side.x_bytes, CUDA_MEMCPY2D, side##XInBytes);       \
  SAME_FIELD(CuCopy2D, side.y, CUDA_MEMCPY2D, side##Y);                    \
  SAME_FIELD(CuCopy2D, side.memory_type, CUDA_MEMCPY2D, side##MemoryType); \
  SAME_FIELD(CuCopy2D, side.host, CUDA_MEMCPY2D, side##Host);              \
  SAME_FIELD(CuCopy2D, side.device, CUDA_MEMCPY2D, side##Device);          \
  SAME_FIELD(CuCopy2D, side.array, CUDA_MEMCPY2D, side##Array);            \
  SAME_FIELD(CuCopy2D, side.pitch, CUDA_MEMCPY2D, side##Pitch)
SAME_SIDE(src);
SAME_SIDE(dst);
SAME_FIELD(CuCopy2D, width_bytes, CUDA_MEMCPY2D, WidthInBytes);
SAME_FIELD(CuCopy2D, height, CUDA_MEMCPY2D, Height);

SAME_SIZE(NcclId, ncclUniqueId);

// Ours is the prefix that NCCL 2.17 had, with the real defaults except for `blocking`.
constexpr NcclConfig kOurs;
constexpr ncclConfig_t kReal = NCCL_CONFIG_INITIALIZER;
static_assert(kOurs.size == offsetof(ncclConfig_t, splitShare));
static_assert(kOurs.version == NCCL_VERSION(2, 17, 0) && kOurs.blocking == 0);
#define SAME_DEFAULT(ours, real)                    \
  SAME_FIELD(NcclConfig, ours, ncclConfig_t, real); \
  static_assert(kOurs.ours == kReal.real)
SAME_FIELD(NcclConfig, size, ncclConfig_t, size);
SAME_FIELD(NcclConfig, version, ncclConfig_t, version);
SAME_FIELD(NcclConfig, blocking, ncclConfig_t, blocking);
SAME_DEFAULT(magic, magic);
SAME_DEFAULT(cga_cluster_size, cgaClusterSize);
SAME_DEFAULT(min_ctas, minCTAs);
SAME_DEFAULT(max_ctas, maxCTAs);
SAME_DEFAULT(net_name, netName);
