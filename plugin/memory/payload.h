// The regions that one call moves to or from one peer, as one sequence of bytes.
#pragma once

#include <sys/uio.h>

#include <atomic>
#include <cstdlib>
#include <functional>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <span>
#include <unordered_set>
#include <vector>

#include "base/text.h"
#include "memory/region.h"

namespace xhost {

struct Piece {
  Region region;
  uint32_t leaf = 0;
  int32_t src_device = 0;  // Indices within their processes.
  int32_t dst_device = 0;
  bool snapshot = false;
  bool staged = false;
  uint64_t awaits = 0;  // Until it has its memory, the number of that address, from 1 up.

  uint64_t start = 0;     // In the payload.
  uint64_t live = 0;      // Bytes before this are read from the region,
  char* spill = nullptr;  // and the rest from here.
};

class Payload {
 public:
  // Held while the application's memory is touched. If false, the memory is no longer ours.
  class Access {
   public:
    explicit Access(Payload& payload) : lock_(payload.gate_), open_(!payload.closed_) {
      if (open_) payload.touched_ = true;
    }
    explicit operator bool() const { return open_; }

   private:
    std::shared_lock<std::shared_mutex> lock_;
    bool open_;
  };

  void Add(Piece piece);
  void DropLeaves(const std::unordered_set<uint32_t>& leaves);

  const std::vector<Piece>& pieces() const { return pieces_; }
  uint64_t size() const { return size_; }
  // Of how the payload was cut into pieces, dropped ones included.
  Digest shape() const;
  // Whether several threads may write parts of it, in any order.
  bool plain() const { return plain_; }

  // Whether any piece was added without its memory, and the bytes before the first that lacks it.
  bool late() const { return late_; }
  uint64_t lent() const { return ready_ < pieces_.size() ? pieces_[ready_].start : size_; }
  // Those of them that may move: a staged receiver grants only what it has memory for.
  uint64_t supplied() const { return std::min(lent(), granted_); }
  void Grant(uint64_t bytes) { granted_ = bytes; }
  // Other threads may meanwhile read the bytes that had been supplied before.
  void Supply(std::span<void* const> addresses);

  // Staged pieces get their memory one by one, and it is taken back as soon as they have moved.
  bool staged() const { return staged_; }
  int64_t next_number() const { return ready_ < pieces_.size() ? pieces_[ready_].awaits : -1; }
  void Lend(void* address);

  // These three need an Access. Unless plain(), Scatter must be called in order.
  void Gather(uint64_t at, char* out, uint64_t bytes) const;
  void Scatter(uint64_t at, const char* in, uint64_t bytes);
  // Points `spans` at a prefix of the given bytes and returns how many it used. It stops at memory
  // that needs Gather or Scatter, or whose runs are shorter than `shortest_run`.
  size_t Map(uint64_t at, uint64_t bytes, uint64_t shortest_run, std::span<iovec> spans) const;

  // On return nothing touches the application's memory, and nothing ever will.
  void Close();
  // For a device that touches the memory without an Access: Close calls `stop`, once.
  void OnClose(std::function<void()> stop) { stop_ = std::move(stop); }
  // Waits for the accesses that are under way.
  void Quiesce() { std::unique_lock lock(gate_); }
  bool closed() const { return closed_; }
  // Closes all of them, or none if any has been accessed.
  static bool CloseUntouched(std::span<Payload* const> payloads);

  // Snapshots. The sender reads from the front while Spill copies from the back into memory of our
  // own, so only what the peer does not take in time is copied twice.
  Failure PrepareSnapshot();
  bool NeedsSpill(uint64_t sent);
  void Spill();

 private:
  // Calls visit(piece, offset in it, length) until it returns false.
  template <class Visit>
  void ForEachPiece(uint64_t at, uint64_t bytes, Visit visit) const;

  std::vector<Piece> pieces_;
  uint64_t size_ = 0;
  Digest shape_;  // Without the last run of pieces, which may yet grow.
  uint64_t run_key_ = 0, run_size_ = 0;
  bool plain_ = true;
  bool late_ = false;
  bool staged_ = false;
  uint64_t granted_ = UINT64_MAX;
  size_t ready_ = 0;  // Pieces before this one have their memory.
  char partial_[16];  // The start of an element that is to be added once its rest arrives.

  std::unique_ptr<char, decltype(&std::free)> spill_{nullptr, std::free};
  size_t unspilled_ = 0;  // Pieces from here on need no spill.

  std::function<void()> stop_;
  std::shared_mutex gate_;
  std::atomic<bool> closed_{false};
  std::atomic<bool> touched_{false};
};

}  // namespace xhost
