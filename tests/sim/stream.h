// Asynchronous streams, with vector clocks that say which work is ordered before which.
//
// Checks use the clocks and not the time at which work happened to run, so a missing wait is
// reported on every run, however the threads were scheduled.
#pragma once

#include <deque>
#include <memory>
#include <thread>

#include "state.h"

namespace sim {

// For each stream's id, how many of its operations are known to have ended.
using Clock = std::map<uint64_t, uint64_t>;

void Merge(Clock& into, const Clock& from);

// What the host has learnt from queries. All work launched from now on comes after it.
Clock& HostClock();

// Whether everything in `work` is ordered before `point`, or is known to the host to have ended.
bool Ordered(const Clock& work, const Clock& point = {});

// Whether everything in `work` has in fact run, whoever knows it.
bool HasRun(const Clock& work);

class Stream;

// A point on a stream, as an event captures it. The empty marker has always been passed.
struct Marker {
  std::shared_ptr<Stream> stream;
  uint64_t position = 0;
  Clock clock;

  bool Passed() const;
  void Await(Lock& lock) const;
};

class Stream : public std::enable_shared_from_this<Stream> {
 public:
  using Operation = std::function<void(Lock&)>;

  static std::shared_ptr<Stream> Create(int device);

  // Waits for what every stream of `device` holds now, as freeing device memory does.
  static void SynchronizeDevice(Lock& lock, int device);

  int device() const { return device_; }
  uint64_t id() const { return id_; }
  uint64_t launched() const { return launched_; }
  uint64_t ended() const { return ended_; }
  const Clock& clock() const { return clock_; }
  bool HasRoom(size_t operations = 1) const { return queue_.size() + operations <= kQueueDepth; }

  // Blocks while the queue is full, as a launch does.
  void Launch(Lock& lock, Operation operation);
  void Wait(Lock& lock, Marker marker);
  Marker Mark();

  // Work already launched still runs.
  void Destroy(Lock& lock);

  // NCCL groups that name this stream and whose communicator has not yet reported success.
  int groups_in_progress = 0;
  bool communicates = false;  // NCCL has launched on it.

 private:
  friend struct Marker;
  static constexpr size_t kQueueDepth = 1024;

  void Run();

  int device_ = 0;
  uint64_t id_ = 0;
  uint64_t launched_ = 0;
  uint64_t ended_ = 0;
  bool destroyed_ = false;
  Clock clock_;
  std::deque<Operation> queue_;
  std::condition_variable has_work_;
  std::condition_variable advanced_;
  std::thread thread_;
};

Registry<xhost::cuda::CuStream, std::shared_ptr<Stream>>& Streams();

}  // namespace sim
