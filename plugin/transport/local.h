// Copies between host buffers of this process.
#pragma once

#include <list>

#include "transport/transport.h"

namespace xhost {

// One thread at a time. A job is complete when all of its bytes have moved.
class LocalCopier final : public Transport {
 public:
  void Submit(std::shared_ptr<Job> job) override { jobs_.push_back(std::move(job)); }
  bool busy() const { return !jobs_.empty(); }
  // Copies one slice; jobs take turns. Returns the job that this completed, if any.
  std::shared_ptr<Job> Poll();

 private:
  uint64_t CopySome(Job& job, uint64_t limit);

  std::list<std::shared_ptr<Job>> jobs_;
  std::vector<char> packed_;
};

}  // namespace xhost
