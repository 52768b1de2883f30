// CUDA handles that release themselves. Each keeps its device's context alive.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "transport/nccl/library.h"
#include "transport/nccl/settings.h"

namespace xhost::cuda {

// A device's primary context: the one that XLA uses too.
class Context {
 public:
  // Makes the context current for a scope, and restores the thread's own afterwards.
  class Scope {
   public:
    explicit Scope(const Context& context);
    ~Scope();
    Scope(const Scope&) = delete;
    const Failure failure;
  };

  static Result<std::shared_ptr<Context>> Retain(int ordinal);
  Context(CuDevice device, CuContext context, Settings settings)
      : device_(device), context_(context), settings_(settings) {}
  Context(const Context&) = delete;
  ~Context();

  CuDevice device() const { return device_; }
  const Settings& settings() const { return settings_; }

 private:
  friend class Event;

  CuDevice device_;
  CuContext context_;
  const Settings settings_;
  std::mutex mutex_;
  std::vector<CuEvent> spare_events_;
};

// Creating and using these needs their context to be current; destroying them does not.
template <class Handle, CuResult (*DriverTable::*kDestroy)(Handle)>
class Owned {
 public:
  explicit Owned(std::shared_ptr<Context> context) : context_(std::move(context)) {}
  Owned(const Owned&) = delete;
  ~Owned() {
    if (!handle_) return;
    Context::Scope scope(*context_);
    (Driver().*kDestroy)(handle_);
  }
  Handle get() const { return handle_; }

 protected:
  std::shared_ptr<Context> context_;
  Handle handle_{};
};

// The thread that keeps the deadlines drops events too, and must make no CUDA call. So they go back
// to their context, for the next Record. A wait that is already on a stream does not mind that.
class Event {
 public:
  explicit Event(std::shared_ptr<Context> context) : context_(std::move(context)) {}
  Event(const Event&) = delete;
  ~Event();
  // Fires when the stream has passed all that is on it now.
  static Result<std::shared_ptr<Event>> Record(std::shared_ptr<Context> context, CuStream stream);
  Result<bool> Fired() const;
  CuEvent get() const { return handle_; }

 private:
  std::shared_ptr<Context> context_;
  CuEvent handle_ = nullptr;
};

class Stream : public Owned<CuStream, &DriverTable::cuStreamDestroy_v2> {
 public:
  using Owned::Owned;
  // Of the highest priority, so that a transfer's kernels do not queue behind compute.
  static Result<std::unique_ptr<Stream>> Create(std::shared_ptr<Context> context);
  Result<bool> Idle() const;
};

class Memory : public Owned<CuPointer, &DriverTable::cuMemFree_v2> {
 public:
  using Owned::Owned;
  static Result<std::unique_ptr<Memory>> Allocate(std::shared_ptr<Context> context, size_t bytes);
};

// A session's devices, by their index in this process. Thread-safe.
class Devices {
 public:
  explicit Devices(std::vector<int> ordinals)
      : ordinals_(std::move(ordinals)), devices_(ordinals_.size()) {}

  size_t size() const { return ordinals_.size(); }
  Result<std::shared_ptr<Context>> Get(int index);
  // A stream with nothing on it, so that one call does not wait for another's dependencies.
  Result<CuStream> IdleStream(int index);
  Result<std::shared_ptr<Event>> Record(int index, CuStream stream);
  // Lets go of the contexts and streams.
  void Clear();

 private:
  struct Device {
    std::shared_ptr<Context> context;
    std::vector<std::unique_ptr<Stream>> streams;
    size_t next = 0;
  };

  const std::vector<int> ordinals_;
  std::mutex mutex_;
  std::vector<Device> devices_;
};

}  // namespace xhost::cuda
