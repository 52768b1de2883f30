// Makes connections to peers and takes theirs, on a thread of its own, so that neither a slow
// handshake nor a stranger delays a transfer.
//
// Each end dials as soon as it has a call for the other, and one of the two getting through is
// enough. The lower rank settles a crossing: its own dial wins if it has sent its Hello.
#pragma once

#include <list>
#include <map>
#include <optional>

#include "base/clock.h"
#include "base/inbox.h"
#include "connect/directory.h"
#include "connect/line.h"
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
  void WantNow(int peer);  // Its card has just come, so the store is asked again at once.
  void Remove(int peer);   // Keeps nothing of a guest that has left.
  void Forget(int peer);   // Stops trying, until the next Want.
  void WantStripes(int peer, int count);

 private:
  struct Target {
    Address address;
    std::string outcome;  // Of the last dial that failed.
  };
  struct Contact {
    std::optional<Card> card;
    std::vector<Target> targets;  // The first is dialed, and goes last if that fails.
    bool wanted = false;
    bool connected = false;
    int stripes_to_dial = 0;
    std::string no_shm;  // Why not, once that is known.
    Time retry_at{};
    Duration pause = 10ms;
    Time give_up_at = Time::max();  // Set while it refuses us.
  };
  struct Outgoing : Line {
    int peer;
    int stripe;
    std::optional<SharedRings> rings;
    bool reached = false;
    bool greeted = false;
    int wins = 0;  // Over dials of the peer.
    Magic answer{};
    size_t got = 0;
  };
  struct Incoming : Line {
    bool local;
    Time expires;
    bool encrypted = false;
    Hello hello;
    size_t got = 0;
  };

  void Run();
  bool IsDialing(int peer) const;

  // Dialing.
  void OnEntry(int peer, Directory::Entry entry);
  Time StartDueDials();
  void StartDial(int peer, int stripe);
  bool ContinueDial(Outgoing& dial);  // These return whether the handshake is over.
  bool Greet(Outgoing& dial);
  void OnAnswer(Outgoing& dial);
  void DialFailed(const Outgoing& dial, int error, const std::string& detail = "");
  std::string Attempts(const Contact& contact) const;
  std::string Obstacle(const std::string& attempts) const;
  void GiveUp(int peer, std::string why);

  // Listening.
  void AcceptFrom(const Fd& listener, bool local);
  bool ContinueAccept(Incoming& guest);
  Failure OpenGuest(Incoming& guest);
  void Admit(Incoming& guest, int peer);
  void Drop(std::string_view why);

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
