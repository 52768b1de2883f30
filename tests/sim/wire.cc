#include "wire.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

namespace sim {
namespace {

constexpr size_t kEagerBytes = 16 << 10;
constexpr int kEagerSends = 8;
constexpr int kMaxRetryMs = 20;

struct Header {
  uint64_t size;
  uint64_t eager;
};

int NewSocket() { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0); }

bool HasHungUp(int socket) {
  pollfd entry{socket, POLLRDHUP, 0};
  return poll(&entry, 1, 0) > 0;
}

}  // namespace

Wire::Wire(std::string name, int rank)
    : name_(std::move(name)), rank_(rank), interrupted_(eventfd(0, EFD_CLOEXEC)) {}

Wire::~Wire() {
  Close();
  close(interrupted_);
}

bool Wire::Connect() {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  name_.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  const auto* generic = reinterpret_cast<const sockaddr*>(&address);

  if (rank_ == 0) {
    const int listener = NewSocket();
    bool ok = bind(listener, generic, sizeof address) == 0 && listen(listener, 2) == 0;
    for (int* socket : {&outgoing_, &incoming_}) {
      ok = ok && Await(listener, POLLIN) &&
           (*socket = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK)) >= 0;
    }
    close(listener);
    return ok;
  }
  for (int* socket : {&incoming_, &outgoing_}) {
    if ((*socket = NewSocket()) < 0) return false;
    for (int ms = 1; connect(*socket, generic, sizeof address) != 0; ++ms) {
      if (!Await(-1, 0, std::min(ms, kMaxRetryMs))) return false;
    }
  }
  return true;
}

bool Wire::Greet(bool sending, bool receiving) {
  char byte = 0;
  return (!sending || Write(outgoing_, &byte, 1)) && (!receiving || Write(incoming_, &byte, 1)) &&
         (!sending || Read(outgoing_, &byte, 1)) && (!receiving || Read(incoming_, &byte, 1));
}

Wire::Outcome Wire::Send(const void* data, size_t size, bool eager) {
  const Header header{size, eager && size <= kEagerBytes};
  for (++unanswered_sends_; unanswered_sends_ > (header.eager ? kEagerSends : 0);) {
    char posted;
    if (!Read(outgoing_, &posted, 1)) return Outcome::kBroken;
    --unanswered_sends_;
  }
  const bool ok = Write(outgoing_, &header, sizeof header) && Write(outgoing_, data, size);
  return ok ? Outcome::kDone : Outcome::kBroken;
}

Wire::Outcome Wire::Receive(void* data, size_t size) {
  const char posted = 0;
  Header header;
  if (!Write(incoming_, &posted, 1) || !Read(incoming_, &header, sizeof header) ||
      (header.eager && HasHungUp(incoming_))) {
    return Outcome::kBroken;
  }
  if (header.size != size) return header.size > size ? Outcome::kSentMore : Outcome::kSentLess;
  return Read(incoming_, data, size) ? Outcome::kDone : Outcome::kBroken;
}

void Wire::Interrupt() { eventfd_write(interrupted_, 1); }

void Wire::Close() {
  for (int* socket : {&outgoing_, &incoming_}) {
    if (*socket >= 0) close(*socket);
    *socket = -1;
  }
}

bool Wire::Await(int socket, short events, int timeout_ms) {
  pollfd entries[] = {{interrupted_, POLLIN, 0}, {socket, events, 0}};
  while (poll(entries, 2, timeout_ms) < 0) {
    if (errno != EINTR) return false;
  }
  return entries[0].revents == 0;
}

bool Wire::Write(int socket, const void* data, size_t size) {
  for (size_t done = 0; done < size;) {
    const auto count =
        send(socket, static_cast<const char*>(data) + done, size - done, MSG_NOSIGNAL);
    if (count > 0) {
      done += count;
    } else if (errno != EAGAIN || !Await(socket, POLLOUT)) {
      return false;
    }
  }
  return true;
}

bool Wire::Read(int socket, void* data, size_t size) {
  for (size_t done = 0; done < size;) {
    const auto count = recv(socket, static_cast<char*>(data) + done, size - done, 0);
    if (count > 0) {
      done += count;
    } else if (count == 0 || errno != EAGAIN || !Await(socket, POLLIN)) {
      return false;
    }
  }
  return true;
}

}  // namespace sim
