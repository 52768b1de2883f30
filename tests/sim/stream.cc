#include "stream.h"

#include <pthread.h>

#include <algorithm>

namespace sim {
namespace {

// Streams whose thread is alive, destroyed ones that still hold work included.
std::map<uint64_t, Stream*>& Running() {
  static auto& running = *new std::map<uint64_t, Stream*>;
  return running;
}

bool Reaches(const Clock& clock, uint64_t stream, uint64_t position) {
  auto found = clock.find(stream);
  return found != clock.end() && found->second >= position;
}

}  // namespace

void Merge(Clock& into, const Clock& from) {
  for (auto [stream, position] : from) into[stream] = std::max(into[stream], position);
}

Clock& HostClock() {
  static Clock& clock = *new Clock;
  return clock;
}

bool Ordered(const Clock& work, const Clock& point) {
  return std::all_of(work.begin(), work.end(), [&](auto entry) {
    return Reaches(point, entry.first, entry.second) ||
           Reaches(HostClock(), entry.first, entry.second);
  });
}

bool HasRun(const Clock& work) {
  return std::all_of(work.begin(), work.end(), [](auto entry) {
    auto found = Running().find(entry.first);
    return found == Running().end() || found->second->ended() >= entry.second;
  });
}

bool Marker::Passed() const { return !stream || stream->ended_ >= position; }

void Marker::Await(Lock& lock) const {
  if (stream) stream->advanced_.wait(lock, [&] { return Passed(); });
}

std::shared_ptr<Stream> Stream::Create(int device) {
  static uint64_t last_id = 0;
  auto stream = std::make_shared<Stream>();
  stream->device_ = device;
  stream->id_ = ++last_id;
  Running()[stream->id_] = stream.get();
  stream->thread_ = std::thread([stream] { stream->Run(); });
  return stream;
}

void Stream::SynchronizeDevice(Lock& lock, int device) {
  std::vector<Marker> ends;
  for (auto [id, stream] : Running()) {
    if (stream->device_ == device) ends.push_back(stream->Mark());
  }
  for (const Marker& end : ends) end.Await(lock);
}

void Stream::Launch(Lock& lock, Operation operation) {
  if (!HasRoom()) Count("blocked_launches");
  advanced_.wait(lock, [&] { return HasRoom(); });
  queue_.push_back(std::move(operation));
  clock_[id_] = ++launched_;
  has_work_.notify_one();
}

void Stream::Wait(Lock& lock, Marker marker) {
  Launch(lock, [marker](Lock& held) { marker.Await(held); });
  Merge(clock_, marker.clock);
}

Marker Stream::Mark() { return {shared_from_this(), launched_, clock_}; }

void Stream::Destroy(Lock& lock) {
  destroyed_ = true;
  has_work_.notify_one();
  std::thread thread = std::move(thread_);
  if (!queue_.empty()) return thread.detach();
  lock.unlock();
  thread.join();
  lock.lock();
}

void Stream::Run() {
  pthread_setname_np(pthread_self(), "sim-stream");
  Lock lock = Acquire();
  while (true) {
    has_work_.wait(lock, [&] { return destroyed_ || !queue_.empty(); });
    if (queue_.empty()) break;
    if (Operation operation = std::move(queue_.front())) operation(lock);
    queue_.pop_front();
    ++ended_;
    advanced_.notify_all();
  }
  Running().erase(id_);
}

Registry<xhost::cuda::CuStream, std::shared_ptr<Stream>>& Streams() {
  static auto& streams = *new Registry<xhost::cuda::CuStream, std::shared_ptr<Stream>>("stream");
  return streams;
}

}  // namespace sim
