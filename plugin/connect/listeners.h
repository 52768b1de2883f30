// The sockets on which this process can be reached, and the card that describes them.
#pragma once

#include "base/fd.h"
#include "connect/handshake.h"
#include "connect/options.h"

namespace xhost {

struct Listeners {
  static Result<Listeners> Open(const Options& options);

  Card card;
  std::string interface;
  Fd tcp;
  Fd local;            // Empty without shared memory,
  std::string no_shm;  // and why.
};

}  // namespace xhost
