#include "transport/stripes.h"

#include <sys/epoll.h>

#include <array>
#include <map>

#include "base/fd.h"
#include "base/inbox.h"
#include "base/thread.h"

namespace xhost {

Failure Confirm(Parcel& receive, uint64_t bytes) {
  uint64_t total = receive.confirmed += bytes;
  if (total < bytes || total > receive.moved) return ProtocolError("it confirmed unsent bytes");
  return {};
}

class Stripes::Worker {
 public:
  Worker(Stripes& owner, Waker waker, Fd epoll)
      : owner_(owner), inbox_(std::move(waker)), epoll_(std::move(epoll)) {
    Watch(inbox_.fd(), nullptr);
    thread_ = StartThread("xhost-stripe", [this] { Run(); });
  }

  ~Worker() {
    inbox_.Post([this] { stop_ = true; });
    thread_.join();
  }

  void Add(int peer, Direction direction, std::unique_ptr<Stream> stream,
           std::shared_ptr<Traffic> traffic) {
    inbox_.Post([=, this, stream = std::move(stream)]() mutable {
      auto [stripe, added] = stripes_.try_emplace({peer, direction}, owner_, peer, traffic);
      if (!added) return;
      Watch(stream->fd(), stream.get());
      stripe->second.connection.Attach(std::move(stream));
    });
  }

  void Drop(int peer) {
    inbox_.Post([=, this] {
      for (Direction direction : {Direction::kSend, Direction::kReceive}) {
        if (auto stripe = stripes_.find({peer, direction}); stripe != stripes_.end())
          Remove(stripe, {});
      }
    });
  }

  void Send(std::shared_ptr<Parcel> parcel, uint64_t begin, uint64_t end) {
    inbox_.Post([=, this] {
      auto stripe = stripes_.find({parcel->peer, Direction::kSend});
      if (stripe != stripes_.end())
        return stripe->second.connection.SubmitRange(parcel, begin, end);
      owner_.events_.ParcelChanged(parcel->ticket,
                                   Error{JaxXhost_PeerFailed, "a connection is gone"});
    });
  }

 private:
  struct Stripe final : Connection::Handler {
    Stripe(Stripes& stripes, int from, std::shared_ptr<Traffic> traffic)
        : owner(stripes), peer(from), connection(*this, std::move(traffic)) {}

    Failure OnFrame(const FrameHeader&, std::string_view) override {
      return ProtocolError("a control frame on a data connection");
    }
    std::shared_ptr<Parcel> FindReceive(uint64_t id) override {
      return owner.FindReceive(peer, id);
    }
    Failure OnConfirmed(uint64_t id, uint64_t bytes) override {
      std::shared_ptr<Parcel> parcel = FindReceive(id);
      if (!parcel) return {};
      XHOST_TRY(Confirm(*parcel, bytes));
      if (parcel->confirmed == parcel->payload.size()) owner.events_.ParcelChanged(parcel->ticket);
      return {};
    }

    void OnRangeWritten(const Parcel& parcel) override {
      owner.events_.ParcelChanged(parcel.ticket);
    }

    Stripes& owner;
    int peer;
    Connection connection;
  };
  using Table = std::map<std::pair<int, Direction>, Stripe>;

  void Watch(int fd, Stream* stream) {
    epoll_event event{EPOLLIN | EPOLLET | (stream ? EPOLLOUT | EPOLLRDHUP : 0u), {stream}};
    epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &event);
  }

  // A parcel that was fully written may well have arrived: the main connection will tell.
  Table::iterator Remove(Table::iterator stripe, const Failure& why) {
    auto [peer, direction] = stripe->first;
    if (direction == Direction::kSend) owner_.Retire(peer, this);
    epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, stripe->second.connection.stream()->fd(), nullptr);
    for (const auto& parcel : stripe->second.connection.Detach()) {
      if (why)
        owner_.events_.ParcelChanged(parcel->ticket, Error{JaxXhost_PeerFailed, why->message});
    }
    // Here it cannot: the sender takes for delivered what we have had to throw away.
    if (why && why->code == JaxXhost_Mismatch && direction == Direction::kReceive) {
      owner_.FailReceives(peer, {JaxXhost_PeerFailed, why->message});
    }
    return stripes_.erase(stripe);
  }

  void Run() {
    std::array<epoll_event, 64> events;
    for (bool idle = false; !stop_;) {
      int count = epoll_wait(epoll_.get(), events.data(), events.size(), idle ? -1 : 0);
      for (int i = 0; i < count; ++i) {
        if (auto* stream = static_cast<Stream*>(events[i].data.ptr)) {
          stream->OnEvents(events[i].events);
        }
      }
      inbox_.RunAll();
      idle = true;
      Time now = Clock::now();
      for (auto stripe = stripes_.begin(); stripe != stripes_.end();) {
        Connection& connection = stripe->second.connection;
        if (Result<bool> read = connection.Read(now); !read) {
          stripe = Remove(stripe, read.error());
          continue;
        }
        connection.Write(now);
        idle &= connection.stream()->PrepareToSleep(connection.has_output());
        ++stripe;
      }
    }
  }

  Stripes& owner_;
  Inbox inbox_;
  Fd epoll_;
  Table stripes_;
  bool stop_ = false;
  std::thread thread_;
};

Stripes::Stripes(TransportEvents& events, int workers) : events_(events), workers_(workers) {}
Stripes::~Stripes() = default;

Failure Stripes::AddStripe(int peer, Direction direction, int index, std::unique_ptr<Stream> stream,
                           std::shared_ptr<Traffic> traffic) {
  std::unique_ptr<Worker>& worker = workers_[index];
  if (!worker) {
    XHOST_ASSIGN(waker, Waker::Create());
    Fd epoll = Fd::Open([] { return epoll_create1(EPOLL_CLOEXEC); });
    if (!epoll) return SystemError("epoll_create1");
    worker = std::make_unique<Worker>(*this, std::move(waker), std::move(epoll));
  }
  std::lock_guard lock(mutex_);  // So that the stripe cannot be retired before it is listed.
  worker->Add(peer, direction, std::move(stream), std::move(traffic));
  if (direction == Direction::kSend) stripes_to_[peer].push_back(worker.get());
  return {};
}

void Stripes::Retire(int peer, Worker* worker) {
  std::lock_guard lock(mutex_);
  auto found = stripes_to_.find(peer);
  if (found == stripes_to_.end()) return;
  std::erase(found->second, worker);
  // An open session has new peers all the time, so nothing may stay of one that has left.
  if (found->second.empty()) stripes_to_.erase(found);
}

void Stripes::FailReceives(int peer, const Error& why) {
  std::lock_guard lock(mutex_);
  for (const auto& [id, receive] : receives_) {
    if (receive->peer == peer && receive->confirmed < receive->payload.size()) {
      events_.ParcelChanged(receive->ticket, why);
    }
  }
}

void Stripes::DropPeer(int peer) {
  for (const auto& worker : workers_) {
    if (worker) worker->Drop(peer);
  }
}

void Stripes::Submit(std::shared_ptr<Parcel> receive) {
  std::lock_guard lock(mutex_);
  receives_[receive->id] = receive;
}

bool Stripes::TrySend(const std::shared_ptr<Parcel>& parcel, uint64_t begin) {
  std::lock_guard lock(mutex_);
  auto found = stripes_to_.find(parcel->peer);
  if (found == stripes_to_.end()) return false;
  const std::vector<Worker*>& stripes = found->second;
  uint64_t end = parcel->payload.supplied();
  uint64_t share = ((end - begin) / stripes.size() / 4096 + 1) * 4096;
  for (size_t i = 0; begin < end; ++i, begin += share) {
    stripes[i]->Send(parcel, begin, std::min(end, begin + share));
  }
  return true;
}

void Stripes::Forget(const Parcel& receive) {
  std::lock_guard lock(mutex_);
  receives_.erase(receive.id);
}

std::shared_ptr<Parcel> Stripes::FindReceive(int peer, uint64_t id) {
  std::lock_guard lock(mutex_);
  auto found = receives_.find(id);
  return found != receives_.end() && found->second->peer == peer ? found->second : nullptr;
}

}  // namespace xhost
