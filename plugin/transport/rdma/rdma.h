// Moves parcels in host memory by RDMA. Frames stay on the peer's connection:
//
//   receiver                        sender
//      kFabric(dialect) <-->          the first frame of a process that is set to rdma; one that is
//                                     not answers with an empty one, and kData is used as ever
//   <-- kSource(address)              before the first grant, and whenever the address changes
//   <-- kGrant(id, offset, key)       in place of kData
//      kTaken(id, offset) -->         once it has read the chunk, or kDropped if it broke off
//   <-- kEnd(id, size)                the memory was the source's throughout the read
//
// So the receiver alone decides when its memory is written, and the sender's is never writable.
#pragma once

#include "transport/rdma/granter.h"
#include "transport/rdma/reader.h"

namespace xhost::rdma {

// Guarded by the engine's lock, and driven by whoever drives the engine.
struct Rdma {
  Rdma(std::unique_ptr<Fabric> opened, TransportEvents& events)
      : fabric(std::move(opened)), granter(*fabric, events), reader(*fabric, events) {}

  bool Poll(Time now) {
    bool granted = granter.Poll();
    return reader.Poll(now) || granted;
  }
  // While so, it must be polled: not every provider has a descriptor to sleep on.
  bool busy() const { return granter.busy() || reader.busy(); }

  const std::unique_ptr<Fabric> fabric;
  Granter granter;
  Reader reader;
};

}  // namespace xhost::rdma
