// What the simulator's Python side calls.
#include "ledger.h"

namespace sim {
namespace {

// Valid until this thread's next call.
const char* Keep(std::string text) {
  thread_local std::string kept;
  kept = std::move(text);
  return kept.c_str();
}

}  // namespace

extern "C" {

void sim_set(const char* name, int64_t value) {
  Lock lock = Acquire();
  Global().settings[name] = value;
  Global().changed.notify_all();
}

void sim_plant(const char* function, int64_t nth, int result, bool forever) {
  Lock lock = Acquire();
  Global().faults[function] = {nth, result, forever};
}

void sim_clear_faults() {
  Lock lock = Acquire();
  Global().faults.clear();
}

void sim_report(const char* violation) {
  Lock lock = Acquire();
  Violation(violation);
}

// One "name value" per line.
const char* sim_counters() {
  Lock lock = Acquire();
  std::string text;
  for (const auto& [name, value] : Global().counters) {
    text += name + " " + std::to_string(value) + "\n";
  }
  return Keep(std::move(text));
}

const char* sim_take_violations() {
  Lock lock = Acquire();
  std::string text;
  for (const std::string& violation : Global().violations) text += violation + "\n";
  Global().violations.clear();
  return Keep(std::move(text));
}

void sim_load_kernel(int device) {
  Lock lock = EnterDriver();
  ++Global().exclusive_calls;
  Count("kernel_loads");
  Stream::SynchronizeDevice(lock, device);
  --Global().exclusive_calls;
  Global().changed.notify_all();
}

// Makes `handle` wait for the array's producer, which is still running. Returns whether it did.
bool sim_borrow(uintptr_t address, size_t size, int device, xhost::cuda::CuStream handle) {
  Lock lock = EnterDriver();
  auto* found = Streams().Find(handle, "__dlpack__");
  if (!found || size == 0) return false;
  const std::shared_ptr<Stream> stream = *found;
  if (stream->device() != device) Violation("__dlpack__: the stream is another device's");
  stream->Launch(lock, [](Lock& held) { Delay(held); });
  ledger::Borrow(address, size, *stream);
  return true;
}

void sim_release(uintptr_t address) {
  Lock lock = Acquire();
  ledger::Release(address);
}

}  // extern "C"
}  // namespace sim
