// What the engine and the transports hand to each other.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/error.h"
#include "memory/payload.h"

namespace xhost {

namespace cuda {
class Event;
}

// A point on a CUDA stream.
struct Mark {
  int32_t device;  // Its index in this process.
  std::shared_ptr<cuda::Event> event;
};

enum class Direction { kSend, kReceive, kLocal };

// The bytes of one call between this process and one peer, in one direction. The engine fills it
// in and then only supplies sources; shared ownership lets a transport let go of it in its own
// time.
struct Parcel {
  // Only parcels in CUDA memory pass through the stages.
  enum Stage {
    kNew,
    kEnqueued,  // As much is on the streams as will be without the peer's help.
    kLaunched,  // All of it is, and `done` is set.
    kFinished,  // The streams have passed it.
  };

  uint64_t ticket = 0;  // Unique in this process.
  uint64_t id = 0;      // On the wire: the receiver's ticket.
  int peer = -1;
  Direction direction = Direction::kSend;
  std::string tag;
  Payload payload;  // For a local parcel, the destination...
  Payload source;   // ...and where it comes from.
  bool connect_only = false;
  std::vector<Mark> after;

  // From the transport.
  std::atomic<uint64_t> moved{0};
  std::atomic<uint64_t> confirmed{0};  // Of a receive: the bytes that the sender vouches for.
  std::atomic<Stage> stage{kNew};
  std::atomic<bool> failed{false};  // Set before the stage moves on.
  Pulse pulse;
  std::vector<Mark> done;

  // What a send or a copy reads.
  Payload& sources() { return direction == Direction::kLocal ? source : payload; }
  // The bytes that a send or a copy may have moved by now.
  uint64_t movable() { return std::min(sources().supplied(), payload.supplied()); }
  bool Passed(Stage wanted) const { return stage >= wanted && !failed; }
};

// How a transport's own threads reach the engine. These never block.
class TransportEvents {
 public:
  // The parcel has advanced, or has failed.
  virtual void ParcelChanged(uint64_t ticket, Failure failure = {}) = 0;
  // Passes bytes to the peer's NCCL transport.
  virtual void SendToPeer(int peer, std::string bytes) = 0;

 protected:
  ~TransportEvents() = default;
};

// Moves the bytes of parcels. It knows nothing of matching or deadlines.
class Transport {
 public:
  virtual ~Transport() = default;
  // It moves the bytes that have been supplied so far.
  virtual void Submit(std::shared_ptr<Parcel> parcel) = 0;
  // Those from `begin` on have been supplied since, and are ready at these marks.
  virtual void Extend(std::shared_ptr<Parcel> parcel, uint64_t begin, std::vector<Mark> after) = 0;
  // In host memory, closing the payload stops a parcel, so there is nothing more to do. In CUDA
  // memory the parcel goes on to kFinished as soon as its streams can be stopped.
  virtual void Abort(const std::shared_ptr<Parcel>&, const Error&) {}
};

// The transport for parcels in CUDA memory. It talks to its counterpart through the engines.
class DeviceTransport : public Transport {
 public:
  virtual Failure OnPeerBytes(int peer, std::string_view bytes) = 0;
  virtual void DropPeer(int peer, const Error& why) = 0;
  virtual int communicators() const { return 0; }
};

}  // namespace xhost
