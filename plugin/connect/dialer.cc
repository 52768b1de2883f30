// The connector's dialing side.
#include "base/text.h"
#include "connect/connector.h"
#include "net/socket.h"
#include "transport/tcp.h"

namespace xhost {

bool Connector::IsDialing(int peer) const {
  return std::ranges::any_of(outgoing_, [&](const Outgoing& dial) { return dial.peer == peer; });
}

void Connector::GiveUp(int peer, std::string why) {
  contacts_[peer].wanted = false;
  events_.Unreachable(peer, std::move(why), true);
}

void Connector::OnCard(int peer, const std::string& text) {
  auto card = Card::Decode(text);
  if (!card) return GiveUp(peer, card.error().message);
  Contact& contact = contacts_[peer];
  contact.card = *card;
  if (!listeners_.local) {
    contact.no_shm = "here " + listeners_.no_shm;
  } else if (card->host_id != listeners_.card.host_id) {
    contact.no_shm = "the two are on different hosts";
  } else if (card->local_socket == "-") {
    contact.no_shm = "the peer is set to 'tcp' or has no shared memory";
  }
}

// Returns when to look again.
Time Connector::StartDueDials() {
  Time now = Clock::now();
  Time wake = now + 1h;
  for (auto& [peer, contact] : contacts_) {
    if (!contact.card) continue;
    while (contact.stripes_to_dial) StartDial(peer, --contact.stripes_to_dial);
    if (!contact.wanted || IsDialing(peer)) continue;
    if (contact.retry_at <= now) StartDial(peer, Hello::kMain);
    if (contact.wanted && !IsDialing(peer)) wake = std::min(wake, contact.retry_at);
  }
  return wake;
}

void Connector::StartDial(int peer, int stripe) {
  Contact& contact = contacts_[peer];
  Outgoing dial{peer, stripe, {}, {}, {}};
  if (stripe == Hello::kMain && contact.no_shm.empty()) {
    auto memory = SharedRings::Allocate();
    auto rings = memory ? SharedRings::Map(*memory, true) : memory.error();
    if (rings) {
      dial.memory = std::move(*memory);
      dial.rings = std::move(*rings);
    } else {
      contact.no_shm = rings.error().message;
    }
  }
  if (!dial.rings && stripe == Hello::kMain) {
    if (options_.transport == "shm" || contact.card->transport == "shm") {
      return GiveUp(peer, Cat("the transport is set to 'shm', but ", contact.no_shm,
                              "; use 'auto' on both to allow TCP"));
    }
    events_.Log(JaxXhost_NoticeDebug,
                Cat("dialing ", options_.PeerName(peer), " over TCP, because ", contact.no_shm));
  }
  dial.socket =
      Dial(dial.rings ? Address::Unix(contact.card->local_socket) : contact.card->address);
  if (dial.socket) {
    outgoing_.push_back(std::move(dial));
  } else {
    DialFailed(dial, errno);
  }
}

bool Connector::ContinueDial(Outgoing& dial) {
  Contact& contact = contacts_[dial.peer];
  if (!dial.greeted) {
    Hello hello{.from = options_.rank, .stripe = dial.stripe, .stripes = options_.stripes};
    contact.card->token.copy(hello.token.data(), kTokenBytes);
    int error = DialResult(dial.socket);
    dial.greeted =
        !error &&
        SendWithFd(dial.socket, {reinterpret_cast<char*>(&hello), sizeof hello}, dial.memory);
    if (!dial.greeted) DialFailed(dial, error ? error : errno);
    return !dial.greeted;
  }

  ssize_t count = recv(dial.socket.get(), &dial.answer[dial.got], sizeof(Magic) - dial.got, 0);
  if (count < 0 && errno == EAGAIN) return false;
  if (count > 0 && (dial.got += count) < sizeof(Magic)) return false;
  if (dial.answer == kNoMemory) {
    contact.no_shm = "the peer cannot map shared memory";
  } else if (dial.answer != kAccepted) {
    DialFailed(dial, dial.answer == kCrossed ? EALREADY : ECONNRESET);
  } else if (dial.stripe != Hello::kMain) {
    events_.StripeConnected(dial.peer, Direction::kSend, dial.stripe,
                            MakeTcpStream(std::move(dial.socket)));
  } else {
    contact.connected = true;
    contact.wanted = false;
    events_.Connected(dial.peer,
                      dial.rings ? std::move(*dial.rings).IntoStream(std::move(dial.socket))
                                 : MakeTcpStream(std::move(dial.socket)),
                      contact.card->stripes);
  }
  return true;
}

void Connector::DialFailed(const Outgoing& dial, int error) {
  Contact& contact = contacts_[dial.peer];
  std::string why = SystemError("connecting to " + contact.card->address.ToString(), error).message;
  if (dial.stripe != Hello::kMain) {
    events_.Log(JaxXhost_NoticeDebug, "going on with fewer stripes: " + why);
  } else if (dial.rings && error != EAGAIN && error != EALREADY && error != ECONNRESET &&
             error != EPIPE) {
    contact.no_shm = "its local socket does not answer (it has ended, or is in another container)";
  } else if (error == ECONNREFUSED) {
    GiveUp(dial.peer, why + "; it has exited, been killed or called shutdown()");
  } else {
    events_.Unreachable(dial.peer, why, false);
    contact.retry_at = Clock::now() + contact.pause;
    contact.pause = std::min<Duration>(2 * contact.pause, 250ms);
  }
}

}  // namespace xhost
