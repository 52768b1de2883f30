#include "net/socket.h"

#include <unistd.h>

#include <cstring>

namespace xhost {
namespace {

Fd NewSocket(int family) {
  return Fd::Open([&] { return socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
}

struct MessageWithFd {
  MessageWithFd(void* data, size_t size) : bytes{data, size} {
    header.msg_iov = &bytes;
    header.msg_iovlen = 1;
    header.msg_control = control;
    header.msg_controllen = sizeof control;
  }
  iovec bytes;
  msghdr header{};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
};

}  // namespace

Result<Fd> Listen(Address& address) {
  Fd listener = NewSocket(address.family());
  if (!listener || bind(listener.get(), address.get(), address.size) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0 ||
      getsockname(listener.get(), address.get(), &address.size) != 0) {
    int error = errno;
    return SystemError("cannot listen on " + address.ToString(), error);
  }
  return listener;
}

Fd Dial(const Address& address) {
  Fd socket = NewSocket(address.family());
  if (socket && connect(socket.get(), address.get(), address.size) != 0 && errno != EINPROGRESS) {
    return {};
  }
  return socket;
}

int DialResult(const Fd& socket) {
  int error = 0;
  socklen_t size = sizeof error;
  return getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &size) == 0 ? error : errno;
}

Fd Accept(const Fd& listener) {
  return Fd::Open(
      [&] { return accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
}

bool SendWithFd(const Fd& socket, std::span<const char> bytes, const Fd& passed) {
  MessageWithFd message(const_cast<char*>(bytes.data()), bytes.size());
  if (passed) {
    cmsghdr* control = CMSG_FIRSTHDR(&message.header);
    control->cmsg_level = SOL_SOCKET;
    control->cmsg_type = SCM_RIGHTS;
    control->cmsg_len = CMSG_LEN(sizeof(int));
    int fd = passed.get();
    std::memcpy(CMSG_DATA(control), &fd, sizeof fd);
  } else {
    message.header.msg_controllen = 0;
  }
  return sendmsg(socket.get(), &message.header, MSG_NOSIGNAL) == std::ssize(bytes);
}

ssize_t ReceiveWithFd(const Fd& socket, std::span<char> bytes, Fd& passed) {
  MessageWithFd message(bytes.data(), bytes.size());
  ssize_t count = -1;
  Fd first = Fd::Open([&] {
    count = recvmsg(socket.get(), &message.header, MSG_CMSG_CLOEXEC);
    cmsghdr* control = count < 0 ? nullptr : CMSG_FIRSTHDR(&message.header);
    if (!control || control->cmsg_level != SOL_SOCKET || control->cmsg_type != SCM_RIGHTS)
      return -1;
    int kept = -1;
    for (size_t at = 0; CMSG_LEN(at + sizeof(int)) <= control->cmsg_len; at += sizeof(int)) {
      int fd;
      std::memcpy(&fd, CMSG_DATA(control) + at, sizeof fd);
      if (kept < 0) {
        kept = fd;
      } else {
        close(fd);
      }
    }
    return kept;
  });
  if (!passed) passed = std::move(first);
  return count;
}

}  // namespace xhost
