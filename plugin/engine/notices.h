// What the engine has to tell its client. The client fetches it on a thread of its own, so that
// no engine thread ever runs the client's code.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <string>
#include <utility>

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
    if (notice.kind == JaxXhost_NoticeReports) {
      reports_ = true;
    } else if (bytes_ < kMaxBacklogBytes) {
      bytes_ += sizeof notice + notice.text.size();
      queue_.push_back(std::move(notice));
    } else {
      return false;
    }
    changed_.notify_one();
    return true;
  }

  void Close() {
    std::lock_guard lock(mutex_);
    closed_ = true;
    changed_.notify_all();
  }

  Notice Next() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return closed_ || reports_ || !queue_.empty(); });
    if (queue_.empty()) {
      return {
          std::exchange(reports_, false) ? JaxXhost_NoticeReports : JaxXhost_NoticeClosed, -1, {}};
    }
    Notice notice = std::move(queue_.front());
    queue_.pop_front();
    bytes_ -= sizeof notice + notice.text.size();
    return notice;
  }

 private:
  const bool wanted_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Notice> queue_;
  size_t bytes_ = 0;
  bool reports_ = false;
  bool closed_ = false;
};

}  // namespace xhost
