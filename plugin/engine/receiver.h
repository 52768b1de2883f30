// The channels from one peer: offers receives in order, and follows each to its end.
#pragma once

#include <unordered_map>

#include "engine/channel_table.h"
#include "engine/peer_services.h"

namespace xhost {

// Guarded by the engine's lock.
class Receiver {
 public:
  explicit Receiver(PeerServices& peer) : peer_(peer) {}

  size_t unfinished() const { return unfinished_; }
  void Post(Message& message);
  // After its dependencies or its parcel have advanced.
  void Examine(Message& message);
  // Fails it and all that come after it on its channel, and tells the peer.
  void Fail(Message& message, const Error& error);
  void FailAll(const Error& error);
  // Of a receive that has no memory yet: when it is posted, and again if its side came later.
  void SendSide(Message& message);

  Failure OnStart(Message& message, const JaxXhost_Pages& pages);
  void OnDisagree(Message& message, const Terms& terms, std::string_view description);
  void OnSendFailed(uint64_t id, const Complaint& complaint);

  // The error that a new call would meet.
  Failure Check(const std::string& tag) const;
  // When the message's channel last advanced, given when payload last came from the peer.
  Time LastProgress(const Message& message, Time traffic) const;

 private:
  // Exists only while it is not idle.
  struct Channel {
    MessageQueue offered;  // Oldest first.
    MessageQueue waiting;  // Later than those: the first is not ready.
    Failure failure;
    bool tell_sender = false;  // Of the failure, once `waiting` has emptied.
    Time advanced{};
    bool listed = false;

    bool admits() const { return !failure; }
    bool idle() const { return offered.empty() && waiting.empty(); }
  };
  using Channels = ChannelTable<Channel>;

  void Advance(Channels::iterator entry);
  void Announce(Channel& channel);
  void SendOffer(Channel& channel);
  void SendRefusal(Message& message);
  static bool MustDrain(const Message& message);
  void FailFrom(Channel& channel, uint64_t first_id, const Error& error, bool drain);
  void End(Message& message, Failure error = {});

  PeerServices& peer_;
  Channels channels_;
  size_t unfinished_ = 0;
};

}  // namespace xhost
