#include "transport/shm.h"

#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>

#include "memory/copy.h"
#include "memory/ring_filler.h"

namespace xhost {
namespace {

// A larger ring rides out longer stalls of either end; a smaller one stays in the cache.
constexpr size_t kRingBytes = 4 << 20;
// Published at a time. Smaller slices overlap the two copies sooner, at more cost per byte.
constexpr size_t kRingSlice = 128 << 10;
constexpr int kSeals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;

constexpr Stream::Traits kRingTraits{
    .name = "shm", .read_ahead = 512, .shortest_run = 128, .polled = true};

}  // namespace

// Counters only grow; each has one writer and a pair of cache lines to itself.
struct Ring {
  alignas(128) std::atomic<uint64_t> written;
  alignas(128) std::atomic<uint64_t> read;
  alignas(128) std::atomic<uint32_t> reader_sleeps;
  alignas(128) std::atomic<uint32_t> writer_sleeps;
  alignas(4096) char bytes[kRingBytes];
};

namespace {

// Calls copy(memory, place in the ring, length) for up to `limit` bytes, and returns their count.
template <class Copy>
size_t Walk(Ring& ring, uint64_t position, size_t limit, std::span<const iovec> spans, Copy copy) {
  size_t done = 0;
  for (const iovec& span : spans) {
    size_t wanted = std::min(span.iov_len, limit - done);
    for (size_t at = 0; at < wanted;) {
      size_t place = (position + done + at) % kRingBytes;
      size_t length = std::min(wanted - at, kRingBytes - place);
      copy(static_cast<char*>(span.iov_base) + at, ring.bytes + place, length);
      at += length;
    }
    done += wanted;
  }
  return done;
}

}  // namespace

struct SharedRings::Layout {
  Ring rings[2];
};

// The peer can write anything to the shared counters, so we keep our own and check its.
class SharedRings::RingStream final : public Stream {
 public:
  RingStream(SharedRings rings, Fd socket)
      : rings_(std::move(rings)),
        socket_(std::move(socket)),
        out_(rings_.layout_->rings[rings_.dialer_]),
        in_(rings_.layout_->rings[!rings_.dialer_]) {}

  const Traits& traits() const override { return kRingTraits; }

  size_t Readable() override {
    if (filled_ < kRingSlice) filled_ = Checked(in_.written.load() - read_);
    return filled_ == 0 && (ended_ || corrupt_) ? 1 : std::min(filled_, kRingSlice);
  }

  size_t Writable() override {
    if (room_ < kRingSlice) room_ = kRingBytes - Checked(written_ - out_.read.load());
    return corrupt_ ? 0 : std::min(room_, kRingSlice);
  }

  Result<size_t> Read(std::span<const iovec> spans, bool bulk) override {
    if (corrupt_) return Error{JaxXhost_PeerFailed, "its shared-memory ring is corrupt"};
    if (filled_ == 0) filled_ = Checked(in_.written.load() - read_);
    if (filled_ == 0 && ended_) return Error{JaxXhost_PeerFailed, "the connection closed"};
    size_t count = Walk(in_, read_, filled_, spans, [bulk](char* out, char* in, size_t length) {
      bulk ? BulkCopy(out, in, length) : void(std::memcpy(out, in, length));
    });
    if (bulk) FinishBulkCopies();
    filled_ -= count;
    Publish(in_.read, read_ += count, in_.writer_sleeps);
    return count;
  }

  size_t Write(std::span<const iovec> spans) override {
    size_t count = Walk(out_, written_, Writable(), spans,
                        [&](char* in, char* out, size_t bytes) { filler_.Copy(out, in, bytes); });
    filler_.Finish();
    room_ -= count;
    Publish(out_.written, written_ += count, out_.reader_sleeps);
    return count;
  }

  bool Delivered() override { return true; }
  int fd() const override { return socket_.get(); }

  void OnEvents(uint32_t events) override {
    if (events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR)) ended_ = true;
    char bells[64];
    while ((events & EPOLLIN) && recv(fd(), bells, sizeof bells, 0) == sizeof bells) continue;
  }

  // We set a flag and then read a counter; Publish sets the counter and then reads the flag. All
  // four are sequentially consistent, so one side sees the other and no wake-up is lost.
  bool PrepareToSleep(bool to_write) override {
    in_.reader_sleeps = 1;
    if (to_write) out_.writer_sleeps = 1;
    return !Readable() && !(to_write && Writable());
  }

  void Awake() override { in_.reader_sleeps = out_.writer_sleeps = 0; }

 private:
  size_t Checked(uint64_t used) {
    corrupt_ |= used > kRingBytes;
    return corrupt_ ? 0 : used;
  }

  void Publish(std::atomic<uint64_t>& counter, uint64_t value, std::atomic<uint32_t>& sleeps) {
    counter = value;
    if (sleeps.load() && sleeps.exchange(0)) send(fd(), "!", 1, MSG_NOSIGNAL);
  }

  SharedRings rings_;
  Fd socket_;
  Ring& out_;
  Ring& in_;
  RingFiller filler_;
  uint64_t written_ = 0;
  uint64_t read_ = 0;
  size_t filled_ = 0;  // Both are lower bounds, which spares reading the peer's cache lines.
  size_t room_ = 0;
  bool ended_ = false;
  bool corrupt_ = false;
};

Result<Fd> SharedRings::Allocate() {
  Fd memory = Fd::Open([] { return memfd_create("jax_xhost", MFD_CLOEXEC | MFD_ALLOW_SEALING); });
  // Reserving the pages now turns a shortage into an error here, not a SIGBUS later.
  if (!memory || fallocate(memory.get(), 0, 0, sizeof(Layout)) != 0 ||
      fcntl(memory.get(), F_ADD_SEALS, kSeals) != 0) {
    return SystemError("cannot allocate shared memory");
  }
  return memory;
}

Result<SharedRings> SharedRings::Map(const Fd& memory, bool dialer) {
  struct stat status;
  int seals = fcntl(memory.get(), F_GET_SEALS);
  if (seals < 0 || (seals & kSeals) != kSeals || fstat(memory.get(), &status) != 0 ||
      status.st_size != sizeof(Layout)) {
    return Error{JaxXhost_System, "the shared memory is missing, unsealed or of the wrong size"};
  }
  void* address = mmap(nullptr, sizeof(Layout), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE,
                       memory.get(), 0);
  if (address == MAP_FAILED) return SystemError("cannot map shared memory");
  madvise(address, sizeof(Layout), MADV_DONTFORK);
  SharedRings rings;
  rings.layout_.reset(static_cast<Layout*>(address));
  rings.dialer_ = dialer;
  return rings;
}

void SharedRings::Unmap::operator()(Layout* layout) const { munmap(layout, sizeof(Layout)); }

std::unique_ptr<Stream> SharedRings::IntoStream(Fd socket) && {
  return std::make_unique<RingStream>(std::move(*this), std::move(socket));
}

}  // namespace xhost
