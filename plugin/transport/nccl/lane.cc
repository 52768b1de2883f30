// A lane's life: joining its communicator, following its stream, and aborting.
#include "transport/nccl/lane.h"

namespace xhost::cuda {
namespace {

// When NCCL notices trouble, the control connection is usually about to say what really happened.
constexpr Duration kExplanationTime = 200ms;
constexpr Duration kPulseInterval = 5ms;

}  // namespace

bool Lane::busy() const {
  return !waiting_.empty() || !running_.empty() || (state_ == kIdle && join_) ||
         state_ == kJoining || state_ == kPriming || state_ == kAborting;
}

void Lane::Hear(const Word& word, Time now) {
  if (word.kind == Word::kMayFree) {
    OnMayFree(word.value, now);
  } else if (state_ == kOffering && word.kind == Word::kFreed) {
    Free(now);
  } else if (state_ == kOffering && word.kind == Word::kInUse) {
    state_ = kReady;
    last_used_ = now;
  } else if (state_ == kIdle && !join_ && word.kind == Word::kJoin) {
    // Without waiting for a call here, or a ring of first sends would wait in a circle.
    join_ = word;
  } else if (state_ == kIdle && !join_ && context_ && word.kind == Word::kWanted) {
    if (Failure failure = Invite()) Abort(SuggestStaging(*failure));
  }
}

void Lane::Add(std::shared_ptr<Task> task) {
  task->failure = failure_;
  if (failure_) return Raise(*task, Parcel::kFinished);
  waiting_.push_back(std::move(task));
}

void Lane::Raise(Task& task, Parcel::Stage stage) {
  changed_ |= task.stage < stage;
  if (task.stage < stage) task.stage = stage;
}

bool Lane::Step(Time now) {
  if (!busy()) return false;
  last_used_ = now;
  if (state_ == kAborting) {
    FinishAbort();
  } else if (Failure failure = Advance(now)) {
    bool never_worked = state_ < kReady && direction_ != Direction::kLocal;
    Abort(never_worked && failure->code == JaxXhost_System ? SuggestStaging(*failure) : *failure);
  }
  return std::exchange(changed_, false);
}

Failure Lane::Invite() {
  Context::Scope scope(*context_);
  XHOST_TRY(scope.failure);
  Word word{Word::kJoin, static_cast<uint64_t>(context_->settings().max_ctas)};
  XHOST_TRY(XHOST_NCCL(ncclGetUniqueId, &word.id));
  tell_(join_.emplace(word));
  return {};
}

Failure Lane::Advance(Time now) {
  if (!context_) {
    XHOST_ASSIGN(context, devices_.Get(device_));
    context_ = context;
    OnDevice(*context_).push_back(this);
  }
  if (state_ == kOffering || DeviceIsHeld(now)) return {};
  if (state_ == kIdle && !join_ && direction_ == Direction::kSend) XHOST_TRY(Invite());
  if (state_ == kIdle && !join_ && direction_ == Direction::kReceive) {
    if (std::exchange(must_ask_, false)) tell_({Word::kWanted});
    return {};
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
  if (!stream_) {
    XHOST_ASSIGN(stream, Stream::Create(context_));
    stream_ = std::move(stream);
  }
  XHOST_ASSIGN(staging, Memory::Allocate(context_, kStagingBytes));
  staging_ = std::move(staging);
  changed_ = true;
  state_ = direction_ == Direction::kLocal ? kReady : kJoining;
  if (state_ == kReady) return {};
  {
    std::lock_guard lock(comm_mutex_);
    comm_ =
        std::make_unique<Communicator>(context_, direction_ == Direction::kSend, communicators_);
  }
  return comm_->Join(join_->id, static_cast<int>(join_->value));
}

// Whether the communicator has finished its last call, and so has put its work on the stream.
Result<bool> Lane::Settled(Time now) {
  if (!comm_) return true;
  XHOST_ASSIGN(status, comm_->Status());
  if (Failure failure = CheckNccl(status, "an NCCL operation")) {
    if (!troubled_since_) troubled_since_ = now;
    if (now < *troubled_since_ + kExplanationTime) return false;
    return *failure;
  }
  troubled_since_.reset();
  return status == kNcclSuccess;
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

void Lane::Interrupt(const Error& why) {
  std::lock_guard lock(comm_mutex_);
  if (comm_) comm_->Abort(why);
}

void Lane::Abort(const Error& why, bool tell_peer) {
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
  Interrupt(why);
  peer_knows_ = !tell_peer || direction_ == Direction::kLocal;
}

void Lane::ReportFailure() {
  if (failure_ && !std::exchange(peer_knows_, true)) {
    tell_({.kind = Word::kAborted, .text = failure_->message});
  }
}

// The staging area stays until the lane is destroyed: freeing device memory waits for all kernels
// on the device, and another lane's may be waiting for its peer.
void Lane::FinishAbort() {
  Interrupt(*failure_);
  if (comm_ && !comm_->settled()) return;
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
