// The sending half of the rdma transport: lets peers read parcels, a few chunks at a time.
#pragma once

#include <deque>
#include <map>

#include "transport/connection.h"
#include "transport/rdma/chunk.h"

namespace xhost::rdma {

class Granter final : public Transport {
 public:
  Granter(Fabric& fabric, TransportEvents& events) : fabric_(fabric), events_(events) {}

  void AddPeer(int peer, Connection& control) { peers_.try_emplace(peer, Outflow{&control}); }
  // After all its parcels have been closed.
  void DropPeer(int peer) { peers_.erase(peer); }

  void Submit(std::shared_ptr<Parcel> parcel) override { Extend(std::move(parcel), 0, {}); }
  void Extend(std::shared_ptr<Parcel> parcel, uint64_t begin, std::vector<Mark>) override;
  // For kTaken and kDropped. Returns the chunk's parcel, or null if that has failed meanwhile.
  std::shared_ptr<Parcel> OnTaken(int peer, const FrameHeader& header);

  bool Poll();
  bool busy() const;

 private:
  struct Range {
    std::shared_ptr<Parcel> parcel;
    uint64_t next, end;
  };
  struct Outflow {
    Connection* control;
    std::map<std::string, std::deque<Range>> waiting;  // By tag. Tags take turns, a chunk each.
    std::string last_tag;
    std::list<Chunk> granted;
    bool knows_address = false;

    bool busy() const { return !waiting.empty() || !granted.empty(); }
  };

  Failure Announce(Outflow& flow);
  void GrantNext(Outflow& flow);
  Failure GrantChunk(Outflow& flow, Range& range);
  void Revoke(const Parcel& parcel);
  void CloseEndpoint();

  Fabric& fabric_;
  TransportEvents& events_;
  BouncePool pool_;
  std::map<int, Outflow> peers_;
  std::unique_ptr<Endpoint> endpoint_;  // Opened when needed. Closed before any chunk's memory.
};

}  // namespace xhost::rdma
