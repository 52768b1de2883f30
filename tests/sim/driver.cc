// The entry points of the simulated libcuda.so.1.
//
// A call that releases something does so even when a fault is planted in it, so that leak counts
// show only what the caller forgot.
#include <cstdlib>
#include <cstring>

#include "ledger.h"

namespace xhost::cuda {
namespace {

using namespace sim;
using ledger::Use;

constexpr CuResult kInvalidValue = 1;
constexpr CuResult kOutOfMemory = 2;
constexpr CuResult kNotInitialized = 3;
constexpr CuResult kInvalidDevice = 101;
constexpr CuResult kInvalidContext = 201;
constexpr CuResult kInvalidHandle = 400;

constexpr int kLeastPriority = 0;
constexpr int kGreatestPriority = -5;
constexpr size_t kMaxPitch = INT_MAX;  // CU_DEVICE_ATTRIBUTE_MAX_PITCH
constexpr uintptr_t kFirstContext = 0x100;

struct Event {
  int device;
  Marker marker;
};

bool initialized = false;
int retained[kDevices];
// After a failed push, a caller can only leak a resource or try to release it without a context.
thread_local bool push_failed = false;

Registry<CuEvent, Event>& Events() {
  static auto& events = *new Registry<CuEvent, Event>("event");
  return events;
}

CuResult Refuse(CuResult result, const std::string& message) {
  Violation(message);
  return result;
}

CuResult CheckContext(const std::string& function, std::optional<int> device = std::nullopt) {
  if (!CurrentDevice()) return Refuse(kInvalidContext, function + ": no context is current");
  if (device && device != CurrentDevice()) {
    return Refuse(kInvalidContext, function + ": another device's context is current");
  }
  return kCuSuccess;
}

CuResult FindStream(const char* function, CuStream handle, std::shared_ptr<Stream>& stream) {
  auto* found = Streams().Find(handle, function);
  if (!found) return kInvalidHandle;
  stream = *found;
  return CheckContext(function, stream->device());
}

void CheckNoGroupInProgress(const std::string& function, const Stream& stream) {
  if (stream.groups_in_progress > 0) {
    Violation(function + ": may overtake an NCCL group that is still in progress");
  }
}

CuResult Query(const Marker& marker) {
  if (!marker.Passed()) return kCuNotReady;
  Merge(HostClock(), marker.clock);
  return kCuSuccess;
}

struct Rows {
  uintptr_t dst, src;
  size_t dst_pitch, src_pitch, width, height;
};

CuResult Copy(Lock& lock, const std::string& function, Rows rows, CuStream handle) {
  std::shared_ptr<Stream> stream;
  if (CuResult error = FindStream(function.c_str(), handle, stream)) return error;
  if (rows.width == 0 || rows.height == 0) return kCuSuccess;
  auto span = [&](size_t pitch) { return (rows.height - 1) * pitch + rows.width; };
  if (!ledger::CheckBounds(function, rows.src, span(rows.src_pitch)) ||
      !ledger::CheckBounds(function, rows.dst, span(rows.dst_pitch))) {
    return kInvalidValue;
  }
  if (!ledger::IsOn(rows.src, stream->device()) && !ledger::IsOn(rows.dst, stream->device())) {
    Violation(function + ": neither side is on the stream's device");
  }
  CheckNoGroupInProgress(function, *stream);
  stream->Launch(lock, [rows](Lock& held) {
    Delay(held);
    held.unlock();
    for (size_t row = 0; row < rows.height; ++row) {
      std::memcpy(reinterpret_cast<void*>(rows.dst + row * rows.dst_pitch),
                  reinterpret_cast<void*>(rows.src + row * rows.src_pitch), rows.width);
    }
    held.lock();
  });
  ledger::Touch(function, rows.src, Use::kRead, *stream);
  ledger::Touch(function, rows.dst, Use::kWrite, *stream);
  return kCuSuccess;
}

}  // namespace

#define SIM_ENTER()          \
  Lock lock = EnterDriver(); \
  if (auto planted = Injected(__func__)) return *planted

CuResult cuInit(unsigned flags) {
  SIM_ENTER();
  if (flags != 0) return Refuse(kInvalidValue, "cuInit: flags must be 0");
  initialized = true;
  return kCuSuccess;
}

CuResult cuGetErrorString(CuResult, const char** text) {
  *text = nullptr;
  SIM_ENTER();
  *text = "simulated CUDA error";
  return kCuSuccess;
}

CuResult cuDeviceGet(CuDevice* device, int ordinal) {
  SIM_ENTER();
  if (!initialized) return Refuse(kNotInitialized, "cuDeviceGet: before cuInit");
  if (ordinal < 0 || ordinal >= kDevices) return kInvalidDevice;
  *device = ordinal;
  return kCuSuccess;
}

CuResult cuDevicePrimaryCtxRetain(CuContext* context, CuDevice device) {
  SIM_ENTER();
  if (!initialized) return Refuse(kNotInitialized, "cuDevicePrimaryCtxRetain: before cuInit");
  if (device < 0 || device >= kDevices) return kInvalidDevice;
  ++retained[device];
  Count("live.contexts");
  *context = reinterpret_cast<CuContext>(kFirstContext + device);
  return kCuSuccess;
}

CuResult cuDevicePrimaryCtxRelease_v2(CuDevice device) {
  Lock lock = EnterDriver();
  if (device < 0 || device >= kDevices || retained[device] == 0) {
    return Refuse(kInvalidContext, "cuDevicePrimaryCtxRelease: not retained");
  }
  --retained[device];
  Count("live.contexts", -1);
  return Injected(__func__).value_or(kCuSuccess);
}

CuResult cuCtxPushCurrent_v2(CuContext context) {
  push_failed = true;
  SIM_ENTER();
  push_failed = false;
  const uintptr_t device = reinterpret_cast<uintptr_t>(context) - kFirstContext;
  if (device >= kDevices || retained[device] == 0) {
    return Refuse(kInvalidContext, "cuCtxPushCurrent: not a retained context");
  }
  PushDevice(static_cast<int>(device));
  return kCuSuccess;
}

CuResult cuCtxPopCurrent_v2(CuContext* context) {
  Lock lock = EnterDriver();
  if (CuResult error = CheckContext(__func__)) return error;
  if (context) *context = reinterpret_cast<CuContext>(kFirstContext + *CurrentDevice());
  PopDevice();
  return Injected(__func__).value_or(kCuSuccess);
}

CuResult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  SIM_ENTER();
  if (CuResult error = CheckContext(__func__)) return error;
  if (least) *least = kLeastPriority;
  if (greatest) *greatest = kGreatestPriority;
  return kCuSuccess;
}

CuResult cuStreamCreateWithPriority(CuStream* stream, unsigned flags, int priority) {
  SIM_ENTER();
  if (CuResult error = CheckContext(__func__)) return error;
  if (flags != kCuStreamNonBlocking) Violation("a stream synchronises with the default stream");
  if (priority > kGreatestPriority) Count("low_priority_streams");
  *stream = Streams().Add(Stream::Create(*CurrentDevice()));
  return kCuSuccess;
}

CuResult cuStreamDestroy_v2(CuStream handle) {
  Lock lock = EnterDriver();
  auto* found = Streams().Find(handle, __func__);
  if (!found) return kInvalidHandle;
  const std::shared_ptr<Stream> stream = *found;
  if (!push_failed) CheckContext(__func__, stream->device());
  CheckNoGroupInProgress(__func__, *stream);
  Streams().Remove(handle);
  stream->Destroy(lock);
  return Injected(__func__).value_or(kCuSuccess);
}

CuResult cuStreamQuery(CuStream handle) {
  SIM_ENTER();
  std::shared_ptr<Stream> stream;
  if (CuResult error = FindStream(__func__, handle, stream)) return error;
  return Query(stream->Mark());
}

CuResult cuStreamWaitEvent(CuStream handle, CuEvent event_handle, unsigned flags) {
  SIM_ENTER();
  std::shared_ptr<Stream> stream;
  if (CuResult error = FindStream(__func__, handle, stream)) return error;
  const Event* event = Events().Find(event_handle, __func__);
  if (!event) return kInvalidHandle;
  if (flags != 0) return Refuse(kInvalidValue, "cuStreamWaitEvent: flags must be 0");
  if (!event->marker.stream) Violation("missing wait: the event has not been recorded yet");
  stream->Wait(lock, event->marker);
  return kCuSuccess;
}

CuResult cuEventCreate(CuEvent* event, unsigned) {
  SIM_ENTER();
  if (CuResult error = CheckContext(__func__)) return error;
  *event = Events().Add({*CurrentDevice(), {}});
  return kCuSuccess;
}

CuResult cuEventDestroy_v2(CuEvent handle) {
  Lock lock = EnterDriver();
  if (!Events().Find(handle, __func__)) return kInvalidHandle;
  Events().Remove(handle);
  return Injected(__func__).value_or(kCuSuccess);
}

CuResult cuEventRecord(CuEvent event_handle, CuStream handle) {
  SIM_ENTER();
  std::shared_ptr<Stream> stream;
  if (CuResult error = FindStream(__func__, handle, stream)) return error;
  CheckNoGroupInProgress(__func__, *stream);
  stream->Launch(lock, nullptr);
  Event* event = Events().Find(event_handle, __func__);
  if (!event) return kInvalidHandle;
  if (event->device != stream->device()) {
    return Refuse(kInvalidHandle, "cuEventRecord: the event is another device's");
  }
  event->marker = stream->Mark();
  return kCuSuccess;
}

CuResult cuEventQuery(CuEvent handle) {
  SIM_ENTER();
  const Event* event = Events().Find(handle, __func__);
  return event ? Query(event->marker) : kInvalidHandle;
}

CuResult cuMemAlloc_v2(CuPointer* address, size_t size) {
  SIM_ENTER();
  if (CuResult error = CheckContext(__func__)) return error;
  if (size == 0) return Refuse(kInvalidValue, "cuMemAlloc: zero bytes");
  *address = reinterpret_cast<CuPointer>(std::malloc(size));
  if (*address == 0) return kOutOfMemory;
  ledger::Allocate(*address, size, *CurrentDevice());
  return kCuSuccess;
}

CuResult cuMemFree_v2(CuPointer address) {
  Lock lock = EnterDriver();
  const std::optional<int> device = ledger::DeviceOf(address);
  if (!push_failed) CheckContext(__func__, device);
  if (!ledger::Free(address)) return kInvalidValue;
  Stream::SynchronizeDevice(lock, *device);
  std::free(reinterpret_cast<void*>(address));
  return Injected(__func__).value_or(kCuSuccess);
}

CuResult cuMemcpyAsync(CuPointer dst, CuPointer src, size_t size, CuStream stream) {
  SIM_ENTER();
  return Copy(lock, __func__, {dst, src, size, size, size, 1}, stream);
}

CuResult cuMemcpy2DAsync_v2(const CuCopy2D* copy, CuStream stream) {
  SIM_ENTER();
  for (const CuCopy2D::Side& side : {copy->src, copy->dst}) {
    if (side.memory_type != kCuMemoryUnified || side.pitch > kMaxPitch ||
        side.pitch < side.x_bytes + copy->width_bytes) {
      return Refuse(kInvalidValue, "cuMemcpy2DAsync: bad pitch or memory type");
    }
  }
  auto start = [](const CuCopy2D::Side& side) -> uintptr_t {
    return side.device + side.y * side.pitch + side.x_bytes;
  };
  const Rows rows{start(copy->dst), start(copy->src),  copy->dst.pitch,
                  copy->src.pitch,  copy->width_bytes, copy->height};
  return Copy(lock, __func__, rows, stream);
}

}  // namespace xhost::cuda
