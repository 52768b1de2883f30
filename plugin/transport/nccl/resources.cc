#include "transport/nccl/resources.h"

#include "base/text.h"

namespace xhost::cuda {
namespace {

// Past this many calls with unfinished dependencies, some share a stream and wait needlessly.
constexpr size_t kMaxDependencyStreams = 64;

Result<bool> Readiness(CuResult result, const char* call) {
  if (result == kCuNotReady) return false;
  XHOST_TRY(CheckCuda(result, call));
  return true;
}

}  // namespace

Context::Scope::Scope(const Context& context)
    : failure(XHOST_CUDA(cuCtxPushCurrent_v2, context.context_)) {}

Context::Scope::~Scope() {
  CuContext popped;
  if (!failure) Driver().cuCtxPopCurrent_v2(&popped);
}

Result<std::shared_ptr<Context>> Context::Retain(int ordinal) {
  if (auto loaded = Load(); !loaded) return loaded.error();
  XHOST_ASSIGN(settings, ReadSettings());
  CuDevice device;
  CuContext context;
  XHOST_TRY(XHOST_CUDA(cuDeviceGet, &device, ordinal));
  XHOST_TRY(XHOST_CUDA(cuDevicePrimaryCtxRetain, &context, device));
  return std::make_shared<Context>(device, context, settings);
}

Context::~Context() {
  if (!spare_events_.empty()) {
    Scope scope(*this);
    for (CuEvent event : spare_events_) Driver().cuEventDestroy_v2(event);
  }
  Driver().cuDevicePrimaryCtxRelease_v2(device_);
}

Event::~Event() {
  std::lock_guard lock(context_->mutex_);
  if (handle_) context_->spare_events_.push_back(handle_);
}

Result<std::shared_ptr<Event>> Event::Record(std::shared_ptr<Context> context, CuStream stream) {
  auto event = std::make_shared<Event>(context);
  if (std::lock_guard lock(context->mutex_); !context->spare_events_.empty()) {
    event->handle_ = context->spare_events_.back();
    context->spare_events_.pop_back();
  }
  if (!event->handle_) XHOST_TRY(XHOST_CUDA(cuEventCreate, &event->handle_, kCuEventDisableTiming));
  XHOST_TRY(XHOST_CUDA(cuEventRecord, event->handle_, stream));
  return event;
}

Result<bool> Event::Fired() const {
  return Readiness(Driver().cuEventQuery(handle_), "cuEventQuery");
}

Result<std::unique_ptr<Stream>> Stream::Create(std::shared_ptr<Context> context) {
  auto stream = std::make_unique<Stream>(std::move(context));
  int least, greatest;
  XHOST_TRY(XHOST_CUDA(cuCtxGetStreamPriorityRange, &least, &greatest));
  XHOST_TRY(
      XHOST_CUDA(cuStreamCreateWithPriority, &stream->handle_, kCuStreamNonBlocking, greatest));
  return stream;
}

Result<bool> Stream::Idle() const {
  return Readiness(Driver().cuStreamQuery(handle_), "cuStreamQuery");
}

Result<std::unique_ptr<Memory>> Memory::Allocate(std::shared_ptr<Context> context, size_t bytes) {
  auto memory = std::make_unique<Memory>(std::move(context));
  XHOST_TRY(XHOST_CUDA(cuMemAlloc_v2, &memory->handle_, bytes));
  return memory;
}

Result<std::shared_ptr<Context>> Devices::Get(int index) {
  if (index < 0 || static_cast<size_t>(index) >= size()) {
    return Invalid(Cat("this process has no CUDA device ", index));
  }
  std::lock_guard lock(mutex_);
  if (!devices_[index].context) {
    XHOST_ASSIGN(context, Context::Retain(ordinals_[index]));
    devices_[index].context = context;
  }
  return devices_[index].context;
}

Result<CuStream> Devices::IdleStream(int index) {
  XHOST_ASSIGN(context, Get(index));
  Context::Scope scope(*context);
  XHOST_TRY(scope.failure);
  std::lock_guard lock(mutex_);
  auto& [unused, streams, next] = devices_[index];
  // In rotation, and never the last one handed out, which its taker may not have used yet.
  for (size_t tried = 1; tried < streams.size(); ++tried) {
    size_t candidate = (next + tried) % streams.size();
    XHOST_ASSIGN(idle, streams[candidate]->Idle());
    if (idle) return streams[next = candidate]->get();
  }
  if (streams.size() == kMaxDependencyStreams)
    return streams[next = (next + 1) % streams.size()]->get();
  XHOST_ASSIGN(stream, Stream::Create(context));
  next = streams.size();
  return streams.emplace_back(std::move(stream))->get();
}

Result<std::shared_ptr<Event>> Devices::Record(int index, CuStream stream) {
  XHOST_ASSIGN(context, Get(index));
  Context::Scope scope(*context);
  XHOST_TRY(scope.failure);
  return Event::Record(context, stream);
}

void Devices::Clear() {
  std::lock_guard lock(mutex_);
  for (Device& device : devices_) device = {};
}

}  // namespace xhost::cuda
