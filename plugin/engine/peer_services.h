// What the sending and the receiving side need of the peer that they belong to.
#pragma once

#include <list>

#include "engine/ledger.h"
#include "transport/connection.h"

namespace xhost {

class PeerServices {
 public:
  virtual void Send(FrameKind kind, uint64_t id, std::string_view body = {},
                    uint64_t value = 0) = 0;
  // Hands the message's parcel to the transport that suits it.
  virtual void Launch(Message& message) = 0;
  virtual void Extend(Message& send, uint64_t begin, std::vector<Mark> after) = 0;
  // Ends a message that has left its channel's queues.
  virtual void End(Message& message, Failure error = {}) = 0;
  virtual Ledger& ledger() = 0;
  virtual std::string name() const = 0;
  virtual std::string own_name() const = 0;

  // An error of this process about this peer. Creating one marks the session as troubled.
  virtual Error MakeError(Error error) = 0;

  // What we tell the peer of our own error, and what we make of the peer's.
  static Complaint Complain(const std::string& tag, const Error& error) {
    return {tag, error.code == JaxXhost_Mismatch, false, error.message, error.cancelled};
  }
  Error Heard(const Complaint& complaint) {
    if (complaint.mismatch) return MakeError({JaxXhost_Mismatch, complaint.text});
    return MakeError(
        {JaxXhost_PeerFailed,
         Cat(name(), " gave up a transfer", WithTag(complaint.tag), ": ", complaint.text), -1, 0,
         complaint.cancelled});
  }

  // The peer has made the call that this message is paired with.
  void Meet(Message& message, std::shared_ptr<const std::string> side) {
    Call& call = *message.call;
    message.met = true;
    ledger().Touch(call);
    if (!call.side || call.error) return;
    if (!side) side = std::make_shared<const std::string>();
    if (!call.peer_side || side->starts_with(*call.peer_side)) {
      call.peer_side = std::move(side);
    } else if (!call.peer_side->starts_with(*side)) {
      call.error = MakeError(
          {JaxXhost_Mismatch,
           Cat(name(),
               " and another process of its job passed different leaves or options to a transfer",
               WithTag(call.tag), "; pass the same on all of them")});
    }
  }

 protected:
  ~PeerServices() = default;
};

using MessageQueue = std::list<Message*>;

// The error of a call that comes after the one that failed its channel.
inline Error Inherited(Error error) {
  error.message =
      "an earlier transfer on this channel failed, so the channel fails every call; use another "
      "tag, or start afresh with a new link or, inside a job, with shutdown() on both ends: " +
      error.message;
  return error;
}

inline std::string RefusalText(const std::string& reason) {
  return "it refused the call: " + reason;
}

}  // namespace xhost
