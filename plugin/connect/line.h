// A connection whose handshake is under way, on either end.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "base/fd.h"
#include "transport/stream.h"

namespace xhost {

// It starts as a bare socket. A local one stays so, because it passes a descriptor.
struct Line {
  Fd socket;
  Fd memory;                       // The rings', to send or as received.
  std::unique_ptr<Stream> stream;  // Of TCP, once it has taken the socket over.

  int fd() const { return stream ? stream->fd() : socket.get(); }
  // With a key, the stream is TLS.
  Failure OpenStream(const std::string* key, bool dialer);
  // Whether Say may be called. Hear gets TLS that far.
  bool open() const { return !stream || stream->Writable(); }
  // A few bytes, which always fit into a new connection.
  bool Say(std::span<const char> bytes, const Fd& passed = {});
  // Whatever has arrived, which may be nothing.
  Result<size_t> Hear(std::span<char> into);
};

}  // namespace xhost
