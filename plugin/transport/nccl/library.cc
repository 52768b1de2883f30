#include "transport/nccl/library.h"

#include <dlfcn.h>

#include <cstdlib>
#include <mutex>
#include <vector>

#include "base/text.h"
#include "transport/nccl/settings.h"

namespace xhost::cuda {
namespace {

constexpr int kOldestNccl = 21800;  // Non-blocking sends and safe aborts.

DriverTable driver;
NcclTable nccl;

// Prefers the copy that JAX has loaded: two NCCLs in one process do not share their state.
Result<void*> Open(const char* name, const std::vector<std::string>& elsewhere, const char* cure) {
  void* library = dlopen(name, RTLD_NOW | RTLD_NOLOAD);
  if (!library) library = dlopen(name, RTLD_NOW);
  if (library) return library;
  Error error{JaxXhost_System, Cat("cannot load ", name, " (", dlerror(), "); ", cure)};
  for (const std::string& folder : elsewhere) {
    if ((library = dlopen((folder + name).c_str(), RTLD_NOW))) return library;
  }
  return error;
}

// Where pip puts NCCL, seen from JAX's CUDA plugin and from this library. Only Python looks there.
std::vector<std::string> WheelFolders() {
  std::vector<std::string> folders;
  auto add = [&](std::string_view file, const char* up) {
    if (size_t slash = file.rfind('/'); slash != file.npos) {
      folders.push_back(Cat(file.substr(0, slash), up, "nvidia/nccl/lib/"));
    }
  };
  if (const char* plugin = std::getenv("JAX_XHOST_PJRT_PLUGIN")) add(plugin, "/../../");
  if (Dl_info own; dladdr(&driver, &own) && own.dli_fname) add(own.dli_fname, "/../");
  return folders;
}

Result<int> LoadOnce(void* libcuda) {
  XHOST_ASSIGN(libnccl, Open("libnccl.so.2", WheelFolders(), "install jax[cuda12] or jax[cuda13]"));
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
  if (auto settings = ReadSettings(); !settings) return settings.error();
  std::lock_guard lock(mutex);
  if (version == 0) {  // A failure is not remembered: its cause may have been cured.
    XHOST_ASSIGN(libcuda, Open("libcuda.so.1", {}, "install the NVIDIA driver"));
    Result<int> loaded = LoadOnce(libcuda);
    if (!loaded) return SuggestStaging(loaded.error());
    version = *loaded;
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
  return Error{JaxXhost_System, Cat(call, " failed: ", text ? text : "error", " (", result, ")",
                                    detail && *detail ? " " + Printable(detail) : "")};
}

}  // namespace xhost::cuda
