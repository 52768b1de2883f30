#include "transport/nccl/hand_back.h"

#include <map>
#include <set>
#include <thread>

#include "base/text.h"
#include "transport/nccl/resources.h"

namespace xhost::cuda {
namespace {

using Marks = std::shared_ptr<const std::vector<Mark>>;

struct Expected {
  std::mutex mutex;
  std::map<void*, Marks> marks;
};

Expected& TheExpected() {
  static auto* expected = new Expected;  // Never destroyed: the driver may be gone by then.
  return *expected;
}

Result<std::set<Marks>> TakeMarks(const ffi::CallFrame& frame) {
  Expected& expected = TheExpected();
  std::lock_guard lock(expected.mutex);
  std::set<Marks> taken;
  Failure failure;
  for (int64_t i = 0; i < frame.args.size; ++i) {
    void* address = static_cast<ffi::Buffer*>(frame.args.values[i])->data;
    auto entry = expected.marks.extract(address);
    if (entry) taken.insert(entry.mapped());
    if (!entry || frame.rets.size != frame.args.size ||
        static_cast<ffi::Buffer*>(frame.rets.values[i])->data != address) {
      failure = Invalid(Cat("no transfer fills the buffer at ", address, ", or XLA has copied it"));
    }
  }
  if (failure) return *failure;
  return taken;
}

// XLA frees the arguments of a call that fails, so this must not give up while they are written.
// The event fires in the end, because a transfer that is stuck is aborted.
Failure WaitOnHost(const Event& event) {
  for (;; std::this_thread::sleep_for(100us)) {
    XHOST_ASSIGN(fired, event.Fired());
    if (fired) return {};
  }
}

// XLA has made the stream's context current. The events may belong to any.
Failure WaitOn(CuStream stream, const ffi::CallFrame& frame) {
  XHOST_ASSIGN(taken, TakeMarks(frame));
  for (const Marks& marks : taken) {
    for (const Mark& mark : *marks) {
      if (XHOST_CUDA(cuStreamWaitEvent, stream, mark.event->get(), 0)) {
        XHOST_TRY(WaitOnHost(*mark.event));
      }
    }
  }
  return {};
}

}  // namespace

void ExpectHandBack(std::span<void* const> addresses, std::vector<Mark> marks) {
  Marks shared = std::make_shared<const std::vector<Mark>>(std::move(marks));
  Expected& expected = TheExpected();
  std::lock_guard lock(expected.mutex);
  for (void* address : addresses) expected.marks[address] = shared;
}

ffi::Error* HandBack(ffi::CallFrame* frame) {
  if (frame->extension_start && frame->extension_start->type == ffi::kMetadataExtension) {
    ffi::Metadata& metadata =
        *reinterpret_cast<ffi::MetadataExtension*>(frame->extension_start)->metadata;
    metadata.api_version = {sizeof(ffi::Version), nullptr, ffi::kApiMajor, ffi::kApiMinor};
    metadata.traits = 0;
    return nullptr;
  }
  if (frame->stage != ffi::kExecuteStage) return nullptr;
  ffi::StreamGetArgs stream{sizeof stream, nullptr, frame->ctx, nullptr};
  if (ffi::Error* error = frame->api->Stream_Get(&stream)) return error;

  std::string message;
  try {
    Failure failure = WaitOn(static_cast<CuStream>(stream.stream), *frame);
    if (!failure) return nullptr;
    message = "jax_xhost cannot hand a result back: " + failure->message;
  } catch (const std::exception&) {
    message = "out of memory";
  }
  ffi::ErrorCreateArgs error{offsetof(ffi::ErrorCreateArgs, errc) + sizeof(int), nullptr,
                             message.c_str(), ffi::kFailedPrecondition};
  return frame->api->Error_Create(&error);
}

}  // namespace xhost::cuda
