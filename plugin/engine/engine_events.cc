// What other threads report to the engine. Each task runs later, under the engine's lock.
#include <sys/epoll.h>

#include "engine/engine.h"

namespace xhost {

void Engine::Connected(int rank, std::unique_ptr<Stream> stream, int stripes) {
  inbox_.Post([=, this, stream = std::move(stream)]() mutable {
    if (!options_.Knows(rank)) return;
    Peer& peer = PeerOf(rank);
    if (peer.lost()) return;
    // A ring's socket is never short of room, and being told so would wake us for nothing.
    bool polled = stream->traits().polled;
    epoll_event event{EPOLLIN | EPOLLRDHUP | EPOLLET | (polled ? 0u : EPOLLOUT),
                      {.u32 = static_cast<uint32_t>(rank)}};
    if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, stream->fd(), &event) != 0) {
      return peer.Lose(SystemError("epoll_ctl"));
    }
    any_socket_carries_data_ |= !polled;
    Log(JaxXhost_NoticeDebug, Cat("connected to ", peer.name(), " over ", stream->traits().name));
    peer.Attach(std::move(stream), stripes);
    connected_.push_back(&peer);
  });
}

void Engine::StripeConnected(int rank, Direction direction, int index,
                             std::unique_ptr<Stream> stream) {
  inbox_.Post([=, this, stream = std::move(stream)]() mutable {
    if (!options_.Knows(rank)) return;
    Peer& peer = PeerOf(rank);
    if (peer.lost()) return;
    Failure failure =
        stripes_->AddStripe(rank, direction, index, std::move(stream), peer.traffic());
    Log(failure ? JaxXhost_NoticeWarning : JaxXhost_NoticeDebug,
        failure ? "cannot add a stripe: " + failure->message
                : "added a stripe with " + peer.name());
  });
}

void Engine::Unreachable(int rank, std::string why, bool final) {
  inbox_.Post([=, this] {
    if (!options_.Knows(rank)) return;
    Peer& peer = PeerOf(rank);
    peer.obstacle = why;
    if (final && !peer.connected()) {
      peer.Lose({JaxXhost_PeerFailed, Cat("cannot reach ", peer.name(), ": ", why)});
    }
  });
}

void Engine::Log(JaxXhost_NoticeKind level, std::string text) {
  notices_.Post({level, -1, std::move(text)});
}

void Engine::ParcelChanged(uint64_t ticket, Failure failure) {
  inbox_.Post([=, this] {
    Message* message = ledger_.Find(ticket);
    if (!message) return;
    // A disagreement is the better explanation of whatever NCCL made of it.
    if (failure && message->state != Message::kDisputed) {
      Fail(*message,
           {failure->code, Cat("the ", ledger_.Describe(*message), " failed: ", failure->message)});
    }
    Examine(*message);
  });
}

void Engine::SendToPeer(int rank, std::string bytes) {
  inbox_.Post([=, this] {
    if (options_.Knows(rank)) PeerOf(rank).Send(FrameKind::kNccl, 0, bytes);
  });
}

void Engine::DependencyDone(std::shared_ptr<Call> call, Failure failure) {
  inbox_.Post([=, this] {
    if (!ledger_.calls().contains(call.get())) return;
    // A failed dependency stays unmet, so that nothing is ever read from its buffer.
    if (!failure && --call->unmet) return;
    for (Message& message : call->messages) {
      if (failure) {
        Fail(message, *failure);
      } else {
        message.since = Clock::now();
        Examine(message);
      }
    }
  });
}

}  // namespace xhost
