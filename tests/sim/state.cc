#include "state.h"

#include <chrono>
#include <cstdlib>
#include <random>

namespace sim {
namespace {

// Long enough to reorder threads, short enough for suites that move thousands of pieces.
constexpr uint64_t kMaxDelayUs = 300;
constexpr uint64_t kOneDelayIn = 4;
constexpr size_t kMaxViolations = 100;

// Trivially destructible, so that it still works in destructors that run after main().
constexpr int kMaxContextDepth = 32;
thread_local int context_stack[kMaxContextDepth];
thread_local int context_depth = 0;

uint64_t Seed() {
  const char* text = std::getenv("XHOST_SIM_SEED");
  return text ? std::strtoull(text, nullptr, 10) : 0;
}

}  // namespace

State& Global() {
  static State& state = *new State;
  return state;
}

Lock Acquire() { return Lock(Global().mutex); }

Lock EnterDriver() {
  Lock lock = Acquire();
  if (Global().exclusive_calls) Count("blocked_calls");
  Global().changed.wait(lock, [] { return Global().exclusive_calls == 0; });
  return lock;
}

int64_t Setting(const std::string& name) { return Global().settings[name]; }

void Count(const std::string& name, int64_t amount) { Global().counters[name] += amount; }

void Violation(const std::string& message) {
  if (Global().violations.size() < kMaxViolations) Global().violations.push_back(message);
}

uint64_t Random(uint64_t bound) {
  static std::mt19937_64 generator(Seed());
  return generator() % bound;
}

std::optional<int> Injected(const char* function) {
  Count(std::string("calls.") + function);
  auto found = Global().faults.find(function);
  if (found == Global().faults.end() || --found->second.calls_left > 0) return std::nullopt;
  const int result = found->second.result;
  if (!found->second.forever) Global().faults.erase(found);
  Count("faults_fired");
  return result;
}

void Delay(Lock& lock, int64_t extra_us, const std::function<bool()>& cancelled) {
  auto stop = [&] { return cancelled && cancelled(); };
  Global().changed.wait(lock, [&] { return !Setting("paused") || stop(); });
  const int64_t us = extra_us + (Random(kOneDelayIn) == 0 ? Random(kMaxDelayUs) : 0);
  if (us > 0) Global().changed.wait_for(lock, std::chrono::microseconds(us), stop);
}

std::optional<int> CurrentDevice() {
  if (context_depth == 0) return std::nullopt;
  return context_stack[(context_depth - 1) % kMaxContextDepth];
}

void PushDevice(int device) {
  if (context_depth == kMaxContextDepth) Violation("contexts are pushed and never popped");
  context_stack[context_depth++ % kMaxContextDepth] = device;
  Count("live.pushed_contexts");
}

void PopDevice() {
  --context_depth;
  Count("live.pushed_contexts", -1);
}

}  // namespace sim
