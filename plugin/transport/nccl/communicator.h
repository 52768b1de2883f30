// One end of a non-blocking NCCL communicator that carries bytes in one direction.
//
// Any CUDA call can block behind a spinning kernel, for example while another thread loads a kernel
// or frees memory, and only an abort ends that. So any thread may abort, and none waits to do so:
// a thread of the communicator's own stands ready, from Join on, to make the call.
#pragma once

#include <atomic>
#include <condition_variable>
#include <span>
#include <thread>

#include "transport/nccl/resources.h"

namespace xhost::cuda {

struct Operation {
  CuPointer data;
  uint64_t size;
};

class Communicator {
 public:
  // `alive` counts it for as long as it holds NCCL's memory.
  Communicator(std::shared_ptr<Context> context, bool sends, std::atomic<int>& alive)
      : context_(std::move(context)), sends_(sends), alive_(alive) {}
  ~Communicator();

  // For the launching thread. Each fails with the reason for an abort, once there is one.
  Failure Join(const NcclId& id, int max_ctas);
  Failure Launch(std::span<const Operation> group, CuStream stream);
  // That of the last call: in progress, success, or NCCL's error.
  Result<NcclResult> Status();

  // For good. `spare` is freed afterwards, on the same thread, since that can block too.
  void Abort(const Error& why, std::unique_ptr<Memory> spare = nullptr);

  uint64_t operations() const { return operations_; }
  // Whether NCCL has finished its last call, so that it launches nothing more by itself.
  bool settled() const { return settled_; }
  bool freed() const { return freed_; }

 private:
  Failure Aborted();
  Failure StartAborter();
  void AwaitAbort();
  void Free();

  const std::shared_ptr<Context> context_;
  const bool sends_;
  std::atomic<int>& alive_;

  std::mutex calling_;  // NCCL cannot abort a communicator that another thread is in a call on.
  NcclComm comm_ = nullptr;
  uint64_t operations_ = 0;
  std::atomic<bool> settled_{true};
  std::atomic<bool> freed_{false};

  std::mutex aborting_;  // Never held across a call of CUDA or NCCL.
  std::condition_variable abort_requested_;
  Failure why_;
  std::unique_ptr<Memory> spare_;
  std::thread aborter_;
};

}  // namespace xhost::cuda
