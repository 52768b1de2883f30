// Copies between host buffers of this process.
#pragma once

#include <list>

#include "transport/transport.h"

namespace xhost {

// One thread at a time. A parcel is complete when all of its bytes have moved.
class LocalCopier final : public Transport {
 public:
  void Submit(std::shared_ptr<Parcel> parcel) override { Extend(std::move(parcel), 0, {}); }
  void Extend(std::shared_ptr<Parcel> parcel, uint64_t begin, std::vector<Mark>) override {
    bool queued = parcel->moved < begin;
    if (!queued && begin < parcel->movable()) parcels_.push_back(std::move(parcel));
  }
  bool busy() const { return !parcels_.empty(); }
  // Copies one slice; parcels take turns. Returns its parcel if no more of that is supplied.
  std::shared_ptr<Parcel> Poll();

 private:
  uint64_t CopySome(Parcel& parcel, uint64_t limit);

  std::list<std::shared_ptr<Parcel>> parcels_;
  std::vector<char> packed_;
};

}  // namespace xhost
