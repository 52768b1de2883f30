// One rank of a two-rank NCCL communicator.
#pragma once

#include "stream.h"
#include "wire.h"

namespace sim {

inline constexpr int kNcclSystemError = 2;
inline constexpr int kNcclInvalidArgument = 4;
inline constexpr int kNcclInvalidUsage = 5;
inline constexpr int kNcclRemoteError = 6;

// One ncclSend or ncclRecv.
struct Message {
  bool sending;
  uintptr_t address;
  size_t size;
};

// What one group asks of one communicator. It becomes a single operation on the stream.
struct Kernel {
  std::shared_ptr<Stream> stream;
  std::vector<Message> messages;
};

class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  Communicator(const std::string& id, int rank, int device, bool blocking);

  int rank() const { return rank_; }
  int device() const { return device_; }
  bool blocking() const { return blocking_; }
  int error() const;

  // Whether the caller has yet to see the end of the last Connect or Submit.
  bool in_progress() const { return in_progress_; }

  void Connect();
  void Submit(Kernel kernel);

  // ncclCommGetAsyncError. A submitted kernel reaches its stream in the poll that reports success,
  // which is the latest moment that NCCL allows.
  int Poll(Lock& lock);

  // Polls until the result is final, as the calls of a blocking communicator do.
  int Finish(Lock& lock);

  void Fail(int error);
  void Abort(Lock& lock);

  // The thread that is inside a call or an open group on this communicator.
  std::optional<std::thread::id> user;

 private:
  void InBackground(std::function<bool()> handshake);
  void Launch(Lock& lock, Kernel kernel);
  void Move(Lock& lock, const std::vector<Message>& messages, bool sending);
  void LosePeer();
  std::optional<Kernel> TakeSubmitted();

  const int rank_;
  const int device_;
  const bool blocking_;
  const int64_t breakages_at_birth_;
  Wire wire_;
  std::thread background_;
  bool shaking_hands_ = false;
  bool has_sent_ = false;
  bool has_received_ = false;
  bool in_progress_ = false;
  bool stuck_ = false;  // Kernels spin, as NCCL's do, until the communicator is aborted.
  bool aborted_ = false;
  int polls_left_ = 0;
  int error_ = 0;
  std::optional<Kernel> submitted_;
  Marker last_kernel_;
};

}  // namespace sim
