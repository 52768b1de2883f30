#include "connect/line.h"

#include <sys/epoll.h>

#include "net/socket.h"
#include "transport/encrypted.h"
#include "transport/tcp.h"

namespace xhost {

Failure Line::OpenStream(const std::string* key, bool dialer) {
  stream = MakeTcpStream(std::move(socket));
  if (!key) return {};
  XHOST_ASSIGN(encrypted, Encrypt(std::move(stream), *key, dialer));
  stream = std::move(encrypted);
  return {};
}

bool Line::Say(std::span<const char> bytes, const Fd& passed) {
  if (!stream) return SendWithFd(socket, bytes, passed);
  iovec span{const_cast<char*>(bytes.data()), bytes.size()};
  return stream->Write({&span, 1}) == bytes.size();
}

Result<size_t> Line::Hear(std::span<char> into) {
  if (stream) {
    stream->OnEvents(EPOLLIN);
    iovec span{into.data(), into.size()};
    return stream->Read({&span, 1}, false);
  }
  ssize_t count = ReceiveWithFd(socket, into, memory);
  if (count > 0) return static_cast<size_t>(count);
  if (count < 0 && errno == EAGAIN) return size_t{0};
  return Error{JaxXhost_PeerFailed, "the connection closed"};
}

}  // namespace xhost
