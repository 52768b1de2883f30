#include "transport/tcp.h"

#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <string_view>

#include "net/address.h"

namespace xhost {
namespace {

// Per system call. More saves calls; less lets other peers and threads in sooner.
constexpr size_t kSocketSlice = 1 << 20;
// So few arrive in a packet or two, and there are no wake-ups to save.
constexpr size_t kFewBytes = 32 << 10;

constexpr Stream::Traits kSocketTraits{
    .name = "tcp", .read_ahead = 32 << 10, .shortest_run = 1024, .polled = false};

size_t Total(std::span<const iovec> spans) {
  size_t total = 0;
  for (const iovec& span : spans) total += span.iov_len;
  return total;
}

msghdr Message(std::span<const iovec> spans) {
  msghdr message{};
  message.msg_iov = const_cast<iovec*>(spans.data());
  message.msg_iovlen = spans.size();
  return message;
}

bool StaysOnThisHost(int socket) {
  Address here, there;
  return getsockname(socket, here.get(), &here.size) == 0 &&
         getpeername(socket, there.get(), &there.size) == 0 && here.host() == there.host();
}

class TcpStream final : public Stream {
 public:
  explicit TcpStream(Fd socket) : socket_(std::move(socket)) {
    int on = 1;
    setsockopt(fd(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    // Loopback has no congestion, and an algorithm that paces (BBR) only costs timers there. On a
    // real network the administrator's choice stands.
    if (StaysOnThisHost(fd())) {
      constexpr std::string_view kPlain = "reno";
      setsockopt(fd(), IPPROTO_TCP, TCP_CONGESTION, kPlain.data(), kPlain.size());
    }
  }

  const Traits& traits() const override { return kSocketTraits; }
  size_t Readable() override { return readable_ ? kSocketSlice : 0; }
  size_t Writable() override { return writable_ && !broken_ ? kSocketSlice : 0; }

  Result<size_t> Read(std::span<const iovec> spans, bool) override {
    Expect(0);
    msghdr message = Message(spans);
    ssize_t count = recvmsg(fd(), &message, 0);
    if (count == 0) return Error{JaxXhost_PeerFailed, "the connection closed"};
    if (count < 0) {
      if (errno != EAGAIN && errno != EINTR) return SystemError("the connection broke");
      readable_ = errno == EINTR;
      return size_t{0};
    }
    // A short read has emptied the socket. Its end, though, raises no second event.
    readable_ = ending_ || static_cast<size_t>(count) == Total(spans);
    return static_cast<size_t>(count);
  }

  size_t Write(std::span<const iovec> spans) override {
    msghdr message = Message(spans);
    ssize_t count = sendmsg(fd(), &message, MSG_NOSIGNAL);
    if (count >= 0) return count;
    if (errno == EAGAIN) {
      writable_ = false;
    } else if (errno != EINTR) {
      shutdown(fd(), SHUT_RDWR);  // So that Read finds an end.
      broken_ = ending_ = readable_ = true;
    }
    return 0;
  }

  bool Delivered() override {
    int unacknowledged = 0;
    return broken_ || ioctl(fd(), SIOCOUTQ, &unacknowledged) != 0 || unacknowledged == 0;
  }

  int fd() const override { return socket_.get(); }

  void OnEvents(uint32_t events) override {
    ending_ |= (events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR)) != 0;
    readable_ |= ending_ || (events & EPOLLIN);
    writable_ |= (events & EPOLLOUT) != 0;
  }

  bool PrepareToSleep(bool to_write) override { return !Readable() && !(to_write && Writable()); }

  bool Expect(size_t bytes) override {
    int mark = bytes < kFewBytes ? 1 : static_cast<int>(std::min(bytes, kSocketSlice / 2));
    if (mark != mark_ && setsockopt(fd(), SOL_SOCKET, SO_RCVLOWAT, &mark, sizeof mark) == 0) {
      readable_ |= mark < mark_;
      mark_ = mark;
    }
    return mark_ > 1;
  }

 private:
  Fd socket_;
  int mark_ = 1;
  bool readable_ = true;
  bool writable_ = true;
  bool ending_ = false;
  bool broken_ = false;
};

}  // namespace

std::unique_ptr<Stream> MakeTcpStream(Fd socket) {
  return std::make_unique<TcpStream>(std::move(socket));
}

}  // namespace xhost
