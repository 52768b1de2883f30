// Putting a lane's tasks on its stream.
#include "transport/nccl/lane.h"

namespace xhost::cuda {
namespace {

// CUDA blocks the host when about a thousand launches are queued on a stream, and a blocked thread
// could not abort it. So no more than these are ever outstanding; the rest follow as they retire.
constexpr size_t kWindow = 512;
constexpr size_t kCheckpointEvery = kWindow / 4;
constexpr size_t kMaxGroup = 1024;
// Counting this many operations as a launch also keeps them within NCCL's own queue of work.
constexpr size_t kOperationsPerLaunch = 4;
constexpr uint64_t kAlignment = 256;

}  // namespace

// Takes chunks from the task until the group or the staging area is full.
Lane::Batch Lane::PlanBatch(const std::shared_ptr<Task>& task) const {
  Batch batch;
  const Parcel& parcel = *task->parcel;
  bool discards = parcel.payload.closed();
  uint64_t staged = 0;
  while (task->next_piece < task->pieces.size() && !task->starved() &&
         batch.group.size() < kMaxGroup && batch.before.size() < kMaxGroup) {
    size_t index = task->pieces[task->next_piece];
    const Region& region = parcel.payload.pieces()[index].region;
    uint64_t at = task->next_byte;
    uint64_t size = std::min(region.size() - at, kStagingBytes);
    CuPointer direct = discards ? 0 : ContiguousAt(region, at, size);

    if (direction_ == Direction::kLocal) {
      // In stream order, so each chunk may use all of the staging area.
      const Region& source = parcel.source.pieces()[index].region;
      CuPointer packed = direct ? direct : ContiguousAt(source, at, size);
      if (direct || !packed) {
        if (!packed) packed = staging_->get();
        PlanCopies(source, at, size, packed, false, batch.before);
      }
      if (!direct) PlanCopies(region, at, size, packed, true, batch.before);
    } else if (direct) {
      batch.group.push_back({direct, size});
    } else {
      if (staged + size > kStagingBytes) break;
      CuPointer packed = staging_->get() + staged;
      staged += (size + kAlignment - 1) / kAlignment * kAlignment;
      batch.group.push_back({packed, size});
      bool receives = direction_ == Direction::kReceive;
      if (!discards)
        PlanCopies(region, at, size, packed, receives, receives ? batch.after : batch.before);
    }
    batch.bytes += size;
    task->next_byte = at + size == region.size() ? 0 : at + size;
    task->next_piece += task->next_byte == 0;
  }
  batch.last = task->next_piece == task->pieces.size();
  return batch;
}

// The stream waits for the dependencies before any group opens.
Failure Lane::Begin(Task& task) {
  bool waits = false;
  for (const Mark& mark : std::exchange(task.after, {})) {
    if (mark.device != device_ && direction_ != Direction::kLocal) continue;
    XHOST_TRY(XHOST_CUDA(cuStreamWaitEvent, stream_->get(), mark.event->get(), 0));
    waits = true;
    ++unmarked_;
  }
  if (!waits) return {};
  XHOST_ASSIGN(reached, Event::Record(context_, stream_->get()));
  task.reached = reached;
  ++unmarked_;
  return {};
}

Failure Lane::LaunchGroup(const std::vector<Operation>& group) {
  unmarked_ += 1 + group.size() / kOperationsPerLaunch;
  return comm_->Launch(group, stream_->get());
}

Failure Lane::AddCheckpoint(const std::shared_ptr<Task>& task, uint64_t bytes) {
  XHOST_ASSIGN(event, Event::Record(context_, stream_->get()));
  in_flight_ += ++unmarked_;
  checkpoints_.push_back({event, task, std::exchange(unmarked_, 0), bytes});
  return {};
}

// Called only when the communicator is settled.
Failure Lane::Launch(Time now) {
  while (!waiting_.empty()) {
    std::shared_ptr<Task> task = waiting_.front();
    if (task->parcel->connect_only) {
      Raise(*task, Parcel::kFinished);
      waiting_.pop_front();
      continue;
    }
    if (in_flight_ >= kWindow) {
      for (const auto& held_up : waiting_) Raise(*held_up, Parcel::kEnqueued);
      return {};
    }
    if (!batch_ && task->starved()) return {};
    changed_ = true;
    if (!batch_) {
      XHOST_TRY(Begin(*task));
      batch_ = PlanBatch(task);
    }

    auto& copies = batch_->before.empty() && batch_->group.empty() ? batch_->after : batch_->before;
    if (!copies.empty()) {
      XHOST_TRY(copies.front().EnqueueSome(stream_->get()));
      if (copies.front().height == 0) copies.pop_front();
      if (++unmarked_ >= kCheckpointEvery) XHOST_TRY(AddCheckpoint(task, 0));
    } else if (!batch_->group.empty()) {
      XHOST_TRY(LaunchGroup(std::exchange(batch_->group, {})));
      XHOST_ASSIGN(settled, Settled(now));
      if (!settled) return {};
    } else {
      XHOST_TRY(AddCheckpoint(task, batch_->bytes));
      if (batch_->last) {
        task->done = checkpoints_.back().event;
        Raise(*task, Parcel::kLaunched);
        running_.splice(running_.end(), waiting_, waiting_.begin());
      }
      batch_.reset();
    }
  }
  return {};
}

}  // namespace xhost::cuda
