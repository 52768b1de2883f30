// A session: matching, agreement, deadlines and completion, for all peers of one job or link.
//
// One lock guards everything. Whoever holds it may drive the I/O: a caller that waits anyway, or
// else the engine's own thread. Other threads (connector, stripes, CUDA) never take the lock; they
// post to the inbox. So the only lock order is: engine, then a payload's gate or a leaf mutex.
#pragma once

#include <condition_variable>
#include <map>

#include "base/inbox.h"
#include "base/thread.h"
#include "connect/connector.h"
#include "engine/crowding.h"
#include "engine/peer.h"
#include "transport/local.h"

namespace xhost {

class Engine final : Connector::Events, TransportEvents {
 public:
  using DeviceFactory = std::function<std::unique_ptr<DeviceTransport>(TransportEvents&)>;

  static Result<std::shared_ptr<Engine>> Create(Options options, DeviceFactory make_device);
  ~Engine();
  bool Drain(Duration limit);
  void Close();

  // For an open session, in engine_guests.cc. Guests go by their numbers in it.
  struct Joined {
    int first;
    std::string card;  // This process's, for that group alone.
  };
  Result<Joined> Join(Guests::Group group);
  void Introduce(int first, std::vector<std::string> cards);
  // Fails their calls, and returns once none of those touches any memory.
  void Leave(int first, int count);

  Failure Submit(const std::shared_ptr<Call>& call);
  // Moves the memory of `from` into the call. False if that is bound or released already.
  bool Bind(Call& call, Call& from);
  // Gives its side to a call that took its turn with `side_later`.
  void Describe(Call& call, std::string side, uint64_t expected_bytes);
  void BindIfGuessed(Call& call, std::shared_ptr<Call> guess);
  void Supply(Call& call, std::span<void* const> addresses, const std::vector<Mark>& after);
  Failure Lend(Call& call, JaxXhost_Staging& staging);
  void Abort(Call& call, Error error);
  std::shared_ptr<const std::string> PeerSide(const Call& call);
  // Meets one of the call's `unmet` dependencies, or fails the call. It never blocks.
  void DependencyDone(std::shared_ptr<Call> call, Failure failure);
  // Whether the stage was reached in time. If so, `error` is the call's.
  bool Await(Call& call, const Message* only, JaxXhost_Stage stage, bool unless_met, Duration limit,
             Failure& error);
  bool Cancel(Call& call);
  std::pair<uint64_t, uint64_t> Progress(const Call& call, const Message* only);

  // Where the call's CUDA destinations are complete. Only once it has reached Received.
  std::vector<Mark> DoneMarks(const Call& call);

  Failure Check(std::span<const JaxXhost_Channel> channels, const std::string& tag);
  size_t Collect(JaxXhost_Report* reports, size_t capacity);
  Failure SendNote(int peer, std::string_view note);
  void AwaitNotice(Duration limit);
  std::string Stats();

  const Options& options() const { return options_; }
  Notices& notices() { return notices_; }
  bool troubled() const { return services_.troubled; }

 private:
  static Error Closed() { return Invalid("the session is closed"); }

  using Lock = std::unique_lock<PoliteMutex>;
  class Driving;

  // Where one thread sleeps in poll(). Only that thread resets the alarm, so no wake-up is lost.
  struct Bed {
    Waker alarm;
    bool taken = false;
    bool asleep = false;  // And not yet woken.

    void Wake() {
      if (std::exchange(asleep, false)) alarm.Wake();
    }
  };

  Engine(Options options, DeviceFactory make_device, Waker waker, Waker thread_alarm,
         Waker caller_alarm, Fd epoll);

  // engine_start.cc: taking a turn, and giving it its memory.
  void Attach(Call& call, Call& from, Time now);
  void TryGuess(Call& call);
  static void HoldReceives(Call& call);
  void Push(Call& call, Driving& driving, Time now);
  void TakeSnapshots(Call& call);

  // engine.cc: calls that are under way.
  Peer& PeerOf(int rank);
  Peer& Contact(int rank);
  void Fail(Message& message, Error error);
  void Examine(Message& message);
  void Propagate();
  void FailWhole(Call& call, Error error);
  void Abandon(Call& call);
  void ReleaseHeld(Call& call);
  void AdvanceLocal(Call& call, Message& local);
  Time LastProgress(const Message& message);
  void CheckDeadlines(Time now);
  void WarnIfStalled(Call& call, Time now);

  // engine_life.cc: opening and closing.
  Failure OpenRdma();
  void CancelPending(bool all);
  bool AllReleased() const;
  void CloseDescriptors();

  // engine_events.cc: what other threads report.
  void Connected(int peer, std::unique_ptr<Stream> stream, int stripes) override;
  void StripeConnected(int peer, Direction, int index, std::unique_ptr<Stream>) override;
  void Unreachable(int peer, std::string why, bool final) override;
  void Log(JaxXhost_NoticeKind level, std::string text) override;
  void ParcelChanged(uint64_t ticket, Failure failure) override;
  void SendToPeer(int peer, std::string bytes) override;

  // engine_loop.cc: who drives, and when.
  bool Poll(bool look_at_sockets = false);
  void Flush();
  bool HasWorkNow() const;
  Duration SpinTime(Duration usual) const;
  bool Wait(Lock& lock, Time deadline, Time active, const std::function<bool()>& done);
  void Drive(Lock& lock, Time deadline, Time active, const std::function<bool()>& done);
  bool Spin(bool progress, Time now, Time until);
  void Run();
  void Park();
  void Sleep(Lock& lock, Bed& bed, Time until);
  void Rouse();

  const Options options_;
  const DeviceFactory make_device_;
  Notices notices_;
  Inbox inbox_;
  Bed thread_bed_;
  Bed caller_bed_;  // Further callers wait on changed_.
  Fd epoll_;
  Card card_;
  std::string listen_address_;

  PoliteMutex mutex_;
  std::condition_variable_any changed_;
  int sleepers_ = 0;
  Ledger ledger_;
  std::map<int, Peer> peers_;
  std::vector<Peer*> connected_;
  LocalCopier local_;
  std::optional<Stripes> stripes_;
  std::unique_ptr<DeviceTransport> device_;
  std::unique_ptr<Connector> connector_;
  Services services_;
  bool any_socket_carries_data_ = false;
  bool closing_ = false;
  bool closed_ = false;
  Time next_deadline_ = Time::max();
  Time next_socket_look_{};
  Time last_progress_{};
  uint64_t polls_ = 0;
  Duration patience_{};  // Lengthens the looks and the lease after a call with many pieces.
  Crowding crowding_;

  // The engine's thread keeps out of the way while a caller drives, and until the lease ends.
  std::atomic<int> drivers_{0};
  std::atomic<uint64_t> turns_{0};  // Callers that have left.
  std::atomic<bool> parked_long_{false};
  std::atomic<Time> lease_{};
  std::mutex park_mutex_;
  std::condition_variable unparked_;
  std::mutex close_mutex_;  // Taken before mutex_.
  std::thread thread_;
};

// A caller's turn at driving the I/O. The caller holds the engine's lock.
class Engine::Driving {
 public:
  explicit Driving(Engine& engine) : engine_(engine), polls_(engine.polls_) { ++engine_.drivers_; }
  ~Driving();
  // The engine's thread should take over at once, as when the caller is about to sleep.
  void Resign() { resigned_ = true; }

 private:
  Engine& engine_;
  const uint64_t polls_;  // When the turn began.
  bool resigned_ = false;
};

}  // namespace xhost
