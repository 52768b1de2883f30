#include "connect/directory.h"

#include <condition_variable>
#include <map>

#include "base/clock.h"
#include "base/text.h"
#include "base/thread.h"

namespace xhost {
namespace {

// A late peer finds us at once and dials us, so asking again is only a backstop, and can be rare.
constexpr Duration kFirstPause = 2ms;
constexpr Duration kLastPause = 500ms;
// How long closing waits for a store that does not answer.
constexpr Duration kPatience = 2s;

Directory::Entry ReadEntry(const std::string& text) {
  Result<Card> card = Card::Decode(text);
  if (!card) return {card, card.error()};
  if (card->advertised.empty()) return {card, std::vector{card->address}};
  return {card, Address::Lookup(card->advertised, card->address.port())};
}

}  // namespace

struct Directory::State {
  struct Query {
    Time due{};
    Duration pause = kFirstPause;
  };

  std::shared_ptr<Store> store;
  std::string prefix;
  int rank;
  std::string own_card;

  std::mutex mutex;
  std::condition_variable changed;
  std::map<int, Query> queries;  // Our own rank stands for publishing.
  Found found;                   // Empty once we are closing.
  bool exited = false;
};

Directory::Directory(const Options& options, std::string own_card, Found found)
    : state_(std::make_shared<State>()) {
  state_->store = options.store;
  state_->prefix = Cat("jax_xhost/", options.name, "/");
  state_->rank = options.rank;
  state_->own_card = std::move(own_card);
  state_->found = std::move(found);
  thread_ = StartThread("xhost-store", [state = state_] { Run(*state); });
}

Directory::~Directory() {
  std::unique_lock lock(state_->mutex);
  state_->found = nullptr;
  state_->changed.notify_all();
  bool exited = state_->changed.wait_for(lock, kPatience, [this] { return state_->exited; });
  lock.unlock();
  exited ? thread_.join() : thread_.detach();
}

void Directory::Want(int peer) {
  std::lock_guard lock(state_->mutex);
  state_->queries.try_emplace(peer);
  state_->changed.notify_all();
}

void Directory::Forget(int peer) {
  std::lock_guard lock(state_->mutex);
  state_->queries.erase(peer);
}

void Directory::Run(State& state) {
  auto key = [&](int rank) { return state.prefix + std::to_string(rank); };
  bool published = state.store->Put(key(state.rank), state.own_card);
  std::unique_lock lock(state.mutex);
  if (!published) state.queries.try_emplace(state.rank);
  while (state.found) {
    auto next = std::ranges::min_element(state.queries, {}, [](auto& q) { return q.second.due; });
    Time due = next == state.queries.end() ? Clock::now() + 1h : next->second.due;
    if (due > Clock::now()) {
      state.changed.wait_until(lock, due);
      continue;
    }
    int rank = next->first;
    next->second.due = Clock::now() + next->second.pause;
    next->second.pause = std::min(2 * next->second.pause, kLastPause);

    lock.unlock();
    std::optional<Entry> entry;
    bool answered = false;
    if (rank == state.rank) {
      answered = state.store->Put(key(rank), state.own_card);
    } else if (std::string text = state.store->TryGet(key(rank)); !text.empty()) {
      entry = ReadEntry(text);
      answered = !entry->card || entry->addresses;
    }
    lock.lock();
    if (answered) state.queries.erase(rank);
    if (entry && state.found) state.found(rank, std::move(*entry));
  }
  state.exited = true;
  state.changed.notify_all();
}

}  // namespace xhost
