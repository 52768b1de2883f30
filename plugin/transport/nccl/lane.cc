// A lane's life: joining its communicator, following its stream, and aborting.
#include "transport/nccl/lane.h"

#include "base/thread.h"

namespace xhost::cuda {
namespace {

// When NCCL notices trouble, the control connection is usually about to say what really happened.
constexpr Duration kExplanationTime = 200ms;
// Launches take microseconds, unless NCCL's own queue is full.
constexpr Duration kSettlingTime = 200ms;
constexpr Duration kPulseInterval = 5ms;

}  // namespace

Lane::~Lane() {
  if (aborter_.joinable()) aborter_.join();
}

bool Lane::busy() const {
  return !waiting_.empty() || !running_.empty() || (state_ == kIdle && id_) ||
         (state_ != kIdle && state_ != kReady && state_ != kAborted);
}

void Lane::Add(std::shared_ptr<Task> task) {
  task->failure = failure_;
  if (failure_) return Raise(*task, Parcel::kFinished);
  waiting_.push_back(std::move(task));
}

void Lane::Raise(Task& task, Parcel::Stage stage) {
  changed_ |= task.stage < stage;
  task.stage = std::max(task.stage, stage);
}

bool Lane::Step(Time now) {
  if (!busy()) return false;
  if (state_ == kAborting) {
    FinishAbort(now);
  } else if (Failure failure = Advance(now)) {
    Abort(*failure);
  }
  return std::exchange(changed_, false);
}

Failure Lane::Advance(Time now) {
  if (state_ == kIdle && direction_ != Direction::kLocal && !id_) return {};
  if (!context_) {
    XHOST_ASSIGN(context, devices_.Get(device_));
    context_ = context;
  }
  Context::Scope scope(*context_);
  XHOST_TRY(scope.failure);
  if (state_ == kIdle) XHOST_TRY(Open());
  XHOST_ASSIGN(settled, Settled(now));
  if (troubled_since_) return {};  // An event that fires now proves nothing.
  XHOST_TRY(Retire(now));
  if (!settled || troubled_since_) return {};

  if (state_ == kJoining) {
    // The first operation connects the two ranks, and waits for both. Getting that over with now,
    // when the other end is known to be doing the same, keeps later launches from ever waiting.
    state_ = kPriming;
    changed_ = true;
    return LaunchGroup({{staging_->get(), 1}});
  }
  if (state_ == kPriming) {
    if (unmarked_) XHOST_TRY(AddCheckpoint(nullptr, 0));
    if (!checkpoints_.empty()) return {};
    state_ = kReady;
  }
  return Launch(now);
}

Failure Lane::Open() {
  XHOST_ASSIGN(stream, Stream::Create(context_));
  stream_ = std::move(stream);
  XHOST_ASSIGN(staging, Memory::Allocate(context_, kStagingBytes));
  staging_ = std::move(staging);
  changed_ = true;
  state_ = direction_ == Direction::kLocal ? kReady : kJoining;
  if (state_ == kReady) return {};
  NcclConfig config;
  int rank = direction_ == Direction::kSend ? 0 : 1;
  return XHOST_NCCL(ncclCommInitRankConfig, &comm_, 2, *id_, rank, &config);
}

// Whether the communicator has finished its last call, and so has put its work on the stream.
Result<bool> Lane::Settled(Time now) {
  if (!comm_) return true;
  NcclResult status = kNcclSuccess;
  XHOST_TRY(XHOST_NCCL(ncclCommGetAsyncError, comm_, &status));
  if (Failure failure = CheckNccl(status, "an NCCL operation")) {
    if (!troubled_since_) troubled_since_ = now;
    if (now < *troubled_since_ + kExplanationTime) return false;
    return *failure;
  }
  troubled_since_.reset();
  return settled_ = status == kNcclSuccess;
}

Failure Lane::Retire(Time now) {
  bool advanced = false;
  while (!checkpoints_.empty()) {
    XHOST_ASSIGN(fired, checkpoints_.front().event->Fired());
    if (!fired) break;
    // NCCL's kernels also end when they fail, so ask again now that the event has fired.
    if (auto settled = Settled(now); !settled) return settled.error();
    if (troubled_since_) return {};
    Checkpoint passed = std::move(checkpoints_.front());
    checkpoints_.pop_front();
    in_flight_ -= passed.launches;
    advanced = changed_ = true;
    if (!passed.task) continue;
    passed.task->parcel->moved += passed.bytes;
    if (passed.task->done == passed.event) {
      Raise(*passed.task, Parcel::kFinished);
      running_.pop_front();
    }
  }

  // A deadline starts when the stream reaches the operation, not while it waits for compute.
  if (!advanced && now < next_pulse_) return {};
  next_pulse_ = now + kPulseInterval;
  const auto& head = running_.empty() ? waiting_ : running_;
  if (!head.empty() && head.front()->reached) {
    XHOST_ASSIGN(reached, head.front()->reached->Fired());
    if (reached) head.front()->reached.reset();
    advanced = true;
  }
  for (const auto* tasks : {&running_, &waiting_}) {
    for (auto task = tasks->begin(); advanced && task != tasks->end(); ++task) {
      (*task)->parcel->pulse.Beat(now);
    }
  }
  return {};
}

void Lane::Abort(const Error& why) {
  if (failure_) return;
  failure_ = why;
  changed_ = true;
  bool launched = std::exchange(state_, kAborting) == kReady;
  batch_.reset();
  checkpoints_.clear();
  running_.splice(running_.end(), waiting_);
  for (const auto& task : running_) {
    task->failure = why;
    if (!launched) Raise(*task, Parcel::kFinished);
  }
  abort_by_ = Clock::now() + (launched ? kSettlingTime : 0ms);
  StartAbort(Clock::now());
}

// A launch that is in progress may put its kernel on the stream until ncclCommAbort returns, which
// can take long. So it gets a moment to end first; then an idle stream proves that all is over.
void Lane::StartAbort(Time now) {
  if (!comm_) return;
  if (!settled_) {
    NcclResult status = kNcclInProgress;
    Nccl().ncclCommGetAsyncError(comm_, &status);
    settled_ = status != kNcclInProgress;
    if (!settled_ && now < abort_by_) return;
  }
  // It ends our kernels at once, but returns only when it has freed its memory, which waits for
  // every kernel on the device. Nothing else calls NCCL on this communicator from here on.
  aborter_ = StartThread("xhost-abort", [this, comm = std::exchange(comm_, nullptr)] {
    Context::Scope scope(*context_);
    Nccl().ncclCommAbort(comm);
    aborted_ = true;
  });
}

// The staging area stays until the lane is destroyed: freeing device memory waits for all kernels
// on the device, and another lane's may be waiting for its peer.
void Lane::FinishAbort(Time now) {
  StartAbort(now);
  if (!aborted_ && !settled_) return;
  if (stream_) {
    Context::Scope scope(*context_);
    // One failure says nothing of the stream. A second means that the context is gone.
    if (scope.failure && !std::exchange(push_failed_, true)) return;
    Result<bool> idle = stream_->Idle();
    if (idle && !*idle) return;  // After an error, the stream runs nothing more either.
  }
  for (const auto& task : running_) Raise(*task, Parcel::kFinished);
  running_.clear();
  state_ = kAborted;
  changed_ = true;
}

}  // namespace xhost::cuda
