// Freeing the communicators of idle lanes.
//
// Freeing waits for every kernel on the device, and may block launches meanwhile. So it starts only
// while no lane of the device has work, and new work waits for it. Both ends must agree, since
// either may have just launched, and a small send can end before its receive is posted.
#include <map>

#include "transport/nccl/lane.h"

namespace xhost::cuda {
namespace {

// Even past the limit, a lane stays this long after its last use, or a loop that needs more would
// join them all on every turn.
constexpr Duration kShortestIdleTime = 1s;
// Freeing takes much less, unless the peer is stopped or the program's own kernels wait for us.
constexpr Duration kLongestHold = 2s;

}  // namespace

std::list<Lane*>& Lane::OnDevice(const Context& context) {
  static auto* lanes = new std::map<CuDevice, std::list<Lane*>>;  // Sessions may outlive main().
  return (*lanes)[context.device()];
}

void Lane::Leave() {
  if (context_) OnDevice(*context_).remove(this);
}

bool Lane::DeviceIsQuiet() const {
  return std::ranges::none_of(OnDevice(*context_), [](const Lane* lane) { return lane->busy(); });
}

bool Lane::DeviceIsHeld(Time now) const {
  return std::ranges::any_of(OnDevice(*context_), [&](const Lane* lane) {
    return now < lane->holds_device_until_ && (lane->state_ == kOffering || lane->freeing());
  });
}

Time Lane::Tidy(Time now) {
  if (old_comm_ && old_comm_->freed()) old_comm_.reset();
  if (!comm_ || failure_) return old_comm_ ? now + kShortestIdleTime : Time::max();
  const Settings& settings = context_->settings();
  Duration interval = std::clamp<Duration>(settings.idle, 10ms, kShortestIdleTime);
  if (now < next_tidy_) return next_tidy_;
  next_tidy_ = now + interval;
  if (state_ != kReady || old_comm_ || now < last_used_ + interval) return next_tidy_;

  auto newer = [this](const Lane* lane) {
    return lane->comm_ && !lane->failure_ && lane->last_used_ > last_used_;
  };
  bool due = now >= last_used_ + settings.idle ||
             std::ranges::count_if(OnDevice(*context_), newer) >= settings.communicators;
  if (due && DeviceIsQuiet()) {
    state_ = kOffering;
    holds_device_until_ = now + kLongestHold;
    tell_({Word::kMayFree, comm_->operations()});
  }
  return next_tidy_;
}

void Lane::OnMayFree(uint64_t operations, Time now) {
  if (failure_) return;  // The peer hears of that instead.
  bool even = comm_ && comm_->operations() == operations;
  if (state_ == kOffering) return Hear({even ? Word::kFreed : Word::kInUse}, now);
  bool agreed = even && state_ == kReady && !freeing() && DeviceIsQuiet();
  tell_({agreed ? Word::kFreed : Word::kInUse});
  if (agreed) Free(now);
}

void Lane::Free(Time now) {
  old_comm_.reset();
  {
    std::lock_guard lock(comm_mutex_);
    old_comm_ = std::move(comm_);
  }
  old_comm_->Abort({JaxXhost_Cancelled, "it was idle"}, std::move(staging_));
  holds_device_until_ = now + kLongestHold;
  state_ = kIdle;
  join_.reset();
  must_ask_ = true;
}

}  // namespace xhost::cuda
