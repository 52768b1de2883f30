// File descriptors that close themselves, and that a forked child does not keep.
#pragma once

#include <functional>
#include <utility>

#include "base/error.h"

namespace xhost {

// A child that kept our sockets open would hide this process's death from its peers, so every Fd
// is closed in the child of a fork.
class Fd {
 public:
  Fd() = default;
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd();

  // Owns what `open` returns; no fork can come in between. On failure errno is left as it was set.
  static Fd Open(const std::function<int()>& open);

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

// Grows by one in the child of each fork. Objects from an earlier generation have lost their
// threads and descriptors, and must be neither used nor destroyed.
int ForkGeneration();

// Wakes a thread that sleeps in poll().
class Waker {
 public:
  static Result<Waker> Create();
  void Wake() const;
  void Reset() const;
  // Gives the descriptor back. Waking does nothing from then on.
  void Close() { fd_ = {}; }
  int fd() const { return fd_.get(); }

 private:
  explicit Waker(Fd fd) : fd_(std::move(fd)) {}
  Fd fd_;
};

}  // namespace xhost
