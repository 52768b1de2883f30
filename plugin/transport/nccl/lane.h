// One stream, and the parcels that pass over it in order. With a communicator it moves bytes in one
// direction between two devices of different processes; without one it copies within the process.
#pragma once

#include <deque>
#include <list>
#include <thread>

#include "transport/nccl/packing.h"
#include "transport/transport.h"

namespace xhost::cuda {

// Each NCCL operation carries at most this much, on both ends, since neither knows whether the
// other must stage. Larger means fewer launches; smaller, less device memory per lane.
inline constexpr uint64_t kStagingBytes = 8 << 20;

// A parcel's share of one lane.
struct Task {
  std::shared_ptr<Parcel> parcel;
  std::vector<size_t> pieces;  // Of its payload.
  Parcel::Stage stage = Parcel::kNew;
  Failure failure;
  std::shared_ptr<Event> reached;  // Its dependencies are met.
  std::shared_ptr<Event> done;
  size_t next_piece = 0;
  uint64_t next_byte = 0;
  uint64_t supplied = 0;    // Of the parcel's bytes.
  std::vector<Mark> after;  // What the stream is yet to wait for.

  bool starved() const {
    return next_piece < pieces.size() &&
           parcel->payload.pieces()[pieces[next_piece]].start >= supplied;
  }
};

// It never blocks: Step does what can be done now. One thread at a time.
class Lane {
 public:
  Lane(Devices& devices, int device, Direction direction)
      : devices_(devices), device_(device), direction_(direction) {}
  ~Lane();

  int device() const { return device_; }
  // Lanes to other processes start once they have the communicator's id.
  void SetId(const NcclId& id) { id_ = id; }
  bool has_id() const { return id_.has_value(); }
  void Add(std::shared_ptr<Task> task);
  // For good. Its tasks fail at once, and finish when the stream has let go of their memory.
  void Abort(const Error& why);
  const Failure& failure() const { return failure_; }

  // Returns whether anything changed.
  bool Step(Time now);
  bool busy() const;

 private:
  enum State { kIdle, kJoining, kPriming, kReady, kAborting, kAborted };

  struct Operation {
    CuPointer data;
    uint64_t size;
  };
  // What goes on the stream at one time, in the order of these members.
  struct Batch {
    std::deque<Copy> before;
    std::vector<Operation> group;
    std::deque<Copy> after;
    uint64_t bytes = 0;
    bool last = false;
  };
  struct Checkpoint {
    std::shared_ptr<Event> event;
    std::shared_ptr<Task> task;
    size_t launches;
    uint64_t bytes;
  };

  Failure Advance(Time now);
  Failure Open();
  Result<bool> Settled(Time now);
  Failure Retire(Time now);
  Failure Launch(Time now);
  Failure Begin(Task& task);
  Batch PlanBatch(const std::shared_ptr<Task>& task) const;
  Failure LaunchGroup(const std::vector<Operation>& group);
  Failure AddCheckpoint(const std::shared_ptr<Task>& task, uint64_t bytes);
  void Raise(Task& task, Parcel::Stage stage);
  void StartAbort(Time now);
  void FinishAbort(Time now);

  Devices& devices_;
  const int device_;
  const Direction direction_;
  State state_ = kIdle;
  std::optional<NcclId> id_;
  Failure failure_;
  bool changed_ = false;

  std::shared_ptr<Context> context_;
  std::unique_ptr<Stream> stream_;
  std::unique_ptr<Memory> staging_;
  NcclComm comm_ = nullptr;
  bool settled_ = true;  // NCCL has finished the last call, so it launches nothing more.
  std::optional<Time> troubled_since_;

  std::list<std::shared_ptr<Task>> waiting_;  // Not fully launched.
  std::list<std::shared_ptr<Task>> running_;
  std::optional<Batch> batch_;
  std::deque<Checkpoint> checkpoints_;
  size_t unmarked_ = 0;  // Launches since the last checkpoint.
  size_t in_flight_ = 0;
  Time next_pulse_{};

  Time abort_by_{};
  bool push_failed_ = false;
  std::thread aborter_;
  std::atomic<bool> aborted_{false};
};

}  // namespace xhost::cuda
