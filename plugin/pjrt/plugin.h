// The plugin that we extend.
#pragma once

#include <cstring>

#include "base/error.h"
#include "pjrt/abi.h"

namespace xhost::pjrt {

// Loads the plugin that JAX_XHOST_PJRT_PLUGIN names, at first use and for good.
Result<const ApiHead*> InnerApi();

// Destroys the plugin's error, if there is one, and returns it as ours.
Failure TakeError(PluginError* error);

// Calls the function that takes these arguments. Only after InnerApi has succeeded.
template <class Args>
PluginError* RawCall(Args& args) {
  PluginError* (*function)(Args*);
  std::memcpy(&function, reinterpret_cast<const char*>(*InnerApi()) + Args::kOffset,
              sizeof function);
  return function(&args);
}

template <class Args>
Result<Args> Call(Args args) {
  XHOST_TRY(TakeError(RawCall(args)));
  return args;
}

}  // namespace xhost::pjrt
