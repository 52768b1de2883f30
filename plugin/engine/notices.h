// What the engine has to tell its client. The client fetches it on a thread of its own, so that
// no engine thread ever runs the client's code.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <string>
#include <utility>

#include "base/clock.h"
#include "jax_xhost/extension.h"

namespace xhost {

struct Notice {
  JaxXhost_NoticeKind kind = JaxXhost_NoticeClosed;
  int peer = -1;
  std::string text;
};

class Notices {
 public:
  explicit Notices(bool wanted) : wanted_(wanted) {}

  // False if the client has fallen too far behind; the notice is then lost.
  bool Post(Notice notice) {
    constexpr size_t kMaxBacklogBytes = 256 << 20;
    std::lock_guard lock(mutex_);
    if (!wanted_) return true;
    if (bytes_ >= kMaxBacklogBytes) return false;
    if (notice.kind != JaxXhost_NoticeNote) changed_.notify_all();
    if (queue_.empty()) waiting_since_ = Clock::now();
    bytes_ += sizeof notice + notice.text.size();
    queue_.push_back(std::move(notice));
    return true;
  }

  // Notes and reports wake nobody by themselves: a caller that is driving will fetch them sooner.
  void Announce(bool reports) {
    std::lock_guard lock(mutex_);
    reports_ |= reports;
    if (Ready()) changed_.notify_all();
  }

  // For when callers keep the engine's thread parked, but none of them fetches the notes.
  void AnnounceOverdue(Time now) {
    if (now - 1ms > waiting_since_.load()) Announce(false);
  }

  bool Await(Duration limit) {
    std::unique_lock lock(mutex_);
    return Ready() || (limit > 0s && changed_.wait_for(lock, limit, [this] { return Ready(); }));
  }

  void Close() {
    std::lock_guard lock(mutex_);
    closed_ = true;
    changed_.notify_all();
  }

  Notice Next() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return Ready(); });
    if (queue_.empty()) {
      return {
          std::exchange(reports_, false) ? JaxXhost_NoticeReports : JaxXhost_NoticeClosed, -1, {}};
    }
    Notice notice = std::move(queue_.front());
    queue_.pop_front();
    if (queue_.empty()) waiting_since_ = Time::max();
    bytes_ -= sizeof notice + notice.text.size();
    return notice;
  }

 private:
  bool Ready() const { return closed_ || reports_ || !queue_.empty(); }

  const bool wanted_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Notice> queue_;
  std::atomic<Time> waiting_since_{Time::max()};
  size_t bytes_ = 0;
  bool reports_ = false;
  bool closed_ = false;
};

}  // namespace xhost
