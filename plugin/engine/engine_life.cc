// Starting and closing a session.
#include <sys/epoll.h>

#include "engine/engine.h"

namespace xhost {
namespace {

// How long closing tries to deliver its last words to peers that are slow, or not yet connected.
constexpr Duration kLinger = 2s;
// How many peers at once an open session sizes a fabric's queues for.
constexpr int kExpectedGuests = 256;

Error Closing() {
  return {JaxXhost_Cancelled, "the process exited, called shutdown() or closed the link"};
}

}  // namespace

Engine::Engine(Options options, DeviceFactory make_device, Waker waker, Waker thread_alarm,
               Waker caller_alarm, Fd epoll)
    : options_(std::move(options)),
      make_device_(std::move(make_device)),
      notices_(options_.reports),
      inbox_(std::move(waker)),
      thread_bed_{std::move(thread_alarm)},
      caller_bed_{std::move(caller_alarm)},
      epoll_(std::move(epoll)),
      ledger_(options_, [this](const Message& message) { return LastProgress(message); }),
      stripes_(std::in_place, static_cast<TransportEvents&>(*this), options_.stripes),
      services_{options_,
                ledger_,
                notices_,
                *stripes_,
                [this]() -> DeviceTransport& {
                  if (!device_) device_ = make_device_(*this);
                  return *device_;
                },
                [this](int peer, int count) { connector_->WantStripes(peer, count); }} {}

Result<std::shared_ptr<Engine>> Engine::Create(Options options, DeviceFactory make_device) {
  if (!options.interface.empty()) {  // A wrong setting is an error even where it is not needed.
    if (auto chosen = ChooseInterface(options.interface, ""); !chosen) return chosen.error();
  }
  XHOST_ASSIGN(waker, Waker::Create());
  XHOST_ASSIGN(thread_alarm, Waker::Create());
  XHOST_ASSIGN(caller_alarm, Waker::Create());
  Fd epoll = Fd::Open([] { return epoll_create1(EPOLL_CLOEXEC); });
  if (!epoll) return SystemError("epoll_create1");
  std::shared_ptr<Engine> engine(new Engine(std::move(options), std::move(make_device),
                                            std::move(waker), std::move(thread_alarm),
                                            std::move(caller_alarm), std::move(epoll)));
  if (engine->options_.size > 1 || engine->options_.guests) {
    if (engine->options_.transport == "rdma") XHOST_TRY(engine->OpenRdma());
    XHOST_ASSIGN(listeners, Listeners::Open(engine->options_));
    XHOST_ASSIGN(connector_waker, Waker::Create());
    engine->card_ = listeners.card;
    engine->listen_address_ = listeners.card.address.ToString();
    engine->Log(JaxXhost_NoticeDebug,
                Cat("listening on ", engine->listen_address_, " (", listeners.interface, ")"));
    engine->connector_ = std::make_unique<Connector>(engine->options_, std::move(listeners),
                                                     std::move(connector_waker),
                                                     static_cast<Connector::Events&>(*engine));
  }
  engine->thread_ = StartThread("xhost-engine", [self = engine.get()] { self->Run(); });
  return engine;
}

Failure Engine::OpenRdma() {
  XHOST_ASSIGN(chosen, ChooseInterface(options_.interface, options_.route_to));
  int peers = options_.guests ? kExpectedGuests : options_.size - 1;
  XHOST_ASSIGN(fabric, rdma::OpenFabric(chosen.address.host(), peers, options_.rank));
  if (fabric->software && !std::getenv("FI_PROVIDER")) {
    Log(JaxXhost_NoticeWarning,
        "libfabric found no RDMA device, so the rdma transport runs in software, more slowly than "
        "tcp. Set FI_PROVIDER=tcp if that is intended");
  }
  Log(JaxXhost_NoticeDebug, "rdma: " + fabric->description);
  services_.rdma.emplace(std::move(fabric), static_cast<TransportEvents&>(*this));
  return {};
}

Engine::~Engine() { Close(); }

void Engine::CancelPending(bool all) {
  closing_ = true;
  Driving driving(*this);
  Poll(true);
  for (const auto& [key, call] : ledger_.calls()) {
    for (Message& message : call->messages) {
      bool unmatched =
          message.direction() == Direction::kReceive && message.state < Message::kMoving;
      if (!message.orphan && (all || unmatched || message.parcel->connect_only))
        Fail(message, Closing());
    }
  }
  Propagate();
}

bool Engine::AllReleased() const {
  return closed_ || std::ranges::all_of(ledger_.calls(),
                                        [](const auto& call) { return call.first->released; });
}

bool Engine::Drain(Duration limit) {
  Lock lock(mutex_);
  if (!closing_) CancelPending(false);
  return Wait(lock, Clock::now() + limit, {}, [this] { return AllReleased(); });
}

void Engine::Close() {
  std::lock_guard only_one(close_mutex_);
  Lock lock(mutex_);
  if (closed_) return;
  CancelPending(true);
  {
    // What it waits for here raises no event, so it looks again and again.
    Driving driving(*this);
    auto drive_until = [&](Time deadline, const auto& done) {
      while (!done() && Clock::now() < deadline) {
        Duration pause = Poll(true) ? 0us : Clock::now() < last_progress_ + 100ms ? 200us : 10ms;
        lock.unlock();
        std::this_thread::sleep_for(pause);
        lock.lock();
      }
    };
    drive_until(Time::max(), [this] { return AllReleased(); });

    Time linger = Clock::now() + kLinger;
    drive_until(linger, [this] {
      return std::ranges::all_of(peers_, [](const auto& entry) {
        const Peer& peer = entry.second;
        return peer.connected() || peer.lost() || !peer.has_last_words();
      });
    });
    for (Peer* peer : connected_) peer->SayGoodbye();
    Flush();
    drive_until(linger, [this] {
      return std::ranges::all_of(connected_, [](const Peer* peer) {
        return !peer->connection().has_output() && peer->connection().stream()->Delivered();
      });
    });
    for (auto& [rank, peer] : peers_) peer.Lose(Closing());
    connected_.clear();
    services_.rdma.reset();
    Propagate();
    closed_ = true;
    driving.Resign();
  }
  changed_.notify_all();
  std::unique_ptr<DeviceTransport> device = std::move(device_);
  lock.unlock();

  // Nobody polls any more, so what these threads still post is never run.
  if (thread_.joinable()) thread_.join();
  connector_.reset();
  device.reset();
  stripes_.reset();
  inbox_.Clear();
  CloseDescriptors();
  notices_.Close();
}

// Events keep the engine alive, perhaps for long, so this cannot be left to the destructor.
void Engine::CloseDescriptors() {
  Lock lock(mutex_);
  while (caller_bed_.taken) mutex_.LetOthersIn(true);  // It has been woken, and is about to leave.
  inbox_.Close();
  thread_bed_.alarm.Close();
  caller_bed_.alarm.Close();
  epoll_ = {};
}

}  // namespace xhost
