// One thread owns all lanes: it launches in the order of submission, follows the streams, and is
// the watchdog's hands. As it makes no call that waits for a peer, it is always free to abort.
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
};

// What the two ends tell each other.
enum class Word : uint32_t { kJoin, kAborted };

// Launches on one device must come from one thread at a time, also across sessions.
std::mutex launch_mutex;

class NcclTransport final : public DeviceTransport {
 public:
  NcclTransport(TransportEvents& events, std::shared_ptr<cuda::Devices> devices)
      : events_(events), devices_(std::move(devices)) {
    thread_ = StartThread("xhost-nccl", [this] { Run(); });
  }

  ~NcclTransport() override {
    Post([this] {
      stop_ = true;
      for (auto& [key, entry] : lanes_) entry.Abort({JaxXhost_Cancelled, "the session closed"});
    });
    thread_.join();
  }

  void Submit(std::shared_ptr<Parcel> parcel) override {
    Post([=, this, supplied = parcel->sources().supplied()] { Split(parcel, supplied); });
  }

  void Extend(std::shared_ptr<Parcel> parcel, uint64_t, std::vector<Mark> after) override {
    Post([=, this, supplied = parcel->sources().supplied()] {
      auto found = parcels_.find(parcel->ticket);
      if (found == parcels_.end()) return;
      for (auto& [lane, task] : found->second.tasks) {
        task->supplied = supplied;
        task->after.insert(task->after.end(), after.begin(), after.end());
      }
    });
  }

  void Abort(const std::shared_ptr<Parcel>& parcel, const Error& why) override {
    Post([=, this] {
      auto found = parcels_.find(parcel->ticket);
      if (found == parcels_.end()) return;
      parcel->failed = true;
      for (auto& [lane, task] : found->second.tasks) {
        if (parcel->direction == Direction::kLocal) {  // It waits for no peer, so it can just stop.
          task->pieces.resize(task->next_piece + (task->next_byte > 0));
        } else if (task->stage != Parcel::kFinished) {
          lane->Abort({JaxXhost_PeerFailed, "its NCCL communicator was aborted: " + why.message});
        }
      }
    });
  }

  Failure OnPeerBytes(int peer, std::string_view bytes) override {
    BodyReader body(bytes);
    auto word = body.Get<Word>();
    auto key = body.Get<Key>();
    auto id = body.Get<cuda::NcclId>();
    std::string text = Printable(body.Text(kMaxReasonBytes));
    bool we_receive = key.direction == Direction::kSend;
    int ours = we_receive ? key.dst_device : key.src_device;
    int theirs = we_receive ? key.src_device : key.dst_device;
    if (!body.ok() || word > Word::kAborted || (word == Word::kJoin && !we_receive) ||
        (!we_receive && key.direction != Direction::kReceive) || (key.tagged & ~1) || ours < 0 ||
        ours >= kMaxDeviceIndex || theirs < 0 || theirs >= kMaxDeviceIndex) {
      return ProtocolError("a malformed NCCL frame");
    }
    key.peer = peer;
    key.direction = we_receive ? Direction::kReceive : Direction::kSend;
    // We join without waiting for a call here, or a ring of first sends would wait in a circle.
    Post([=, this] {
      Entry& entry = EntryOf(key);
      if (word == Word::kAborted) {
        entry.Abort({JaxXhost_PeerFailed, "the peer aborted their NCCL communicator: " + text});
      } else if (!entry.lane.has_id()) {
        entry.lane.SetId(id);
      }
    });
    return {};
  }

  void DropPeer(int peer, const Error& why) override {
    Post([=, this] {
      for (auto& [key, entry] : lanes_) {
        if (key.peer == peer && key.direction != Direction::kLocal) entry.Abort(why);
      }
    });
  }

 private:
  struct Entry {
    Entry(cuda::Devices& devices, int device, Direction direction)
        : lane(devices, device, direction) {}
    // For a failure that the peer need not be told of.
    void Abort(const Error& why) {
      peer_knows = true;
      lane.Abort(why);
    }
    Lane lane;
    bool peer_knows = false;
  };
  struct Running {
    std::shared_ptr<Parcel> parcel;
    std::vector<std::pair<Lane*, std::shared_ptr<Task>>> tasks;
    uint64_t reported = 0;  // The bytes that had moved when it last ran out of sources.
  };

  void Post(std::function<void()> command) {
    std::lock_guard lock(mutex_);
    commands_.push_back(std::move(command));
    posted_.notify_one();
  }

  Entry& EntryOf(const Key& key) {
    int device = key.direction == Direction::kSend ? key.src_device : key.dst_device;
    return lanes_.try_emplace(key, *devices_, device, key.direction).first->second;
  }

  void Tell(Word word, const Key& key, const cuda::NcclId& id, const std::string& text) {
    events_.SendToPeer(key.peer,
                       BodyWriter().Put(word).Put(key).Put(id).Text(Printable(text)).Take());
  }

  Failure Invite(const Key& key, Lane& lane) {
    XHOST_ASSIGN(context, devices_->Get(lane.device()));
    cuda::Context::Scope scope(*context);
    XHOST_TRY(scope.failure);
    cuda::NcclId id{};
    XHOST_TRY(XHOST_NCCL(ncclGetUniqueId, &id));
    lane.SetId(id);
    Tell(Word::kJoin, key, id, "");
    return {};
  }

  void Split(const std::shared_ptr<Parcel>& parcel, uint64_t supplied) {
    std::map<Key, std::vector<size_t>> shares;
    const auto& pieces = parcel->payload.pieces();
    for (size_t i = 0; i < pieces.size(); ++i) {
      Key key{parcel->peer, parcel->direction, pieces[i].src_device, pieces[i].dst_device,
              !parcel->tag.empty()};
      if (parcel->direction == Direction::kLocal) key.src_device = key.tagged = 0;
      shares[key].push_back(i);
      if (parcel->connect_only && parcel->direction != Direction::kLocal) {
        key.tagged = !key.tagged;
        shares[key];
      }
    }
    Running& running = parcels_[parcel->ticket] = {parcel, {}};
    for (auto& [key, indices] : shares) {
      Lane& lane = EntryOf(key).lane;
      if (key.direction == Direction::kSend && !lane.has_id() && !lane.failure()) {
        if (Failure failure = Invite(key, lane)) lane.Abort(*failure);
      }
      auto task = std::make_shared<Task>();
      task->parcel = parcel;
      task->pieces = std::move(indices);
      task->supplied = supplied;
      task->after = parcel->after;
      lane.Add(task);
      running.tasks.emplace_back(&lane, task);
    }
  }

  // A parcel is as far as the last of its tasks. Returns whether it has finished.
  bool Report(Running& running) {
    Parcel& parcel = *running.parcel;
    Parcel::Stage stage = Parcel::kFinished;
    for (const auto& [lane, task] : running.tasks) {
      stage = std::min(stage, task->stage);
      if (task->failure && !parcel.failed.exchange(true))
        events_.ParcelChanged(parcel.ticket, task->failure);
      if (parcel.sources().late() && parcel.moved == task->supplied &&
          std::exchange(running.reported, task->supplied) != task->supplied) {
        events_.ParcelChanged(parcel.ticket);
      }
    }
    if (stage == parcel.stage) return false;
    if (stage >= Parcel::kLaunched && parcel.stage < Parcel::kLaunched) {
      for (const auto& [lane, task] : running.tasks) {
        if (task->done) parcel.done.push_back({lane->device(), task->done});
      }
    }
    parcel.stage = stage;
    events_.ParcelChanged(parcel.ticket);
    return stage == Parcel::kFinished;
  }

  void Run() {
    prctl(PR_SET_TIMERSLACK, 1000);  // A caller may be waiting for a launch.
    Duration pause = kShortestPause;
    for (bool busy = false; busy || !stop_;) {
      std::vector<std::function<void()>> commands;
      {
        std::unique_lock lock(mutex_);
        posted_.wait_for(lock, busy ? pause : 1h, [this] { return !commands_.empty(); });
        commands.swap(commands_);
      }
      std::lock_guard launching(launch_mutex);
      bool changed = !commands.empty();
      for (auto& command : commands) command();
      busy = false;
      for (auto& [key, entry] : lanes_) {
        changed |= entry.lane.Step(Clock::now());
        busy |= entry.lane.busy();
      }
      if (changed) {
        for (auto running = parcels_.begin(); running != parcels_.end();) {
          running = Report(running->second) ? parcels_.erase(running) : std::next(running);
        }
        for (auto& [key, entry] : lanes_) {
          if (entry.lane.failure() && key.direction != Direction::kLocal &&
              !std::exchange(entry.peer_knows, true)) {
            Tell(Word::kAborted, key, {}, entry.lane.failure()->message);
          }
        }
      }
      pause = changed ? kShortestPause : std::min(pause + pause / 4, kLongestPause);
    }
  }

  TransportEvents& events_;
  std::shared_ptr<cuda::Devices> devices_;
  std::mutex mutex_;
  std::condition_variable posted_;
  std::vector<std::function<void()>> commands_;

  // The thread's own.
  std::map<Key, Entry> lanes_;
  std::map<uint64_t, Running> parcels_;
  bool stop_ = false;
  std::thread thread_;
};

}  // namespace

std::unique_ptr<DeviceTransport> MakeNcclTransport(TransportEvents& events,
                                                   std::shared_ptr<cuda::Devices> devices) {
  return std::make_unique<NcclTransport>(events, std::move(devices));
}

}  // namespace xhost
