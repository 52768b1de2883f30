// One stream, and the parcels that pass over it in order. With a communicator it moves bytes in one
// direction between two devices of different processes; without one it copies within the process.
#pragma once

#include <deque>
#include <list>

#include "transport/nccl/communicator.h"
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
  std::atomic<Parcel::Stage> stage{Parcel::kNew};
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

// What the two ends of a lane tell each other.
struct Word {
  enum Kind : uint32_t {
    kJoin,     // From the sender. `value` is the most CTAs, which NCCL needs equal on both ends.
    kAborted,  // With the reason.
    kMayFree,  // The communicator is idle here, after `value` operations.
    kFreed,    // The two answers to that. Questions that cross answer each other.
    kInUse,
    kWanted,  // From the receiver: a call waits for a lane that was freed.
  };
  Kind kind;
  uint64_t value = 0;
  NcclId id{};
  std::string text;
};

// Step does what can be done now, and never waits for a peer. A process's lanes look at each other,
// so everything but Interrupt needs `Lane::mutex`.
class Lane {
 public:
  // It also has launches on one device come from one thread at a time, across sessions.
  static inline std::mutex mutex;

  Lane(Devices& devices, int device, Direction direction, std::atomic<int>& communicators,
       std::function<void(const Word&)> tell)
      : devices_(devices),
        device_(device),
        direction_(direction),
        communicators_(communicators),
        tell_(std::move(tell)) {}

  void Hear(const Word& word, Time now);
  void Add(std::shared_ptr<Task> task);
  // For good. Its tasks fail at once, and finish when the stream has let go of their memory.
  void Abort(const Error& why, bool tell_peer = true);
  // Ends its kernels, from any thread, even if the lane's own is blocked. Abort must follow.
  void Interrupt(const Error& why);
  // Tells the peer, once. Our own calls are to hear first, or its answer could be their error.
  void ReportFailure();

  // Returns whether anything changed.
  bool Step(Time now);
  bool busy() const;
  // Offers to free the communicator if it is due. Returns when to call it again.
  Time Tidy(Time now);
  // Before it is destroyed, which blocks and so is done without the mutex.
  void Leave();

 private:
  enum State { kIdle, kJoining, kPriming, kReady, kOffering, kAborting, kAborted };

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
  Failure Invite();
  Failure Open();
  Result<bool> Settled(Time now);
  Failure Retire(Time now);
  Failure Launch(Time now);
  Failure Begin(Task& task);
  Batch PlanBatch(const std::shared_ptr<Task>& task) const;
  Failure LaunchGroup(const std::vector<Operation>& group);
  Failure AddCheckpoint(const std::shared_ptr<Task>& task, uint64_t bytes);
  void Raise(Task& task, Parcel::Stage stage);
  void FinishAbort();

  static std::list<Lane*>& OnDevice(const Context& context);
  bool freeing() const { return old_comm_ && !old_comm_->freed(); }
  bool DeviceIsQuiet() const;
  bool DeviceIsHeld(Time now) const;
  void OnMayFree(uint64_t operations, Time now);
  void Free(Time now);

  Devices& devices_;
  const int device_;
  const Direction direction_;
  std::atomic<int>& communicators_;
  const std::function<void(const Word&)> tell_;
  State state_ = kIdle;
  std::optional<Word> join_;
  Failure failure_;
  bool peer_knows_ = false;  // Of the failure.
  bool changed_ = false;

  std::shared_ptr<Context> context_;
  std::unique_ptr<Stream> stream_;
  std::unique_ptr<Memory> staging_;
  std::mutex comm_mutex_;  // Held to change `comm_`, and for other threads to use it.
  std::unique_ptr<Communicator> comm_;
  std::optional<Time> troubled_since_;

  std::list<std::shared_ptr<Task>> waiting_;  // Not fully launched.
  std::list<std::shared_ptr<Task>> running_;
  std::optional<Batch> batch_;
  std::deque<Checkpoint> checkpoints_;
  size_t unmarked_ = 0;  // Launches since the last checkpoint.
  size_t in_flight_ = 0;
  Time next_pulse_{};

  bool push_failed_ = false;

  Time last_used_{};
  Time next_tidy_{};
  Time holds_device_until_{};
  bool must_ask_ = false;  // Before the sender invites it again.
  std::unique_ptr<Communicator> old_comm_;
};

}  // namespace xhost::cuda
