// An ordered, non-blocking pipe of bytes to one peer: what `shm` and `tcp` have in common.
#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/error.h"

namespace xhost {

// One thread at a time.
class Stream {
 public:
  struct Traits {
    const char* name;
    size_t read_ahead;    // Bytes to fetch at once when looking for the next frame.
    size_t shortest_run;  // Memory in shorter runs is better packed first.
    bool polled;          // Whether data shows without any event on fd().
  };

  virtual ~Stream() = default;
  virtual const Traits& traits() const = 0;

  // The most bytes that the next Read or Write should be asked for. 0 means: not now.
  virtual size_t Readable() = 0;
  virtual size_t Writable() = 0;
  // Both may move fewer bytes, or none. `bulk` says that the memory is too large for any cache.
  // Only Read fails, and only after all that the peer wrote: its last words explain its end.
  virtual Result<size_t> Read(std::span<const iovec> spans, bool bulk) = 0;
  virtual size_t Write(std::span<const iovec> spans) = 0;
  // Whether closing now would lose nothing that was written.
  virtual bool Delivered() = 0;

  // Watch fd() with edge-triggered epoll, and pass its events on.
  virtual int fd() const = 0;
  virtual void OnEvents(uint32_t events) = 0;
  // Asks for an event when there is something to read, or room if `to_write`. Returns false if
  // that is so already.
  virtual bool PrepareToSleep(bool to_write) = 0;
  virtual void Awake() {}
  // Asks for no event until this many bytes can be read; 0 lifts that. Returns whether it now holds
  // events back, so that only a timer would show a trickle.
  virtual bool Expect(size_t /*bytes*/) { return false; }
};

}  // namespace xhost
