#include "transport/nccl/communicator.h"

#include <future>

#include "base/text.h"
#include "base/thread.h"

namespace xhost::cuda {
namespace {

// Launches take microseconds, unless NCCL's own queue is full.
constexpr Duration kSettlingTime = 200ms;

}  // namespace

Communicator::~Communicator() {
  Abort({JaxXhost_Cancelled, "the communicator is no longer needed"});
  if (aborter_.joinable()) aborter_.join();
}

Failure Communicator::Aborted() {
  std::lock_guard lock(aborting_);
  return why_;
}

Failure Communicator::Join(const NcclId& id, int max_ctas) {
  std::lock_guard lock(calling_);
  XHOST_TRY(StartAborter());
  XHOST_TRY(Aborted());
  NcclConfig config{.max_ctas = max_ctas};
  Failure failure = XHOST_NCCL(ncclCommInitRankConfig, &comm_, 2, id, sends_ ? 0 : 1, &config);
  if (comm_) ++alive_;
  return failure;
}

Failure Communicator::Launch(std::span<const Operation> group, CuStream stream) {
  std::lock_guard lock(calling_);
  XHOST_TRY(Aborted());
  XHOST_TRY(XHOST_NCCL(ncclGroupStart));
  settled_ = false;
  operations_ += group.size();
  Failure failure;
  for (auto operation = group.begin(); operation != group.end() && !failure; ++operation) {
    void* data = reinterpret_cast<void*>(operation->data);
    failure = sends_ ? XHOST_NCCL(ncclSend, data, operation->size, kNcclUint8, 1, comm_, stream)
                     : XHOST_NCCL(ncclRecv, data, operation->size, kNcclUint8, 0, comm_, stream);
  }
  Failure ended = XHOST_NCCL(ncclGroupEnd);  // Also after a failure: the group is the thread's.
  return failure ? failure : ended;
}

Result<NcclResult> Communicator::Status() {
  std::lock_guard lock(calling_);
  XHOST_TRY(Aborted());
  NcclResult status = kNcclSuccess;
  XHOST_TRY(XHOST_NCCL(ncclCommGetAsyncError, comm_, &status));
  if (status != kNcclInProgress) settled_ = true;
  return status;
}

void Communicator::Abort(const Error& why, std::unique_ptr<Memory> spare) {
  std::lock_guard lock(aborting_);
  if (why_) return;
  why_ = why;
  spare_ = std::move(spare);
  abort_requested_.notify_one();
}

// NCCL must be aborted on a thread that has our context: on any other it selects device 0, and so
// makes a context there, of some 500 MiB. Making ours current is a CUDA call, which may block by
// the time that an abort is needed, so the thread does that now.
Failure Communicator::StartAborter() {
  std::promise<Failure> promise;
  std::future<Failure> has_context = promise.get_future();
  try {
    aborter_ = StartThread("xhost-abort", [this, promise = std::move(promise)]() mutable {
      {
        Context::Scope scope(*context_);
        promise.set_value(scope.failure);
        AwaitAbort();
        Free();
      }
      freed_ = true;
    });
  } catch (const std::system_error& error) {
    return Error{JaxXhost_System, Cat("cannot start a thread for NCCL: ", error.what())};
  }
  return has_context.get();
}

void Communicator::AwaitAbort() {
  std::unique_lock lock(aborting_);
  abort_requested_.wait(lock, [this] { return why_.has_value(); });
}

void Communicator::Free() {
  std::unique_lock lock(calling_);
  NcclComm comm = std::exchange(comm_, nullptr);
  bool carried_data = operations_ > 1;  // The first operation only connects.
  lock.unlock();
  if (comm) {
    // A launch that is in progress may put its kernel on the stream until ncclCommAbort returns,
    // which can take long. So it gets a moment to end first; then an idle stream proves all over.
    for (Time end = Clock::now() + kSettlingTime;
         carried_data && !settled_ && Clock::now() < end;) {
      NcclResult status = kNcclInProgress;
      Nccl().ncclCommGetAsyncError(comm, &status);
      settled_ = status != kNcclInProgress;
      if (!settled_) std::this_thread::sleep_for(100us);
    }
    // It ends our kernels at once, but returns only when it has freed its memory, which waits for
    // every kernel on the device.
    Nccl().ncclCommAbort(comm);
    --alive_;
  }
  settled_ = true;
  spare_.reset();
}

}  // namespace xhost::cuda
