// The receiving half of the rdma transport: reads the chunks that peers grant.
#pragma once

#include <map>

#include "transport/connection.h"
#include "transport/rdma/chunk.h"

namespace xhost::rdma {

class Reader {
 public:
  Reader(Fabric& fabric, TransportEvents& events) : fabric_(fabric), events_(events) {}

  void AddPeer(int peer, Connection& control, Pulse& pulse) {
    peers_.try_emplace(peer, Inflow{&control, &pulse});
  }
  // After all its parcels have been closed.
  void DropPeer(int peer) { peers_.erase(peer); }

  void OnSource(int peer, std::string_view address);
  Failure OnGrant(std::shared_ptr<Parcel> parcel, uint64_t at, const Grant& grant);

  bool Poll(Time now);
  bool busy() const;
  // Whether the peer has granted a chunk, and the fabric will not even start to read it.
  bool stuck(int peer) const;

 private:
  struct Read : Chunk {
    enum State { kWaiting, kStarted, kDone };
    Grant grant;
    State state = kWaiting;
    bool tried = false;
    fi::Context context{};
  };
  struct Inflow {
    Connection* control;
    Pulse* pulse;
    std::string source;
    std::list<Read> reads;  // Delivered in this order, which sums need.
    int failures = 0;       // In a row.
    Time resume_at{};
  };

  bool Reap(Time now);
  bool StartReads(Inflow& flow, Time now);
  Failure Prepare(const Inflow& flow, Read& read);
  void Retry(Inflow& flow, const Read& read, const Error& error, Time now);
  void Deliver(Inflow& flow, Read& read);
  void Stop(Parcel& parcel);
  void CloseEndpoint();

  Fabric& fabric_;
  TransportEvents& events_;
  BouncePool pool_;
  std::map<int, Inflow> peers_;
  std::unique_ptr<Endpoint> endpoint_;  // Opened when needed. Closed before any chunk's memory.
};

}  // namespace xhost::rdma
