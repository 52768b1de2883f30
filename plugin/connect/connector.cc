// The connector's loop, and its listening side.
#include "connect/connector.h"

#include <poll.h>

#include <bit>

#include "base/text.h"
#include "base/thread.h"
#include "net/socket.h"
#include "transport/tcp.h"

namespace xhost {
namespace {

// These bound what strangers can tie up. A real peer that is dropped dials again.
constexpr Duration kGreetingTime = 10s;
constexpr size_t kMaxGuests = 128;

}  // namespace

Connector::Connector(const Options& options, Listeners listeners, Waker waker, Events& events)
    : options_(options),
      listeners_(std::move(listeners)),
      events_(events),
      inbox_(std::move(waker)),
      directory_(options, listeners_.card.Encode(), [this](int peer, std::string card) {
        inbox_.Post([=, this] { OnCard(peer, card); });
      }) {
  thread_ = StartThread("xhost-connect", [this] { Run(); });
}

Connector::~Connector() {
  inbox_.Post([this] { stop_ = true; });
  thread_.join();
}

void Connector::Want(int peer) {
  inbox_.Post([=, this] {
    Contact& contact = contacts_[peer];
    contact.wanted = !contact.connected;
    if (contact.wanted && !contact.card) directory_.Want(peer);
  });
}

void Connector::Forget(int peer) {
  inbox_.Post([=, this] {
    contacts_[peer].wanted = false;
    directory_.Forget(peer);
  });
}

void Connector::WantStripes(int peer, int count) {
  inbox_.Post([=, this] {
    contacts_[peer].stripes_to_dial = count;
    if (!contacts_[peer].card) directory_.Want(peer);
  });
}

void Connector::Run() {
  std::vector<pollfd> watched;
  for (inbox_.RunAll(); !stop_; inbox_.RunAll()) {
    Time wake = StartDueDials();
    bool accepting = Clock::now() >= accept_again_at_;
    if (!accepting) wake = std::min(wake, accept_again_at_);
    if (!incoming_.empty()) wake = std::min(wake, incoming_.front().expires);

    watched = {{inbox_.fd(), POLLIN, 0},
               {accepting ? listeners_.tcp.get() : -1, POLLIN, 0},
               {accepting ? listeners_.local.get() : -1, POLLIN, 0}};
    for (const Outgoing& dial : outgoing_) {
      watched.push_back(
          {dial.socket.get(), static_cast<short>(dial.greeted ? POLLIN : POLLOUT), 0});
    }
    for (const Incoming& guest : incoming_) watched.push_back({guest.socket.get(), POLLIN, 0});
    poll(watched.data(), watched.size(), MillisecondsUntil(wake));

    const pollfd* next = watched.data() + 3;
    outgoing_.remove_if([&](Outgoing& dial) { return next++->revents && ContinueDial(dial); });
    incoming_.remove_if([&](Incoming& guest) { return next++->revents && ContinueAccept(guest); });
    if (watched[1].revents) AcceptFrom(listeners_.tcp, false);
    if (watched[2].revents) AcceptFrom(listeners_.local, true);
    while (incoming_.size() > kMaxGuests ||
           (!incoming_.empty() && incoming_.front().expires <= Clock::now())) {
      Drop("it stayed silent");
      incoming_.pop_front();
    }
  }
}

void Connector::AcceptFrom(const Fd& listener, bool local) {
  for (size_t i = 0; i < kMaxGuests / 4; ++i) {
    Fd socket = Accept(listener);
    if (socket) {
      incoming_.push_back({std::move(socket), local, Clock::now() + kGreetingTime, {}, {}});
    } else if (errno == EAGAIN) {
      return;
    } else if (errno != ECONNABORTED && errno != EINTR) {
      events_.Log(JaxXhost_NoticeWarning, SystemError("cannot accept a connection").message);
      accept_again_at_ = Clock::now() + 1s;
      return;
    }
  }
}

bool Connector::ContinueAccept(Incoming& guest) {
  std::span bytes(reinterpret_cast<char*>(&guest.hello), sizeof guest.hello);
  ssize_t count = ReceiveWithFd(guest.socket, bytes.subspan(guest.got), guest.memory);
  if (count <= 0) return count == 0 || errno != EAGAIN;
  guest.got += count;
  if (guest.got < bytes.size() && guest.hello.magic == Hello::kMagic) return false;
  if (const char* why = guest.hello.Objection(listeners_.card, options_.rank, options_.size)) {
    Drop(why);
  } else {
    Admit(guest);
  }
  return true;
}

void Connector::Admit(Incoming& guest) {
  const Hello& hello = guest.hello;
  auto answer = [&](const Magic& verdict) { return SendWithFd(guest.socket, verdict, {}); };
  if (hello.stripe != Hello::kMain) {
    if (guest.local || !answer(kAccepted)) return;
    events_.StripeConnected(hello.from, Direction::kReceive, hello.stripe,
                            MakeTcpStream(std::move(guest.socket)));
    return;
  }

  Contact& contact = contacts_[hello.from];
  if (contact.connected || (options_.rank < hello.from && IsDialing(hello.from))) {
    answer(kCrossed);
    return;
  }
  std::unique_ptr<Stream> stream;
  if (guest.local) {
    auto rings = SharedRings::Map(guest.memory, false);
    if (!answer(rings ? kAccepted : kNoMemory) || !rings) return;
    stream = std::move(*rings).IntoStream(std::move(guest.socket));
  } else {
    if (!answer(kAccepted)) return;
    stream = MakeTcpStream(std::move(guest.socket));
  }
  contact.connected = true;
  contact.wanted = false;
  directory_.Forget(hello.from);
  std::erase_if(outgoing_, [&](const Outgoing& dial) { return dial.peer == hello.from; });
  events_.Connected(hello.from, std::move(stream), hello.stripes);
}

// Logs the 1st, 2nd, 4th, 8th... so that a port scan cannot flood the log.
void Connector::Drop(const char* why) {
  if (!std::has_single_bit(++dropped_)) return;
  events_.Log(JaxXhost_NoticeWarning,
              Cat("dropped a connection from a stranger: ", why, " (", dropped_, " so far)"));
}

}  // namespace xhost
