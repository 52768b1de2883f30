// Shared-memory rings whose other end misbehaves.
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "cluster.h"
#include "transport/shm.h"

namespace xhost::test {
namespace {

// Two ends of one connection, and a third mapping through which the test plays a faulty peer.
class Rings : public testing::Test {
 protected:
  void SetUp() override {
    auto memory = SharedRings::Allocate();
    ASSERT_TRUE(memory);
    int sockets[2];
    ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, sockets), 0);
    for (bool dialer : {false, true}) {
      auto rings = SharedRings::Map(*memory, dialer);
      ASSERT_TRUE(rings);
      (dialer ? reader : writer) =
          std::move(*rings).IntoStream(Fd::Open([&] { return sockets[dialer]; }));
    }
    page = mmap(nullptr, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, memory->get(), 0);
    ASSERT_NE(page, MAP_FAILED);
  }
  void TearDown() override { munmap(page, 4096); }

  // The counters of the ring from `writer` to `reader`.
  uint64_t& written() { return static_cast<uint64_t*>(page)[0]; }
  uint64_t& read() { return static_cast<uint64_t*>(page)[128 / sizeof(uint64_t)]; }

  size_t Write(Bytes bytes) {
    iovec span{bytes.data(), bytes.size()};
    return writer->Write({&span, 1});
  }
  static std::string Read(Stream& stream) {
    Bytes bytes(100, '\0');
    iovec span{bytes.data(), bytes.size()};
    Result<size_t> count = stream.Read({&span, 1}, false);
    return count ? bytes.substr(0, *count) : count.error().message;
  }
  void PassFiveBytes() {
    ASSERT_EQ(Write("hello"), 5u);
    ASSERT_EQ(Read(*reader), "hello");
    ASSERT_EQ(written(), 5u);
    ASSERT_EQ(read(), 5u);
  }
  static bool FindsCorruption(Stream& stream) {
    return !stream.PrepareToSleep(false) && Read(stream).ends_with("is corrupt");
  }

  std::unique_ptr<Stream> writer, reader;
  void* page = nullptr;
};

TEST_F(Rings, AWriteCounterBeyondTheRingIsAnError) {
  PassFiveBytes();
  written() += 4 * MiB + 1;
  EXPECT_TRUE(FindsCorruption(*reader));
  written() = 5;
  EXPECT_TRUE(FindsCorruption(*reader));
}

TEST_F(Rings, AWriteCounterThatGoesBackIsAnError) {
  PassFiveBytes();
  written() = 4;
  EXPECT_TRUE(FindsCorruption(*reader));
}

TEST_F(Rings, AReadCounterAheadOfTheWriterIsAnError) {
  PassFiveBytes();
  read() = uint64_t{1} << 40;
  size_t total = 0;
  while (size_t count = total <= 4 * MiB ? Write(Bytes(MiB, 'x')) : 0) total += count;
  EXPECT_LE(total, 4 * MiB);
  EXPECT_TRUE(FindsCorruption(*writer));
}

TEST(RingMemory, MemoryThatThePeerCouldShrinkIsRefused) {
  auto sealed = SharedRings::Allocate();
  ASSERT_TRUE(sealed);
  Fd unsealed = Fd::Open([] { return memfd_create("unsealed", MFD_ALLOW_SEALING); });
  ASSERT_EQ(ftruncate(unsealed.get(), lseek(sealed->get(), 0, SEEK_END)), 0);
  EXPECT_FALSE(SharedRings::Map(unsealed, false));
  EXPECT_FALSE(SharedRings::Map(Fd(), false));
  EXPECT_NE(ftruncate(sealed->get(), 4096), 0);
}

}  // namespace
}  // namespace xhost::test
