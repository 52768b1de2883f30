#pragma once

#include <memory>

#include "base/fd.h"
#include "transport/stream.h"

namespace xhost {

// Takes a connected, non-blocking socket.
std::unique_ptr<Stream> MakeTcpStream(Fd socket);

}  // namespace xhost
