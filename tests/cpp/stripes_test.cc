// The extra connections of large transfers over TCP.
#include <sys/socket.h>

#include <set>

#include "cluster.h"

namespace xhost::test {
namespace {

std::set<int> ConnectedSockets() {
  std::set<int> sockets;
  for (int fd = 3; fd < 256; ++fd) {
    sockaddr_storage address;
    socklen_t size = sizeof address;
    if (getpeername(fd, reinterpret_cast<sockaddr*>(&address), &size) == 0) sockets.insert(fd);
  }
  return sockets;
}

TEST(Stripes, LaterSendsDoWithoutThoseThatHaveDied) {
  MemoryStore store;
  Session a{store, 0, 2, kStriped}, b{store, 1, 2, kStriped};
  int round = 0;
  auto moves = [&](size_t size) {
    std::string tag = std::to_string(++round);
    Bytes sent = Noise(size, round), got(size, '-');
    Event send = a.Send(1, sent, {.tag = tag}), receive = b.Receive(0, got, {.tag = tag});
    bool received = Ok(receive.Wait());
    return Ok(send.Wait()) && received && got == sent;
  };
  ASSERT_TRUE(moves(1));
  std::set<int> main = ConnectedSockets();
  ASSERT_TRUE(moves(4 * MiB));
  for (Session* end : {&a, &b}) {
    ASSERT_EQ(end->Notices(JaxXhost_NoticeDebug, "added a stripe", 2).size(), 2u);
  }
  int cut = 0;
  for (int fd : ConnectedSockets()) {
    if (main.contains(fd) || !ConnectedSockets().contains(fd)) continue;
    cut += shutdown(fd, SHUT_RDWR) == 0;
    moves(4 * MiB);  // It may be the one that finds out.
    EXPECT_TRUE(moves(4 * MiB));
  }
  EXPECT_GE(cut, 1);
}

}  // namespace
}  // namespace xhost::test
