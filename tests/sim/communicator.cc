#include "communicator.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "ledger.h"

namespace sim {
namespace {

using xhost::cuda::kNcclInProgress;
using xhost::cuda::kNcclSuccess;

bool Any(const std::vector<Message>& messages, bool sending) {
  return std::any_of(messages.begin(), messages.end(),
                     [&](const Message& message) { return message.sending == sending; });
}

// The messages of one kernel move at the same time, so none may write where another works.
void CheckOverlap(std::vector<Message> messages) {
  std::sort(messages.begin(), messages.end(),
            [](const Message& a, const Message& b) { return a.address < b.address; });
  uintptr_t used_until = 0, written_until = 0;
  for (const Message& message : messages) {
    if (message.address < (message.sending ? written_until : used_until)) {
      return Violation("ncclGroupEnd: a receive overlaps another buffer of its group");
    }
    used_until = std::max(used_until, message.address + message.size);
    if (!message.sending) written_until = message.address + message.size;
  }
}

}  // namespace

Communicator::Communicator(const std::string& id, int rank, int device, bool blocking)
    : rank_(rank),
      device_(device),
      blocking_(blocking),
      breakages_at_birth_(Setting("breakages")),
      wire_(id, rank) {}

int Communicator::error() const {
  return !error_ && Setting("breakages") != breakages_at_birth_ ? kNcclSystemError : error_;
}

void Communicator::Connect() {
  in_progress_ = true;
  InBackground([this] { return wire_.Connect(); });
}

void Communicator::Submit(Kernel kernel) {
  CheckOverlap(kernel.messages);
  if (kernel.messages.size() > 1 && Setting("reverse_groups")) {
    std::reverse(kernel.messages.begin(), kernel.messages.end());
  }
  const bool first_send = Any(kernel.messages, true) && !std::exchange(has_sent_, true);
  const bool first_receive = Any(kernel.messages, false) && !std::exchange(has_received_, true);
  if (first_send || first_receive) {
    InBackground([=, this] { return wire_.Greet(first_send, first_receive); });
  }
  ++kernel.stream->groups_in_progress;
  submitted_ = std::move(kernel);
  in_progress_ = true;
  polls_left_ = Random(3);
}

int Communicator::Poll(Lock& lock) {
  if (error()) {
    TakeSubmitted();
    in_progress_ = false;
    return error();
  }
  if (!in_progress_) return kNcclSuccess;
  if (Global().exclusive_calls || Setting("unreachable")) return kNcclInProgress;
  if (shaking_hands_ || polls_left_-- > 0) return kNcclInProgress;
  if (submitted_ && !submitted_->stream->HasRoom(2)) return kNcclInProgress;
  if (auto kernel = TakeSubmitted()) Launch(lock, std::move(*kernel));
  in_progress_ = false;
  return kNcclSuccess;
}

int Communicator::Finish(Lock& lock) {
  polls_left_ = 0;
  while (!aborted_) {
    if (int result = Poll(lock); result != kNcclInProgress) return result;
    Global().changed.wait_for(lock, std::chrono::milliseconds(1));
  }
  return kNcclInvalidUsage;
}

void Communicator::Fail(int error) {
  if (!error_) error_ = error;
}

void Communicator::Abort(Lock& lock) {
  aborted_ = true;
  wire_.Interrupt();
  Global().changed.notify_all();
  if (background_.joinable()) {
    lock.unlock();
    background_.join();
    lock.lock();
  }
  TakeSubmitted();
  last_kernel_.Await(lock);
  wire_.Close();
  // NCCL frees device memory here, which waits for other communicators' kernels too.
  Stream::SynchronizeDevice(lock, device_);
  Merge(HostClock(), last_kernel_.clock);
}

void Communicator::InBackground(std::function<bool()> handshake) {
  if (background_.joinable()) background_.join();  // It has already given up the lock for good.
  shaking_hands_ = true;
  background_ = std::thread([this, handshake = std::move(handshake)] {
    const bool met = handshake();
    Lock lock = Acquire();
    if (met) {
      shaking_hands_ = false;
    } else {
      LosePeer();
    }
    Global().changed.notify_all();
  });
}

void Communicator::Launch(Lock& lock, Kernel kernel) {
  Stream& stream = *kernel.stream;
  stream.communicates = true;
  if (last_kernel_.stream && last_kernel_.stream != kernel.stream) stream.Wait(lock, last_kernel_);
  stream.Launch(lock, [self = shared_from_this(), messages = kernel.messages](Lock& held) {
    std::thread receiver;
    const bool sends = Any(messages, true);
    if (sends && Any(messages, false)) {
      receiver = std::thread([&] {
        Lock own = Acquire();
        self->Move(own, messages, false);
      });
    }
    self->Move(held, messages, sends);
    if (receiver.joinable()) {
      held.unlock();
      receiver.join();
      held.lock();
    }
  });
  last_kernel_ = stream.Mark();
  for (const Message& message : kernel.messages) {
    if (message.size == 0) continue;
    ledger::Touch(message.sending ? "ncclSend" : "ncclRecv", message.address,
                  message.sending ? ledger::Use::kRead : ledger::Use::kWrite, stream);
  }
}

void Communicator::Move(Lock& lock, const std::vector<Message>& messages, bool sending) {
  for (const Message& message : messages) {
    if (message.sending != sending) continue;
    Delay(lock, Setting("message_delay_us"), [&] { return aborted_; });
    if (stuck_ || error()) Global().changed.wait(lock, [&] { return aborted_; });
    if (aborted_) return;

    const bool eager = Setting("eager_sends");
    void* data = reinterpret_cast<void*>(message.address);
    lock.unlock();
    const Wire::Outcome outcome =
        sending ? wire_.Send(data, message.size, eager) : wire_.Receive(data, message.size);
    lock.lock();
    if (outcome == Wire::Outcome::kDone) {
      Count(sending ? "bytes_sent" : "bytes_received", message.size);
      continue;
    }
    if (outcome == Wire::Outcome::kBroken) {
      // An aborted NCCL kernel still signals its peer, whose kernel then ends without its bytes.
      if (!Setting("silent_peers") && Random(3) == 0) return;
      LosePeer();
    } else {
      Count("size_mismatches");
      // NCCL's network transport reports a truncated message; a short one just never ends.
      if (outcome == Wire::Outcome::kSentMore) Fail(kNcclInvalidUsage);
    }
    stuck_ = true;
    return Global().changed.wait(lock, [&] { return aborted_; });
  }
}

void Communicator::LosePeer() {
  if (!Setting("silent_peers") && Random(2) == 0) Fail(kNcclRemoteError);
}

std::optional<Kernel> Communicator::TakeSubmitted() {
  if (submitted_) --submitted_->stream->groups_in_progress;
  return std::exchange(submitted_, std::nullopt);
}

}  // namespace sim
