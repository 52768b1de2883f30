#include "transport/nccl/library.h"

#include <dlfcn.h>

#include <cstdlib>
#include <mutex>

#include "base/text.h"

namespace xhost::cuda {
namespace {

constexpr int kOldestNccl = 21800;  // Non-blocking sends and safe aborts.

DriverTable driver;
NcclTable nccl;

// Prefers the copy that JAX has loaded: two NCCLs in one process do not share their state.
Result<void*> Open(const char* name, const char* cure) {
  void* library = dlopen(name, RTLD_NOW | RTLD_NOLOAD);
  if (!library) library = dlopen(name, RTLD_NOW);
  if (library) return library;
  return Error{JaxXhost_System, Cat("cannot load ", name, " (", dlerror(), "); ", cure)};
}

Failure CheckEnvironment() {
  constexpr std::pair<const char*, const char*> kHarmful[] = {
      {"NCCL_COMM_BLOCKING", "a stuck transfer could not be aborted"},
      {"NCCL_LAUNCH_ORDER_IMPLICIT", "an unmatched transfer would hold up all others"},
      {"CUDA_LAUNCH_BLOCKING", "launching a transfer would wait for its peer"}};
  for (auto [name, harm] : kHarmful) {
    const char* value = std::getenv(name);
    if (value && std::atoi(value) != 0)
      return Invalid(Cat(name, " is set, so ", harm, "; unset it"));
  }
  const char* id = std::getenv("NCCL_COMM_ID");
  if (id && *id) {
    return Invalid("NCCL_COMM_ID is set, which gives all communicators the same id; unset it");
  }
  return {};
}

Result<int> LoadOnce() {
  XHOST_TRY(CheckEnvironment());
  XHOST_ASSIGN(libcuda, Open("libcuda.so.1", "install the NVIDIA driver"));
  XHOST_ASSIGN(libnccl, Open("libnccl.so.2", "install jax[cuda12] or jax[cuda13]"));
#define XHOST_RESOLVE(table, library, name)                                   \
  table.name = reinterpret_cast<decltype(table.name)>(dlsym(library, #name)); \
  if (!table.name) return Error{JaxXhost_System, #library " lacks " #name "; upgrade it"};
#define XHOST_RESOLVE_CUDA(name, ...) XHOST_RESOLVE(driver, libcuda, name)
#define XHOST_RESOLVE_NCCL(name, ...) XHOST_RESOLVE(nccl, libnccl, name)
  XHOST_CUDA_FUNCTIONS(XHOST_RESOLVE_CUDA)
  XHOST_NCCL_FUNCTIONS(XHOST_RESOLVE_NCCL)

  XHOST_TRY(XHOST_CUDA(cuInit, 0));
  int version = 0;
  XHOST_TRY(XHOST_NCCL(ncclGetVersion, &version));
  if (version < kOldestNccl) {
    return Error{JaxXhost_System, Cat("NCCL ", version, " is too old; install 2.18 or later")};
  }
  return version;
}

}  // namespace

Result<int> Load() {
  static std::mutex mutex;
  static int version = 0;
  std::lock_guard lock(mutex);
  if (version == 0) {  // A failure is not remembered: its cause may have been cured.
    XHOST_ASSIGN(loaded, LoadOnce());
    version = loaded;
  }
  return version;
}

const DriverTable& Driver() { return driver; }
const NcclTable& Nccl() { return nccl; }

Failure CheckCuda(CuResult result, const char* call) {
  if (result == kCuSuccess) return {};
  const char* text = nullptr;
  driver.cuGetErrorString(result, &text);
  return Error{JaxXhost_System, Cat(call, " failed: ", text ? text : "error", " (", result, ")")};
}

Failure CheckNccl(NcclResult result, const char* call) {
  if (result == kNcclSuccess || result == kNcclInProgress) return {};
  const char* text = nccl.ncclGetErrorString(result);
  const char* detail = nccl.ncclGetLastError(nullptr);
  return Error{JaxXhost_System, Cat(call, " failed: ", text ? text : "error", " (", result, ") ",
                                    Printable(detail ? detail : ""))};
}

}  // namespace xhost::cuda
