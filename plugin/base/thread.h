#pragma once

#include <pthread.h>
#include <sched.h>
#include <signal.h>

#include <atomic>
#include <mutex>
#include <thread>
#include <utility>

namespace xhost {

// A named thread that leaves asynchronous signals to the application's threads.
template <class Body>
std::thread StartThread(const char* name, Body body) {
  std::thread thread([name, body = std::move(body)]() mutable {
    sigset_t blocked;
    sigfillset(&blocked);
    for (int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT}) sigdelset(&blocked, fault);
    pthread_sigmask(SIG_BLOCK, &blocked, nullptr);
    pthread_setname_np(pthread_self(), name);
    body();
  });
  // So that it has its name on return. Naming another thread needs /proc, so this one may fail.
  pthread_setname_np(thread.native_handle(), name);
  return thread;
}

inline int UsableCores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
  return static_cast<int>(std::thread::hardware_concurrency());
}

// Between two looks of a thread that spins. It leaves the core's other hardware thread more room.
inline void Relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

// A mutex whose holder can let others in. A plain one is unfair: a thread that unlocks and locks
// in a loop would keep everyone else out for a whole transfer.
class PoliteMutex {
 public:
  void lock() {
    if (mutex_.try_lock()) return;
    ++waiting_;
    mutex_.lock();
    --waiting_;
  }
  void unlock() { mutex_.unlock(); }

  // The caller holds the mutex. With `idle` it also offers its core to other threads.
  void LetOthersIn(bool idle) {
    if (!idle && waiting_ == 0) return;
    unlock();
    int tries = 0;
    do sched_yield();
    while (waiting_ > 0 && ++tries < 256);
    lock();
  }

 private:
  std::mutex mutex_;
  std::atomic<int> waiting_{0};
};

}  // namespace xhost
