// What the whole simulator shares: its lock, settings, counters, violations and injected faults.
//
// One lock guards all simulator state. Every function in namespace `sim` expects it to be held,
// unless its comment says otherwise; those that take a `Lock&` may release it while they wait.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "transport/nccl/api.h"

// Declared from the product's own table, so a definition that drifts from it does not compile.
namespace xhost::cuda {
extern "C" {
#define SIM_DECLARE(name, result, ...) result name(__VA_ARGS__);
XHOST_CUDA_FUNCTIONS(SIM_DECLARE)
XHOST_NCCL_FUNCTIONS(SIM_DECLARE)
#undef SIM_DECLARE
}
}  // namespace xhost::cuda

namespace sim {

using Lock = std::unique_lock<std::mutex>;

inline constexpr int kDevices = 16;

struct Fault {
  int64_t calls_left = 0;  // Fires when this reaches zero.
  int result = 0;
  bool forever = false;
};

struct State {
  std::mutex mutex;
  std::condition_variable changed;  // A setting changed, or a communicator did.
  std::map<std::string, int64_t> settings;
  std::map<std::string, int64_t> counters;
  std::map<std::string, Fault> faults;
  std::vector<std::string> violations;
  int exclusive_calls = 0;  // Driver calls that wait for the device, and hold up all others.
};

// Needs no lock. Never destroyed, because stream threads may outlive main().
State& Global();

// Takes the lock.
Lock Acquire();
// The same for a call that enters the driver, which first waits for every exclusive call.
Lock EnterDriver();

int64_t Setting(const std::string& name);
void Count(const std::string& name, int64_t amount = 1);
void Violation(const std::string& message);

// A seeded number in [0, bound).
uint64_t Random(uint64_t bound);

// Counts a call, and returns the result that a test has planted for it, if any.
std::optional<int> Injected(const char* function);

// Waits out a pause, then a seeded delay plus `extra_us`. Returns early once `cancelled` holds.
void Delay(Lock& lock, int64_t extra_us = 0, const std::function<bool()>& cancelled = nullptr);

// The device whose context is current on this thread.
std::optional<int> CurrentDevice();
void PushDevice(int device);
void PopDevice();

// Objects behind opaque handles. No handle is ever reused, so a stale one is always noticed.
template <typename Handle, typename Object>
class Registry {
 public:
  explicit Registry(const char* kind) : kind_(kind) {}

  Handle Add(Object object) {
    Count("live." + kind_ + "s");
    objects_.emplace(++last_, std::move(object));
    return reinterpret_cast<Handle>(last_);
  }

  Object* Find(Handle handle, const std::string& function) {
    auto found = objects_.find(reinterpret_cast<uintptr_t>(handle));
    if (found != objects_.end()) return &found->second;
    Violation(function + ": unknown or destroyed " + kind_);
    return nullptr;
  }

  void Remove(Handle handle) {
    Count("live." + kind_ + "s", -1);
    objects_.erase(reinterpret_cast<uintptr_t>(handle));
  }

 private:
  std::string kind_;
  uintptr_t last_ = 0x1000;  // CUDA and DLPack reserve the lowest stream handles.
  std::map<uintptr_t, Object> objects_;
};

}  // namespace sim
