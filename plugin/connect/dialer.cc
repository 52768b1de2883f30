// The connector's dialing side.
#include "base/text.h"
#include "connect/connector.h"
#include "net/socket.h"

namespace xhost {
namespace {

// How long a peer on another host may refuse us before we take it for ended. Behind NAT its address
// may lead to somebody else, while its own dial is on the way.
constexpr Duration kRefusalGrace = 3s;

}  // namespace

bool Connector::IsDialing(int peer) const {
  return std::ranges::any_of(outgoing_, [&](const Outgoing& dial) { return dial.peer == peer; });
}

void Connector::GiveUp(int peer, std::string why) {
  contacts_[peer].wanted = false;
  events_.Unreachable(peer, std::move(why), true);
}

std::string Connector::Attempts(const Contact& contact) const {
  std::string text;
  for (const auto& [address, outcome] : contact.targets) {
    text += Cat(text.empty() ? "connecting to " : ", and to ", address.ToString(), ": ",
                outcome.empty() ? "no answer yet" : outcome);
  }
  return text;
}

std::string Connector::Obstacle(const std::string& attempts) const {
  return Cat(attempts, "; nor has it reached this process at ", listeners_.card.ToDial(),
             ". One of the two must be able to dial the other: JAX_XHOST_PORTS fixes the ports to "
             "open in a firewall, JAX_XHOST_INTERFACE chooses the network, and JAX_XHOST_ADVERTISE "
             "gives the address to dial through NAT");
}

void Connector::OnEntry(int peer, Directory::Entry entry) {
  if (!options_.Knows(peer)) return;
  auto& [card, addresses] = entry;
  if (!card) return GiveUp(peer, card.error().message);
  if ((card->encrypt && options_.transport == "rdma") ||
      (options_.encrypt && card->transport == "rdma")) {
    return GiveUp(peer,
                  "one end is set to encrypt and the other to 'rdma', which cannot be encrypted; "
                  "give both the same JAX_XHOST_ENCRYPT and JAX_XHOST_TRANSPORT");
  }
  Contact& contact = contacts_[peer];
  contact.card = *card;
  if (!addresses) {
    events_.Unreachable(peer, Obstacle(addresses.error().message), false);
  } else if (contact.targets.empty()) {
    for (const Address& address : *addresses) contact.targets.push_back({address});
  }
  if (!listeners_.local) {
    contact.no_shm = "here " + listeners_.no_shm;
  } else if (card->host_id != listeners_.card.host_id) {
    contact.no_shm = "the two are on different hosts or in different containers";
  } else if (card->local_socket == "-") {
    contact.no_shm = "the peer is set to 'tcp' or has no shared memory";
  }
}

// Returns when to look again.
Time Connector::StartDueDials() {
  Time now = Clock::now();
  Time wake = now + 1h;
  for (auto& [peer, contact] : contacts_) {
    if (!contact.card || (contact.targets.empty() && !contact.no_shm.empty())) continue;
    while (contact.stripes_to_dial && !contact.targets.empty())
      StartDial(peer, --contact.stripes_to_dial);
    if (!contact.wanted || IsDialing(peer)) continue;
    if (contact.retry_at <= now) StartDial(peer, Hello::kMain);
    if (contact.wanted && !IsDialing(peer)) wake = std::min(wake, contact.retry_at);
  }
  return wake;
}

void Connector::StartDial(int peer, int stripe) {
  Contact& contact = contacts_[peer];
  Outgoing dial{{}, peer, stripe};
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
    if (contact.targets.empty()) return;
    events_.Log(JaxXhost_NoticeDebug,
                Cat("dialing ", options_.PeerName(peer), " over TCP, because ", contact.no_shm));
    events_.Unreachable(peer, Obstacle(Attempts(contact)), false);
  }
  dial.socket =
      Dial(dial.rings ? Address::Unix(contact.card->local_socket) : contact.targets[0].address);
  if (dial.socket) {
    outgoing_.push_back(std::move(dial));
  } else {
    DialFailed(dial, errno);
  }
}

bool Connector::ContinueDial(Outgoing& dial) {
  const Card& card = *contacts_[dial.peer].card;
  if (!std::exchange(dial.reached, true)) {
    if (int error = DialResult(dial.socket)) {
      DialFailed(dial, error);
      return true;
    }
    const std::string* key = options_.encrypt || card.encrypt ? &card.key : nullptr;
    if (Failure failure = dial.rings ? Failure() : dial.OpenStream(key, true)) {
      GiveUp(dial.peer, failure->message);
      return true;
    }
    events_.Unreachable(dial.peer, "", false);  // If it stays silent, the network is not to blame.
  }

  Result<size_t> count = dial.Hear(std::span(dial.answer).subspan(dial.got));
  if (!count) {
    DialFailed(dial, ECONNRESET, count.error().message);
    return true;
  }
  if (!dial.greeted && dial.open() && !Greet(dial)) {
    DialFailed(dial, dial.rings && errno != EPIPE ? errno : ECONNRESET);
    return true;
  }
  if ((dial.got += *count) < sizeof(Magic)) return false;
  OnAnswer(dial);
  return true;
}

bool Connector::Greet(Outgoing& dial) {
  Hello hello{
      .from = options_.OwnRank(dial.peer), .stripe = dial.stripe, .stripes = options_.stripes};
  contacts_[dial.peer].card->token.copy(hello.token.data(), kTokenBytes);
  dial.greeted = true;
  return dial.Say({reinterpret_cast<char*>(&hello), sizeof hello}, dial.memory);
}

void Connector::OnAnswer(Outgoing& dial) {
  Contact& contact = contacts_[dial.peer];
  if (dial.answer == kNoMemory) {
    contact.no_shm = "the peer cannot map shared memory";
  } else if (dial.answer != kAccepted) {
    DialFailed(dial, dial.answer == kCrossed ? EALREADY : EPROTO);
  } else if (dial.stripe != Hello::kMain) {
    events_.StripeConnected(dial.peer, Direction::kSend, dial.stripe, std::move(dial.stream));
  } else {
    contact.connected = true;
    contact.wanted = false;
    events_.Connected(dial.peer,
                      dial.rings ? std::move(*dial.rings).IntoStream(std::move(dial.socket))
                                 : std::move(dial.stream),
                      contact.card->stripes);
  }
}

void Connector::DialFailed(const Outgoing& dial, int error, const std::string& detail) {
  Contact& contact = contacts_[dial.peer];
  std::string why = error == EACCES  ? "a firewall refuses it"
                    : detail.empty() ? std::generic_category().message(error)
                                     : detail;
  if (dial.stripe != Hello::kMain) {
    return events_.Log(JaxXhost_NoticeDebug, Cat("going on with fewer stripes: connecting to ",
                                                 contact.card->ToDial(), ": ", why));
  }
  if (dial.rings && error != EAGAIN && error != EALREADY && error != ECONNRESET) {
    contact.no_shm = "its local socket does not answer (it has ended, or is in another container)";
    return;
  }
  contact.retry_at = Clock::now() + contact.pause;
  contact.pause = std::min<Duration>(2 * contact.pause, 250ms);
  if (dial.rings || error == EALREADY) return;

  // With fixed ports, whoever hung up may be the peer's next session, which the store would tell.
  if (error == ECONNRESET) directory_.Want(dial.peer);
  contact.targets[0].outcome = why;
  std::string attempts = Attempts(contact);
  std::rotate(contact.targets.begin(), contact.targets.begin() + 1, contact.targets.end());

  const Card& card = *contact.card;
  bool here = card.host_id == listeners_.card.host_id, as_bound = card.advertised.empty();
  // Another host's loopback is not ours, so a refusal there was not the peer's.
  bool refused = error == ECONNREFUSED && (here || !as_bound || !card.address.loopback());
  if (!refused) contact.give_up_at = Time::max();
  if (refused) contact.give_up_at = std::min(contact.give_up_at, Clock::now() + kRefusalGrace);
  constexpr char kEnded[] = "; it has exited, been killed or called shutdown()";
  if (refused && here && as_bound) {
    GiveUp(dial.peer, attempts + kEnded);
  } else if (Clock::now() >= contact.give_up_at) {
    GiveUp(dial.peer, Obstacle(attempts + kEnded + ", or is not at that address"));
  } else {
    events_.Unreachable(dial.peer, Obstacle(attempts), false);
  }
}

}  // namespace xhost
