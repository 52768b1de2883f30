#pragma once

#include <memory>

#include "transport/nccl/resources.h"
#include "transport/transport.h"

namespace xhost {

// Moves parcels in CUDA memory: over NCCL between processes, and device to device within one.
// Destroying it aborts whatever is left, and waits until no stream touches any parcel's memory.
std::unique_ptr<DeviceTransport> MakeNcclTransport(TransportEvents& events,
                                                   std::shared_ptr<cuda::Devices> devices);

}  // namespace xhost
