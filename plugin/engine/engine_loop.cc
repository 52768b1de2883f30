// Who drives the I/O, and when.
//
// A thread hop costs more than a small transfer does, so a waiting caller drives the I/O itself.
// When it leaves it keeps a short lease, in case it comes straight back. The engine's thread takes
// over when the lease ends, or at once if there is work, and sleeps in poll() when there is none.
#include <poll.h>
#include <sys/epoll.h>

#include "engine/engine.h"

namespace xhost {
namespace {

// Longer spares the engine's thread wake-ups; shorter starts background work sooner.
constexpr Duration kLease = 800us;
// How long after the last progress each keeps looking, and offers its core to others. Longer
// hides the cost of waking up from more transfers; shorter wastes less processor time.
constexpr Duration kCallerSpin = 200us;  // And longer for a call with many pieces.
constexpr Duration kThreadSpin = 100us;
constexpr Duration kPacedSpin = 40us;
// A sleeper lets a socket's data pile up for this long, rather than wake for every packet.
constexpr Duration kNap = 8ms;
// After this long without progress, a caller leaves the I/O to the engine's thread.
constexpr Duration kCallerPatience = 10ms;
// With only rings to read, the sockets matter just for a peer's death.
constexpr Duration kSocketInterval = 200us;
// A busy fabric wakes nobody, so a sleeper looks at it, less often the longer nothing has moved.
constexpr Duration kShortestFabricNap = 50us;
constexpr Duration kLongestFabricNap = 4ms;

}  // namespace

bool Engine::Poll(bool look_at_sockets) {
  if (closed_) return false;
  ++polls_;
  Time now = Clock::now();
  if (look_at_sockets || any_socket_carries_data_ || now >= next_socket_look_) {
    next_socket_look_ = now + kSocketInterval;
    epoll_event events[64];
    int count;
    do {
      count = epoll_wait(epoll_.get(), events, std::size(events), 0);
      for (int i = 0; i < count; ++i) {
        auto peer = peers_.find(static_cast<int>(events[i].data.u32));
        Stream* stream = peer == peers_.end() ? nullptr : peer->second.connection().stream();
        if (stream) stream->OnEvents(events[i].events);
      }
    } while (count == std::ssize(events));
  }

  bool progress = inbox_.RunAll();
  for (Peer* peer : connected_) progress |= peer->connected() && peer->Pump(now);
  if (progress) std::erase_if(connected_, [](Peer* peer) { return !peer->connected(); });
  if (services_.rdma && services_.rdma->Poll(now)) {
    progress = true;
    Flush();
  }
  if (local_.busy()) {
    progress = true;
    std::shared_ptr<Parcel> parcel = local_.Poll();
    if (Message* message = parcel ? ledger_.Find(parcel->ticket) : nullptr) {
      ledger_.Touch(*message->call);
    }
  }
  if (now >= next_deadline_) CheckDeadlines(now);
  Propagate();
  if (progress) last_progress_ = Clock::now();
  return progress;
}

void Engine::Flush() {
  Time now = Clock::now();
  for (Peer* peer : connected_) peer->Flush(now);
}

bool Engine::HasWorkNow() const {
  return local_.busy() || (services_.rdma && services_.rdma->busy()) ||
         std::ranges::any_of(connected_, [](const Peer* p) { return p->connection().busy(); });
}

// With a socket in the middle of a transfer, the network sets the pace and the kernel's buffers
// hide a wake-up. Spinning would only take the core from the computation that we are to overlap.
Duration Engine::SpinTime(Duration usual) const {
  bool paced = std::ranges::any_of(connected_, [](const Peer* peer) {
    return peer->connection().busy() && !peer->connection().stream()->traits().polled;
  });
  return paced ? kPacedSpin : usual;
}

Engine::Driving::~Driving() {
  Time now = Clock::now();
  // Only polling earns a new lease, or a run of calls that just post receives would stop all I/O.
  Time before = engine_.lease_;
  Time lease = engine_.polls_ == polls_ ? before : now + kLease + 7 * engine_.patience_;
  bool hand_over = lease <= now || resigned_ || engine_.sleepers_ || engine_.HasWorkNow();
  engine_.lease_ = hand_over ? Time{} : lease;
  engine_.notices_.AnnounceOverdue(now);
  --engine_.drivers_;
  ++engine_.turns_;
  // A sleeping thread knows of neither new deadlines nor new reports.
  engine_.caller_bed_.Wake();
  if (hand_over || lease < before || engine_.thread_bed_.asleep || engine_.parked_long_) {
    engine_.Rouse();
  }
}

void Engine::Rouse() {
  thread_bed_.Wake();
  std::lock_guard lock(park_mutex_);
  unparked_.notify_one();
}

// Between two rounds of Poll. Returns false if the driver should sleep instead.
bool Engine::Spin(bool progress, Time now, Time until) {
  if (!progress && (now >= until || crowding_.crowded(now))) return false;
  bool yields = !progress && crowding_.should_yield(now);
  mutex_.LetOthersIn(yields);
  if (yields) crowding_.Yielded(now, Clock::now());
  if (!progress) Relax();
  return true;
}

void Engine::Sleep(Lock& lock, Bed& bed, Time until) {
  bool idle = std::ranges::all_of(connected_, [](const Peer* peer) {
    return peer->connection().stream()->PrepareToSleep(peer->connection().has_output());
  });
  if (idle) {
    // Polling the epoll descriptor takes no event from it; only Poll does, under the lock.
    pollfd watched[] = {
        {epoll_.get(), POLLIN, 0}, {inbox_.fd(), POLLIN, 0}, {bed.alarm.fd(), POLLIN, 0}};
    until = std::min(until, next_deadline_);
    for (Peer* peer : connected_) {
      const Connection& connection = peer->connection();
      if (connection.stream()->Expect(connection.bytes_due())) {
        until = std::min(until, Clock::now() + kNap);
      }
    }
    Duration nap = std::chrono::milliseconds(MillisecondsUntil(until));
    if (services_.rdma && services_.rdma->busy()) {
      Duration quiet = Clock::now() - last_progress_;
      nap = std::min(nap, std::clamp(quiet / 8, kShortestFabricNap, kLongestFabricNap));
    }
    timespec limit{nap / 1s, nap % 1s / 1ns};
    bed.taken = bed.asleep = true;
    lock.unlock();
    ppoll(watched, std::size(watched), &limit, nullptr);
    lock.lock();
    if (!std::exchange(bed.asleep, false)) bed.alarm.Reset();
    bed.taken = false;
    next_socket_look_ = {};
    for (Peer* peer : connected_) peer->connection().stream()->Expect(0);
  }
  if (thread_bed_.asleep || caller_bed_.asleep) return;  // The other still wants its events.
  for (Peer* peer : connected_) peer->connection().stream()->Awake();
}

void Engine::Drive(Lock& lock, Time deadline, Time active, const std::function<bool()>& done) {
  Driving driving(*this);
  while (!done()) {
    bool progress = Poll();
    Time now = Clock::now();
    if (done() || now >= deadline) return;
    if (now > active + kCallerPatience) notices_.Announce(ledger_.has_reports());
    Time last = std::max(active, last_progress_);
    if (Spin(progress, now, last + SpinTime(kCallerSpin + 3 * patience_))) continue;
    if (now >= last + kCallerPatience || caller_bed_.taken) return driving.Resign();
    Sleep(lock, caller_bed_, std::min(deadline, last + kCallerPatience));
  }
}

bool Engine::Wait(Lock& lock, Time deadline, Time active, const std::function<bool()>& done) {
  while (!done()) {
    Time now = Clock::now();
    if (now >= deadline) return false;
    if (now < std::max(active, last_progress_) + kCallerPatience && !caller_bed_.taken) {
      Drive(lock, deadline, active, done);
      continue;
    }
    if (lease_.exchange(Time{}) != Time{}) Rouse();
    ++sleepers_;
    changed_.wait_until(lock, std::min(deadline, now + 1h));
    --sleepers_;
  }
  return true;
}

void Engine::AwaitNotice(Duration limit) {
  Lock lock(mutex_);
  Time now = Clock::now();
  Wait(lock, now + limit, now, [this] { return closed_ || notices_.Await(0s); });
}

void Engine::Park() {
  std::unique_lock lock(park_mutex_);
  for (std::optional<uint64_t> seen;;) {
    Time now = Clock::now();
    uint64_t turns = turns_;
    bool driven = drivers_;
    Time until = driven ? now + kLease : lease_.load();
    if (until <= now) return;
    // Each look takes the core from a caller, so one that stays long is asked to wake us instead.
    parked_long_ = driven && seen == turns;
    unparked_.wait_until(lock, parked_long_ && turns_ == turns ? now + 1h : until);
    parked_long_ = false;
    seen = turns;
  }
}

void Engine::Run() {
  Lock lock(mutex_);
  while (!closed_) {
    if (drivers_ || lease_.load() > Clock::now()) {
      lock.unlock();
      Park();
      lock.lock();
      continue;
    }
    bool progress = true;
    try {
      progress = Poll();
    } catch (const std::exception& exception) {  // Out of memory, most likely.
      for (auto& [rank, peer] : peers_) peer.Lose({JaxXhost_System, exception.what()});
      connected_.clear();
    }
    notices_.Announce(ledger_.has_reports());
    if (!Spin(progress, Clock::now(), last_progress_ + SpinTime(kThreadSpin))) {
      Sleep(lock, thread_bed_, Time::max());
    }
  }
}

}  // namespace xhost
