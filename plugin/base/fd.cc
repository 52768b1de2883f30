#include "base/fd.h"

#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <atomic>
#include <mutex>
#include <unordered_set>

namespace xhost {
namespace {

struct Registry {
  std::mutex mutex;
  std::unordered_set<int> open;
  std::atomic<int> generation{0};
};

Registry& TheRegistry() {
  // Never destroyed: descriptors may close during static destruction.
  static Registry* registry = [] {
    pthread_atfork([] { TheRegistry().mutex.lock(); }, [] { TheRegistry().mutex.unlock(); },
                   [] {
                     Registry& inherited = TheRegistry();
                     for (int fd : inherited.open) close(fd);
                     inherited.open.clear();
                     ++inherited.generation;
                     inherited.mutex.unlock();
                   });
    return new Registry;
  }();
  return *registry;
}

}  // namespace

Fd Fd::Open(const std::function<int()>& open) {
  Registry& registry = TheRegistry();
  std::lock_guard lock(registry.mutex);
  Fd result;
  result.fd_ = open();
  if (result) registry.open.insert(result.fd_);
  return result;
}

Fd::~Fd() {
  if (fd_ < 0) return;
  int saved = errno;
  Registry& registry = TheRegistry();
  std::lock_guard lock(registry.mutex);
  if (registry.open.erase(fd_)) close(fd_);
  errno = saved;
}

int ForkGeneration() { return TheRegistry().generation.load(std::memory_order_relaxed); }

Result<Waker> Waker::Create() {
  Fd fd = Fd::Open([] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); });
  if (!fd) return SystemError("eventfd");
  return Waker(std::move(fd));
}

void Waker::Wake() const { eventfd_write(fd(), 1); }

void Waker::Reset() const {
  eventfd_t count;
  eventfd_read(fd(), &count);
}

}  // namespace xhost
