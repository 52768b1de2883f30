// GetPjrtApi: the inner plugin's table, with our extension at the head of its chain.
#include "pjrt/plugin.h"

#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "base/text.h"

extern "C" __attribute__((visibility("default"))) const void* GetPjrtApi();

namespace xhost::pjrt {
namespace {

Result<const ApiHead*> LoadInner() {
  const char* path = std::getenv("JAX_XHOST_PJRT_PLUGIN");
  if (!path || !*path) {
    return Invalid("set JAX_XHOST_PJRT_PLUGIN to the path of the PJRT plugin to extend");
  }
  std::string named = Cat("JAX_XHOST_PJRT_PLUGIN names '", Printable(path), "', which ");
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!library) return Invalid(Cat(named, "cannot be loaded: ", dlerror()));
  if (dlsym(library, "JaxXhost_GetExtension")) {
    return Invalid(named + "is jax_xhost's own plugin; name the one to extend");
  }
  auto get = reinterpret_cast<const ApiHead* (*)()>(dlsym(library, "GetPjrtApi"));
  const ApiHead* api = get ? get() : nullptr;
  if (!api) return Invalid(named + "is not a PJRT plugin");
  if (api->major_version != 0 ||
      api->header.struct_size < Buffer_OpaqueDeviceMemoryDataPointer::kOffset + sizeof(void*)) {
    return Invalid(Cat(named, "has the unsupported PJRT API version ", api->major_version, ".",
                       api->minor_version));
  }
  return api;
}

const void* ExtendedApi() {
  auto inner = InnerApi();
  if (!inner) {  // GetPjrtApi has no other way to give a reason.
    std::fprintf(stderr, "jax_xhost: %s\n", inner.error().message.c_str());
    return nullptr;
  }
  static JaxXhost_Extension extension = *JaxXhost_GetExtension();
  extension.next = (*inner)->header.extension_start;
  // All of the inner table, however much has been appended to it. It lives as long as the process.
  auto* table = static_cast<ApiHead*>(std::malloc((*inner)->header.struct_size));
  if (!table) return nullptr;
  std::memcpy(table, *inner, (*inner)->header.struct_size);
  table->header.extension_start = &extension;
  return table;
}

}  // namespace

Result<const ApiHead*> InnerApi() {
  static const auto* inner = new Result<const ApiHead*>(LoadInner());
  return *inner;
}

Failure TakeError(PluginError* error) {
  if (!error) return {};
  Error_Message message{.error = error};
  RawCall(message);
  Error ours{JaxXhost_System, Printable({message.message, message.message_size})};
  Error_Destroy destroy{.error = error};
  RawCall(destroy);
  return ours;
}

}  // namespace xhost::pjrt

const void* GetPjrtApi() {
  static const void* api = xhost::pjrt::ExtendedApi();
  return api;
}
