#include "net/socket.h"

#include <netinet/tcp.h>
#include <unistd.h>

#include <cstring>

namespace xhost {
namespace {

Fd NewSocket(int family) {
  return Fd::Open([&] { return socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
}

// Repeats of an unanswered SYN, after 1 and 3 s. More outlast worse congestion; fewer move on to
// the next address sooner.
constexpr int kSynRetries = 2;

void SetOption(const Fd& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof value);
}

// One of the two applies. With it the kernel queues ICMP errors, and makes each of them fatal.
void KeepIcmpErrors(const Fd& socket, bool keep) {
  SetOption(socket, IPPROTO_IP, IP_RECVERR, keep);
  SetOption(socket, IPPROTO_IPV6, IPV6_RECVERR, keep);
}

// On failure errno says why.
Fd TryListen(Address& address) {
  Fd listener = NewSocket(address.family());
  if (!listener) return {};
  // A fixed port would otherwise stay taken for a minute after its last connection.
  if (address.family() != AF_UNIX && address.port()) {
    SetOption(listener, SOL_SOCKET, SO_REUSEADDR, 1);
  }
  if (bind(listener.get(), address.get(), address.size) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0 ||
      getsockname(listener.get(), address.get(), &address.size) != 0) {
    return {};
  }
  return listener;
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
  if (Fd listener = TryListen(address)) return listener;
  int error = errno;
  return SystemError("cannot listen on " + address.ToString(), error);
}

Result<Fd> Listen(Address& address, std::span<const uint16_t> ports) {
  int error = EINVAL;
  for (uint16_t port : ports) {
    address.set_port(port);
    if (Fd listener = TryListen(address)) return listener;
    error = errno;
  }
  return SystemError("cannot listen on any listed port of " + address.host(), error);
}

Fd Dial(const Address& address) {
  Fd socket = NewSocket(address.family());
  if (!socket) return {};
  if (address.family() != AF_UNIX) {
    SetOption(socket, IPPROTO_TCP, TCP_SYNCNT, kSynRetries);
    KeepIcmpErrors(socket, true);
  }
  if (connect(socket.get(), address.get(), address.size) != 0 && errno != EINPROGRESS) return {};
  return socket;
}

int DialResult(const Fd& socket) {
  int error = 0;
  socklen_t size = sizeof error;
  if (getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &size) != 0) return errno;
  msghdr icmp{};
  if (error == ECONNREFUSED && recvmsg(socket.get(), &icmp, MSG_ERRQUEUE) >= 0) return EACCES;
  KeepIcmpErrors(socket, false);
  return error;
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
