// Work for a thread that sleeps in poll(), posted by any other.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "base/fd.h"

namespace xhost {

class Inbox {
 public:
  explicit Inbox(Waker waker) : waker_(std::move(waker)) {}

  // Readable while there is something to run.
  int fd() const { return waker_.fd(); }

  // `task` may be move-only.
  template <class Task>
  void Post(Task task) {
    auto shared = std::make_shared<Task>(std::move(task));
    std::lock_guard lock(mutex_);
    tasks_.push_back([shared] { (*shared)(); });
    if (!pending_.exchange(true)) waker_.Wake();
  }

  // Runs the tasks in order, with no lock held. Returns whether there were any.
  bool RunAll() {
    if (!pending_) return false;
    std::vector<std::function<void()>> tasks;
    {
      std::lock_guard lock(mutex_);
      tasks.swap(tasks_);
      pending_ = false;
      waker_.Reset();
    }
    for (auto& task : tasks) task();
    return true;
  }

  // Drops the tasks without running them.
  void Clear() {
    std::vector<std::function<void()>> tasks;
    std::lock_guard lock(mutex_);
    tasks.swap(tasks_);
  }

  // Gives the descriptor back. Nobody may be polling it.
  void Close() {
    std::lock_guard lock(mutex_);
    waker_.Close();
  }

 private:
  Waker waker_;
  std::mutex mutex_;
  std::vector<std::function<void()>> tasks_;
  std::atomic<bool> pending_{false};
};

}  // namespace xhost
