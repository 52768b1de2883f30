// Makes connections to peers and takes theirs, on a thread of its own, so that neither a slow
// handshake nor a stranger delays a transfer.
//
// Each end dials as soon as it has a call for the other. If two dials cross, the lower rank's wins.
#pragma once

#include <list>
#include <map>
#include <optional>

#include "base/clock.h"
#include "base/inbox.h"
#include "connect/directory.h"
#include "connect/listeners.h"
#include "transport/shm.h"
#include "transport/transport.h"

namespace xhost {

class Connector {
 public:
  // Called on the connector's thread. They must not block.
  class Events {
   public:
    virtual void Connected(int peer, std::unique_ptr<Stream> stream, int stripes) = 0;
    virtual void StripeConnected(int peer, Direction, int index, std::unique_ptr<Stream>) = 0;
    // With `final`, the peer will never be reached; otherwise we keep trying.
    virtual void Unreachable(int peer, std::string why, bool final) = 0;
    virtual void Log(JaxXhost_NoticeKind level, std::string text) = 0;

   protected:
    ~Events() = default;
  };

  Connector(const Options& options, Listeners listeners, Waker waker, Events& events);
  ~Connector();

  void Want(int peer);
  void Forget(int peer);  // Stops trying, until the next Want.
  void WantStripes(int peer, int count);

 private:
  struct Contact {
    std::optional<Card> card;
    bool wanted = false;
    bool connected = false;
    int stripes_to_dial = 0;
    std::string no_shm;  // Why not, once that is known.
    Time retry_at{};
    Duration pause = 10ms;
  };
  struct Outgoing {
    int peer;
    int stripe;
    Fd socket;
    Fd memory;
    std::optional<SharedRings> rings;
    bool greeted = false;
    Magic answer{};
    size_t got = 0;
  };
  struct Incoming {
    Fd socket;
    bool local;
    Time expires;
    Fd memory;
    Hello hello;
    size_t got = 0;
  };

  void Run();
  bool IsDialing(int peer) const;

  // Dialing.
  void OnCard(int peer, const std::string& text);
  Time StartDueDials();
  void StartDial(int peer, int stripe);
  bool ContinueDial(Outgoing& dial);  // These return whether the handshake is over.
  void DialFailed(const Outgoing& dial, int error);
  void GiveUp(int peer, std::string why);

  // Listening.
  void AcceptFrom(const Fd& listener, bool local);
  bool ContinueAccept(Incoming& guest);
  void Admit(Incoming& guest);
  void Drop(const char* why);

  const Options& options_;
  Listeners listeners_;
  Events& events_;
  Inbox inbox_;
  std::map<int, Contact> contacts_;
  std::list<Outgoing> outgoing_;
  std::list<Incoming> incoming_;
  Time accept_again_at_{};
  uint64_t dropped_ = 0;
  bool stop_ = false;
  Directory directory_;  // Posts to inbox_, so it goes first.
  std::thread thread_;
};

}  // namespace xhost
