// The connector's loop, and its listening side.
#include "connect/connector.h"

#include <poll.h>

#include <bit>

#include "base/text.h"
#include "base/thread.h"
#include "net/socket.h"
#include "net/tls.h"

namespace xhost {
namespace {

// These bound what strangers can tie up. A real peer that is dropped dials again.
constexpr Duration kGreetingTime = 10s;
constexpr size_t kMaxGuests = 128;
// A peer that finds time to dial this often, over 2 s, would have answered a Hello that it had got.
constexpr int kMaxWins = 12;

}  // namespace

Connector::Connector(const Options& options, Listeners listeners, Waker waker, Events& events)
    : options_(options),
      listeners_(std::move(listeners)),
      events_(events),
      inbox_(std::move(waker)),
      directory_(options, listeners_.card.Encode(), [this](int peer, Directory::Entry entry) {
        inbox_.Post([=, this] { OnEntry(peer, entry); });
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

void Connector::WantNow(int peer) {
  inbox_.Post([=, this] { directory_.Forget(peer); });
  Want(peer);
}

void Connector::Remove(int peer) {
  inbox_.Post([=, this] {
    contacts_.erase(peer);
    directory_.Forget(peer);
    std::erase_if(outgoing_, [&](const Outgoing& dial) { return dial.peer == peer; });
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
      watched.push_back({dial.fd(), static_cast<short>(dial.reached ? POLLIN : POLLOUT), 0});
    }
    for (const Incoming& guest : incoming_) watched.push_back({guest.fd(), POLLIN, 0});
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
      incoming_.push_back({{std::move(socket)}, local, Clock::now() + kGreetingTime});
    } else if (errno == EAGAIN) {
      return;
    } else if (errno != ECONNABORTED && errno != EINTR) {
      events_.Log(JaxXhost_NoticeWarning, SystemError("cannot accept a connection").message);
      accept_again_at_ = Clock::now() + 1s;
      return;
    }
  }
}

// The dialer chooses TLS, having seen both ends' wishes. Its first byte shows the choice.
Failure Connector::OpenGuest(Incoming& guest) {
  char first = 0;
  recv(guest.fd(), &first, 1, MSG_PEEK);
  guest.encrypted = first == kTlsFirstByte;
  return guest.OpenStream(guest.encrypted ? &listeners_.card.key : nullptr, false);
}

bool Connector::ContinueAccept(Incoming& guest) {
  Failure failure = guest.local || guest.stream ? Failure() : OpenGuest(guest);
  std::span bytes(reinterpret_cast<char*>(&guest.hello), sizeof guest.hello);
  Result<size_t> count = failure ? *failure : guest.Hear(bytes.subspan(guest.got));
  if (!count) {
    if (failure || count.error().code == JaxXhost_Mismatch) Drop(count.error().message);
    return true;
  }
  guest.got += *count;
  if (guest.got < bytes.size() && guest.hello.magic == Hello::kMagic) return false;
  const Hello& hello = guest.hello;
  if (options_.guests && hello.magic == Hello::kMagic) {
    // An unknown token is no news here: a dial may still be under way when its group leaves.
    if (auto peer = options_.guests->Identify(hello, listeners_.card)) Admit(guest, *peer);
  } else if (const char* why = hello.Objection(listeners_.card, options_.rank, options_.size)) {
    Drop(why);
  } else {
    Admit(guest, hello.from);
  }
  return true;
}

void Connector::Admit(Incoming& guest, int peer) {
  const Hello& hello = guest.hello;
  Contact& contact = contacts_[peer];
  bool must_encrypt = options_.encrypt || (contact.card && contact.card->encrypt);
  if (must_encrypt && !guest.local && !guest.encrypted) return Drop("it does not encrypt");
  if (hello.stripe != Hello::kMain) {
    if (guest.local || !guest.Say(kAccepted)) return;
    events_.StripeConnected(peer, Direction::kReceive, hello.stripe, std::move(guest.stream));
    return;
  }

  // A dial that has not got as far as its Hello may be stuck at a firewall, and yields. So in the
  // end does one that has reached somebody else, who stays silent.
  auto wins = [&](Outgoing& dial) {
    return dial.peer == peer && dial.greeted && ++dial.wins <= kMaxWins;
  };
  bool leads = options_.OwnRank(peer) < hello.from;
  if (contact.connected || (leads && std::ranges::any_of(outgoing_, wins))) {
    guest.Say(kCrossed);
    return;
  }
  if (guest.local) {
    auto rings = SharedRings::Map(guest.memory, false);
    if (!guest.Say(rings ? kAccepted : kNoMemory) || !rings) return;
    guest.stream = std::move(*rings).IntoStream(std::move(guest.socket));
  } else if (!guest.Say(kAccepted)) {
    return;
  }
  contact.connected = true;
  contact.wanted = false;
  directory_.Forget(peer);
  std::erase_if(outgoing_, [&](const Outgoing& dial) { return dial.peer == peer; });
  events_.Connected(peer, std::move(guest.stream), hello.stripes);
}

// Logs the 1st, 2nd, 4th, 8th... so that a port scan cannot flood the log.
void Connector::Drop(std::string_view why) {
  if (!std::has_single_bit(++dropped_)) return;
  events_.Log(JaxXhost_NoticeWarning,
              Cat("dropped a connection from a stranger: ", why, " (", dropped_, " so far)"));
}

}  // namespace xhost
