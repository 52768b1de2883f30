// Lets XLA:CPU run an FFI handler that was written for CUDA.
//
// The handler gets a simulated compute stream. XLA:CPU knows nothing of that stream, so the shim
// drains it before returning: unlike on a GPU, the call blocks until the transfer has ended.
#include <algorithm>
#include <cstring>

#include "ledger.h"
#include "xla/ffi/api/c_api.h"

namespace sim {
namespace {

XLA_FFI_Handler* wrapped_handler = nullptr;
thread_local xhost::cuda::CuStream compute_handle = nullptr;
thread_local int compute_device = 0;

XLA_FFI_Error* GetStream(XLA_FFI_Stream_Get_Args* args) {
  args->stream = compute_handle;
  return nullptr;
}

XLA_FFI_Error* GetDeviceOrdinal(XLA_FFI_DeviceOrdinal_Get_Args* args) {
  args->device_ordinal = compute_device;
  return nullptr;
}

std::vector<uintptr_t> Operands(const XLA_FFI_CallFrame& frame) {
  std::vector<uintptr_t> addresses;
  for (int64_t i = 0; i < frame.args.size; ++i) {
    const auto* buffer = static_cast<const XLA_FFI_Buffer*>(frame.args.args[i]);
    if (std::count(buffer->dims, buffer->dims + buffer->rank, 0) == 0) {
      addresses.push_back(reinterpret_cast<uintptr_t>(buffer->data));
    }
  }
  return addresses;
}

XLA_FFI_Error* Shim(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    return wrapped_handler(frame);
  }
  XLA_FFI_Api api{};
  std::memcpy(&api, frame->api, std::min(sizeof api, frame->api->struct_size));
  api.XLA_FFI_Stream_Get = GetStream;
  api.XLA_FFI_DeviceOrdinal_Get = GetDeviceOrdinal;
  XLA_FFI_CallFrame on_gpu = *frame;
  on_gpu.api = &api;
  const std::vector<uintptr_t> operands = Operands(*frame);

  Lock lock = Acquire();
  Count("hand_backs");
  compute_device = 0;
  for (uintptr_t address : operands) {
    compute_device = ledger::DeviceOf(address).value_or(compute_device);
  }
  const std::shared_ptr<Stream> compute = Stream::Create(compute_device);
  compute_handle = Streams().Add(compute);
  PushDevice(compute_device);  // As XLA:GPU does around a program.
  lock.unlock();

  XLA_FFI_Error* error = wrapped_handler(&on_gpu);

  lock.lock();
  PopDevice();
  if (!error) {
    for (uintptr_t address : operands) ledger::HandBack(address, *compute);
  }
  compute->Mark().Await(lock);
  Streams().Remove(compute_handle);
  compute->Destroy(lock);
  return error;
}

}  // namespace

// Returns the handler to register for "cpu", or null if another one has been wrapped already.
extern "C" XLA_FFI_Handler* sim_wrap_handler(XLA_FFI_Handler* handler) {
  Lock lock = Acquire();
  if (wrapped_handler && wrapped_handler != handler) return nullptr;
  wrapped_handler = handler;
  return Shim;
}

}  // namespace sim
