// Everything about one other process: its connection, and the channels in both directions.
#pragma once

#include "engine/notices.h"
#include "engine/receiver.h"
#include "engine/sender.h"
#include "transport/rdma/rdma.h"
#include "transport/stripes.h"

namespace xhost {

// What all peers of a session share.
struct Services {
  const Options& options;
  Ledger& ledger;
  Notices& notices;
  Stripes& stripes;
  std::function<DeviceTransport&()> device;  // Starts it at first use.
  std::function<void(int peer, int count)> want_stripes;
  std::atomic<bool> troubled{false};
  std::optional<rdma::Rdma> rdma;  // If the transport is set to that.
};

// Guarded by the engine's lock.
class Peer final : PeerServices, Connection::Handler {
 public:
  Peer(Services& services, int rank);

  void Attach(std::unique_ptr<Stream> stream, int stripes);
  // Closes the connection and fails all that is pending, and all that comes later.
  void Lose(Error error);
  void SayGoodbye();

  void Post(Message& message);
  void Examine(Message& message);
  void Fail(Message& message, Error error);
  void Extend(Message& send, uint64_t begin, std::vector<Mark> after) override;
  // Tells the sender how many bytes the receive can take.
  void Grant(const Message& receive);
  void SendSide(Message& receive) { receiver_.SendSide(receive); }
  Failure Check(Direction direction, const std::string& tag) const;
  Time LastProgress(const Message& message) const;

  // Moves some bytes each way, and says whether it did.
  bool Pump(Time now);
  void Flush(Time now) {
    if (connected()) connection_.Write(now);
  }
  void Send(FrameKind kind, uint64_t id, std::string_view body = {}, uint64_t value = 0) override;

  std::string name() const override { return services_.options.PeerName(rank_); }
  int rank() const { return rank_; }
  const Connection& connection() const { return connection_; }
  const std::shared_ptr<Traffic>& traffic() const { return traffic_; }
  // Null while there is nothing to show.
  const char* transport_name() const {
    const char* host = host_transport_ && fabric_ >= kProposed ? "rdma" : host_transport_;
    return uses_device_ ? "nccl" : counted_.value_or(true) ? host : nullptr;
  }
  bool connected() const { return connection_.stream(); }
  bool lost() const { return lost_.has_value(); }
  bool has_last_words() const { return refused_; }
  size_t unfinished_receives() const { return receiver_.unfinished(); }

  std::string obstacle;  // Why it is not connected yet.

 private:
  void Launch(Message& message) override;
  void End(Message& message, Failure error = {}) override;
  Ledger& ledger() override { return services_.ledger; }
  std::string own_name() const override { return services_.options.OwnName(rank_); }
  Error MakeError(Error error) override;

  Failure OnFrame(const FrameHeader& header, std::string_view body) override;
  Failure OnConfirmed(uint64_t id, uint64_t bytes) override;
  std::shared_ptr<Parcel> FindReceive(uint64_t id) override;
  void OnRangeWritten(const Parcel& parcel) override;
  Message* FindIncoming(uint64_t id);
  Message* FindOffered(uint64_t id);

  // peer_rdma.cc
  Failure OnFabric(std::string_view dialect);
  Failure OnRdmaFrame(const FrameHeader& header, std::string_view bytes);

  Services& services_;
  const int rank_;
  std::shared_ptr<Traffic> traffic_ = std::make_shared<Traffic>();
  Connection connection_{*this, traffic_};
  Sender sender_{*this};
  Receiver receiver_{*this};
  MessageQueue connecting_;  // Those that only connect.
  Failure lost_;
  const char* host_transport_ = nullptr;
  enum { kUnasked, kDeclined, kProposed, kAgreed } fabric_ = kUnasked;
  bool uses_device_ = false;
  std::optional<bool> counted_;  // Whether any of its calls was.
  bool refused_ = false;
  bool said_goodbye_ = false;
  int stripes_to_ask_for_ = 0;
};

}  // namespace xhost
