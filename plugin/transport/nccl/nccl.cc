// One thread owns all lanes: it launches in the order of submission, and follows the streams. CUDA
// may block it, so the engine's calls here make no CUDA call and never wait for it.
#include "transport/nccl/nccl.h"

#include <sys/prctl.h>

#include <condition_variable>
#include <map>

#include "base/text.h"
#include "base/thread.h"
#include "transport/connection.h"
#include "transport/nccl/lane.h"

namespace xhost {
namespace {

using cuda::Lane;
using cuda::Task;
using cuda::Word;

// The pause between looks at busy lanes grows from the first to the second while nothing changes.
constexpr Duration kShortestPause = 10us;
constexpr Duration kLongestPause = 1ms;
constexpr int kMaxDeviceIndex = 1024;

// NCCL has no tags: operations pair by order. Untagged parcels are in the same order on both ends,
// and tagged ones in the order in which they were agreed, so each kind has its own communicator.
struct Key {
  int32_t peer;
  Direction direction;
  int32_t src_device;
  int32_t dst_device;
  int32_t tagged;
  auto operator<=>(const Key&) const = default;
  int device() const { return direction == Direction::kSend ? src_device : dst_device; }
};

class NcclTransport final : public DeviceTransport {
 public:
  NcclTransport(TransportEvents& events, std::shared_ptr<cuda::Devices> devices)
      : events_(events), devices_(std::move(devices)) {
    thread_ = StartThread("xhost-nccl", [this] { Run(); });
  }

  ~NcclTransport() override {
    {
      std::lock_guard lock(mutex_);
      AbortLanes([](const Key&) { return true; }, {JaxXhost_Cancelled, "the session closed"},
                 false);
      Post([this] { stop_ = true; });
    }
    thread_.join();
  }

  void Submit(std::shared_ptr<Parcel> parcel) override {
    Shares shares = Split(parcel);
    std::lock_guard lock(mutex_);
    parcels_[parcel->ticket] = {parcel, shares};
    Post([this, shares = std::move(shares)] {
      for (const auto& [key, task] : shares) LaneOf(key).Add(task);
    });
  }

  void Extend(std::shared_ptr<Parcel> parcel, uint64_t, std::vector<Mark> after) override {
    std::lock_guard lock(mutex_);
    Post([=, shares = SharesOf(*parcel), supplied = parcel->sources().supplied()] {
      for (const auto& [key, task] : shares) {
        task->supplied = supplied;
        task->after.insert(task->after.end(), after.begin(), after.end());
      }
    });
  }

  void Abort(const std::shared_ptr<Parcel>& parcel, const Error& why) override {
    std::lock_guard lock(mutex_);
    Shares shares = SharesOf(*parcel);
    parcel->failed = true;
    std::erase_if(shares,
                  [](const auto& share) { return share.second->stage == Parcel::kFinished; });
    if (parcel->direction == Direction::kLocal) {  // It waits for no peer, so it can just stop.
      return Post([shares] {
        for (const auto& [key, task] : shares) {
          task->pieces.resize(task->next_piece + (task->next_byte > 0));
        }
      });
    }
    AbortLanes([shares](const Key& key) { return shares.contains(key); },
               {JaxXhost_PeerFailed, "its NCCL communicator was aborted: " + why.message}, true);
  }

  Failure OnPeerBytes(int peer, std::string_view bytes) override {
    BodyReader body(bytes);
    auto key = body.Get<Key>();
    Word word{body.Get<Word::Kind>(), body.Get<uint64_t>(), body.Get<cuda::NcclId>(),
              Printable(body.Text(kMaxReasonBytes))};
    bool we_receive = key.direction == Direction::kSend;
    bool good_join = we_receive && word.value >= 1 && word.value <= cuda::kMostCtas;
    auto is_device = [](int index) { return index >= 0 && index < kMaxDeviceIndex; };
    if (!body.ok() || word.kind > Word::kWanted || (word.kind == Word::kJoin && !good_join) ||
        (word.kind == Word::kWanted && we_receive) ||
        (!we_receive && key.direction != Direction::kReceive) || (key.tagged & ~1) ||
        !is_device(key.src_device) || !is_device(key.dst_device)) {
      return ProtocolError("a malformed NCCL frame");
    }
    key.peer = peer;
    key.direction = we_receive ? Direction::kReceive : Direction::kSend;
    std::lock_guard lock(mutex_);
    Post([=, this] { LaneOf(key).Hear(word, Clock::now()); });
    if (word.kind == Word::kAborted) {
      AbortLanes([key](const Key& other) { return other == key; },
                 {JaxXhost_PeerFailed, "the peer aborted their NCCL communicator: " + word.text},
                 false);
    }
    return {};
  }

  void DropPeer(int peer, const Error& why) override {
    std::lock_guard lock(mutex_);
    AbortLanes(
        [peer](const Key& key) { return key.peer == peer && key.direction != Direction::kLocal; },
        why, false);
  }

  int communicators() const override { return communicators_; }

 private:
  using Shares = std::map<Key, std::shared_ptr<Task>>;
  struct Running {
    std::shared_ptr<Parcel> parcel;
    Shares tasks;
    uint64_t reported = 0;  // The bytes that had moved when it last ran out of sources.
  };

  // These three need `mutex_`.
  void Post(std::function<void()> command) {
    commands_.push_back(std::move(command));
    posted_.notify_one();
  }

  Shares SharesOf(const Parcel& parcel) const {
    auto found = parcels_.find(parcel.ticket);
    return found == parcels_.end() ? Shares() : found->second.tasks;
  }

  void AbortLanes(std::function<bool(const Key&)> chosen, const Error& why, bool tell_peer) {
    for (auto& [key, lane] : lanes_) {
      if (chosen(key)) lane.Interrupt(why);
    }
    Post([=, this] {
      for (auto& [key, lane] : lanes_) {
        if (chosen(key)) lane.Abort(why, tell_peer);
      }
    });
  }

  Lane& LaneOf(const Key& key) {
    if (auto found = lanes_.find(key); found != lanes_.end()) return found->second;
    auto tell = [this, key](const Word& word) {
      BodyWriter body;
      body.Put(key).Put(word.kind).Put(word.value).Put(word.id).Text(Printable(word.text));
      events_.SendToPeer(key.peer, body.Take());
    };
    std::lock_guard lock(mutex_);
    return lanes_.try_emplace(key, *devices_, key.device(), key.direction, communicators_, tell)
        .first->second;
  }

  static Shares Split(const std::shared_ptr<Parcel>& parcel) {
    Shares shares;
    auto task_of = [&](const Key& key) -> Task& {
      std::shared_ptr<Task>& task = shares[key];
      if (task) return *task;
      task = std::make_shared<Task>();
      task->parcel = parcel;
      task->supplied = parcel->sources().supplied();
      task->after = parcel->after;
      return *task;
    };
    const auto& pieces = parcel->payload.pieces();
    for (size_t i = 0; i < pieces.size(); ++i) {
      Key key{parcel->peer, parcel->direction, pieces[i].src_device, pieces[i].dst_device,
              !parcel->tag.empty()};
      if (parcel->direction == Direction::kLocal) key.src_device = key.tagged = 0;
      task_of(key).pieces.push_back(i);
      if (parcel->connect_only && parcel->direction != Direction::kLocal) {
        key.tagged = !key.tagged;
        task_of(key);
      }
    }
    return shares;
  }

  // A parcel is as far as the last of its tasks. Returns whether it has finished.
  bool Report(Running& running) {
    Parcel& parcel = *running.parcel;
    Parcel::Stage stage = Parcel::kFinished;
    for (const auto& [key, task] : running.tasks) {
      stage = std::min(stage, task->stage.load());
      if (task->failure && !parcel.failed.exchange(true))
        events_.ParcelChanged(parcel.ticket, task->failure);
      if (parcel.sources().late() && parcel.moved == task->supplied &&
          std::exchange(running.reported, task->supplied) != task->supplied) {
        events_.ParcelChanged(parcel.ticket);
      }
    }
    if (stage == parcel.stage) return false;
    if (stage >= Parcel::kLaunched && parcel.stage < Parcel::kLaunched) {
      for (const auto& [key, task] : running.tasks) {
        if (task->done) parcel.done.push_back({key.device(), task->done});
      }
    }
    parcel.stage = stage;
    events_.ParcelChanged(parcel.ticket);
    return stage == Parcel::kFinished;
  }

  void Run() {
    prctl(PR_SET_TIMERSLACK, 1000);  // A caller may be waiting for a launch.
    Duration pause = kShortestPause;
    Time next_tidy = Clock::now();
    for (bool busy = false; busy || !stop_;) {
      std::vector<std::function<void()>> commands;
      {
        std::unique_lock lock(mutex_);
        posted_.wait_until(lock, busy ? Clock::now() + pause : next_tidy,
                           [this] { return !commands_.empty(); });
        commands.swap(commands_);
      }
      std::lock_guard launching(Lane::mutex);
      bool changed = !commands.empty();
      for (auto& command : commands) command();
      busy = false;
      for (auto& [key, lane] : lanes_) {
        changed |= lane.Step(Clock::now());
        busy |= lane.busy();
      }
      if (changed) {
        std::lock_guard lock(mutex_);
        for (auto running = parcels_.begin(); running != parcels_.end();) {
          running = Report(running->second) ? parcels_.erase(running) : std::next(running);
        }
      }
      Time now = Clock::now();
      next_tidy = now + 1h;
      for (auto& [key, lane] : lanes_) {
        lane.ReportFailure();
        next_tidy = std::min(next_tidy, lane.Tidy(now));
      }
      pause = changed ? kShortestPause : std::min(pause + pause / 4, kLongestPause);
    }
    std::lock_guard launching(Lane::mutex);
    for (auto& [key, lane] : lanes_) lane.Leave();
  }

  TransportEvents& events_;
  std::shared_ptr<cuda::Devices> devices_;
  std::atomic<int> communicators_{0};

  std::mutex mutex_;  // Never held across a call of CUDA or NCCL.
  std::condition_variable posted_;
  std::vector<std::function<void()>> commands_;
  std::map<uint64_t, Running> parcels_;
  std::map<Key, Lane> lanes_;  // Only the thread adds to it, so it reads without the mutex.

  bool stop_ = false;
  std::thread thread_;
};

}  // namespace

std::unique_ptr<DeviceTransport> MakeNcclTransport(TransportEvents& events,
                                                   std::shared_ptr<cuda::Devices> devices) {
  return std::make_unique<NcclTransport>(events, std::move(devices));
}

}  // namespace xhost
