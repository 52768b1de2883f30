// A fabric for the rig, whose remote memory holds kRemote everywhere.
#pragma once

#include <algorithm>
#include <deque>
#include <set>

#include "transport/rdma/fabric.h"

namespace xhost::test {

// Aborts with a message unless `holds`.
void Require(bool holds, const char* what);

class FakeFabric final : public rdma::Fabric {
 public:
  static constexpr char kRemote = 'r';
  enum Mood { kWorks, kConnecting, kHangs, kFails, kFull };

  Mood mood = kWorks;
  std::set<const rdma::Registration*> registered;
  std::multiset<const rdma::Registration*> being_written;
  int endpoints_opened = 0;

  FakeFabric() { dialect = "fake"; }

  bool Covers(std::string_view memory) const {
    return std::ranges::any_of(registered, [&](const rdma::Registration* r) {
      return r->data >= memory.data() && r->data < memory.data() + memory.size();
    });
  }

  Result<std::unique_ptr<rdma::Registration>> Register(std::span<char> memory, Use) override {
    if (mood == kFull) return Error{JaxXhost_System, "nothing more can be pinned"};
    return std::unique_ptr<rdma::Registration>(std::make_unique<Pinned>(*this, memory));
  }
  Result<std::unique_ptr<rdma::Endpoint>> OpenEndpoint() override {
    return std::unique_ptr<rdma::Endpoint>(std::make_unique<Port>(*this));
  }

 private:
  struct Pinned final : rdma::Registration {
    Pinned(FakeFabric& owner, std::span<char> memory) : fabric(owner) {
      data = memory.data();
      descriptor = this;
      grant.size = memory.size();
      fabric.registered.insert(this);
    }
    ~Pinned() override {
      for (const rdma::Registration* part : fabric.being_written) {
        Require(part->descriptor != this, "memory outlives the reads into it");
      }
      fabric.registered.erase(this);
    }
    FakeFabric& fabric;
  };

  struct Port final : rdma::Endpoint {
    explicit Port(FakeFabric& owner)
        : fabric(owner), name(std::to_string(++owner.endpoints_opened)) {}
    ~Port() override {
      for (auto [into, context] : reads) fabric.being_written.erase(into);
    }
    const std::string& address() const override { return name; }
    Result<bool> Read(const std::string&, const rdma::Grant& grant, rdma::Registration& into,
                      fi::Context& context) override {
      Require(grant.size == into.grant.size, "a read fits its memory");
      if (fabric.mood == kConnecting) return false;
      reads.emplace_back(&into, &context);
      fabric.being_written.insert(&into);
      return true;
    }
    // The latest first, as nothing promises an order.
    Completion Poll() override {
      if (reads.empty() || fabric.mood == kHangs) return {};
      auto [into, context] = reads.back();
      reads.pop_back();
      fabric.being_written.erase(into);
      if (fabric.mood == kFails) return {context, Error{JaxXhost_System, "the cable is loose"}};
      std::fill_n(into->data, into->grant.size, kRemote);
      return {context};
    }
    FakeFabric& fabric;
    std::string name;
    std::deque<std::pair<rdma::Registration*, fi::Context*>> reads;
  };
};

}  // namespace xhost::test
