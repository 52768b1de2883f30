// The channels to one peer: matches sends with the peer's offers, first in, first out.
#pragma once

#include <unordered_map>

#include "engine/channel_table.h"
#include "engine/peer_services.h"

namespace xhost {

// Guarded by the engine's lock.
class Sender {
 public:
  explicit Sender(PeerServices& peer) : peer_(peer) {}

  void Post(Message& message);
  // After its dependencies or its parcel have advanced.
  void Examine(Message& message);
  // Fails it and all that come after it on its channel, and tells the peer.
  void Fail(Message& message, const Error& error);
  void FailAll(const Error& error);
  // Gives the peer the reasons of the calls that it has not come to yet. Sent when closing.
  void SendLastWords();

  Failure OnOffer(Offer offer);
  void OnOfferCompleted(Offer offer);
  void OnGo(uint64_t id, uint64_t bytes);
  Failure OnDone(uint64_t id);
  void OnReceiveFailed(uint64_t id, const Complaint& complaint);

  // The error that a new call would meet.
  Failure Check(const std::string& tag) const;
  // When the message's channel last advanced, given when payload last went to the peer.
  Time LastProgress(const Message& message, Time traffic) const;

 private:
  // Exists only while it is not idle.
  struct Channel {
    MessageQueue moving;     // Matched, oldest first.
    MessageQueue unmatched;  // Later than those.
    std::list<Offer> offers;
    Failure failure;
    size_t allowance = 0;  // Offers from before the failure that new sends may still take.
    Time advanced{};
    bool late = false;  // A call at either end has taken its turn without memory.
    bool listed = false;

    bool admits() const { return !failure || allowance; }
    bool idle() const {
      return moving.empty() && unmatched.empty() && offers.empty() && !allowance;
    }
  };
  using Channels = ChannelTable<Channel>;

  void Advance(Channels::iterator entry);
  static bool CanMatch(const Call& call, const Offer& offer);
  void Introduce(Channel& channel);
  void Match(Channel& channel);
  Failure Objection(Message& message, const Offer& offer);
  bool Agrees(Message& message, const Offer& offer);
  void Finish(Message& message);
  void Break(Channel& channel, const Error& error, size_t allowance);
  void FailMatched(Channel& channel, Message& message, const Error& error);
  void FailFrom(MessageQueue& queue, MessageQueue::iterator first, const Error& error);

  PeerServices& peer_;
  Channels channels_;
  std::unordered_map<uint64_t, Message*> matched_;  // By the receiver's id.
  size_t offers_ = 0;
  std::shared_ptr<const std::string> latest_side_;  // Shared by the open offers that repeat it.
};

}  // namespace xhost
