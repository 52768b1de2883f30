// A pair of rings in nameless shared memory, with a Unix socket for wake-ups and for liveness.
#pragma once

#include <memory>

#include "base/fd.h"
#include "transport/stream.h"

namespace xhost {

// One process's mapping of the rings. The memory goes away with the last process that maps it.
class SharedRings {
 public:
  // Memory to pass to the peer. It is sealed, so neither end can make the other fault.
  static Result<Fd> Allocate();
  // The two ends of a connection differ in `dialer`.
  static Result<SharedRings> Map(const Fd& memory, bool dialer);

  // `socket` is connected to the process that maps the other end.
  std::unique_ptr<Stream> IntoStream(Fd socket) &&;

  struct Layout;

 private:
  struct Unmap {
    void operator()(Layout* layout) const;
  };
  class RingStream;

  std::unique_ptr<Layout, Unmap> layout_;
  bool dialer_ = false;
};

}  // namespace xhost
