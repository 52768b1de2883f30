// Extra TCP connections for large parcels. One connection and one core cannot fill a fast network.
#pragma once

#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "transport/connection.h"

namespace xhost {

// Below this, a second thread's wake-up costs more than it saves.
inline constexpr uint64_t kStripeFromBytes = 4 << 20;

// Each worker thread drives one stripe to each peer and one from it, so the number of threads does
// not grow with the number of peers. Calls come from one thread at a time.
class Stripes final : public Transport {
 public:
  Stripes(TransportEvents& events, int workers);
  ~Stripes() override;

  Failure AddStripe(int peer, Direction direction, int index, std::unique_ptr<Stream> stream,
                    std::shared_ptr<Traffic> traffic);
  void DropPeer(int peer);

  void Extend(std::shared_ptr<Parcel>, uint64_t, std::vector<Mark>) override {}  // See TrySend.
  // Splits what is supplied from `begin` on over the live stripes to the peer. False without any.
  bool TrySend(const std::shared_ptr<Parcel>& parcel, uint64_t begin);
  // Makes a receive known to the workers.
  void Submit(std::shared_ptr<Parcel> receive) override;
  void Forget(const Parcel& receive);

 private:
  class Worker;
  std::shared_ptr<Parcel> FindReceive(int peer, uint64_t id);

  void Retire(int peer, Worker* worker);
  void FailReceives(int peer, const Error& why);

  TransportEvents& events_;
  std::mutex mutex_;  // Guards the two maps, which the workers use too.
  std::unordered_map<int, std::vector<Worker*>> stripes_to_;
  std::unordered_map<uint64_t, std::shared_ptr<Parcel>> receives_;
  std::vector<std::unique_ptr<Worker>> workers_;  // Started at first use. Joined first.
};

// Adds to a receive's confirmed bytes, which can never exceed those that have arrived.
Failure Confirm(Parcel& receive, uint64_t bytes);

}  // namespace xhost
