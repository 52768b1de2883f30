// Groups of peers that join and leave an open session. See connect/guests.h.
#include "engine/engine.h"

namespace xhost {

Result<Engine::Joined> Engine::Join(Guests::Group group) {
  XHOST_ASSIGN(token, RandomHex(kTokenBytes));
  Lock lock(mutex_);
  if (closing_) return Closed();
  Card card = card_;
  card.token = group.token = token;
  return Joined{options_.guests->Add(std::move(group)), card.Encode()};
}

void Engine::Introduce(int first, std::vector<std::string> cards) {
  Lock lock(mutex_);
  if (closing_ || !options_.Knows(first)) return;
  const int end = first + static_cast<int>(cards.size());
  options_.guests->Introduce(first, std::move(cards));
  // It dials at once, since a guest that cannot reach us would otherwise wait for our first call.
  for (int rank = first; rank < end; ++rank) connector_->WantNow(rank);
}

void Engine::Leave(int first, int count) {
  Lock lock(mutex_);
  if (closed_) return;
  if (options_.Knows(first)) {
    Driving driving(*this);
    for (int rank = first; rank < first + count; ++rank) {
      Peer& peer = PeerOf(rank);
      peer.SayGoodbye();
      peer.Flush(Clock::now());
      peer.Lose({JaxXhost_Cancelled, "the connection was closed here"});
    }
    std::erase_if(connected_, [](Peer* peer) { return !peer->connected(); });
    options_.guests->Remove(first);  // First, so that the connector admits none of them again.
    for (int rank = first; rank < first + count; ++rank) connector_->Remove(rank);
    Propagate();
  }
  // A GPU stream may still be using the memory of a call that has failed.
  auto with_them = [&](const Message& m) { return m.peer() >= first && m.peer() < first + count; };
  Wait(lock, Time::max(), Clock::now(), [&] {
    return closed_ || std::ranges::all_of(ledger_.calls(), [&](const auto& call) {
             return std::ranges::none_of(call.first->messages, with_them);
           });
  });
  if (!closed_) peers_.erase(peers_.lower_bound(first), peers_.lower_bound(first + count));
}

}  // namespace xhost
