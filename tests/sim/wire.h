// The connection between a communicator's two ranks: one abstract Unix socket per direction, so
// nothing outlives the processes. Its methods block, and are called without the simulator's lock.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace sim {

class Wire {
 public:
  enum class Outcome { kDone, kBroken, kSentMore, kSentLess };

  Wire(std::string name, int rank);
  ~Wire();
  Wire(const Wire&) = delete;
  Wire& operator=(const Wire&) = delete;

  // Waits for the other rank.
  bool Connect();

  // Waits until the other rank, too, uses these directions for the first time.
  bool Greet(bool sending, bool receiving);

  // Waits for the matching receive. An `eager` send that is small does not, and is then lost if
  // this rank leaves before the other has taken it.
  Outcome Send(const void* data, size_t size, bool eager);
  Outcome Receive(void* data, size_t size);

  // Ends every wait, now and later. Safe from any thread.
  void Interrupt();

  // Shows the other rank that this one has gone. No other call may be running.
  void Close();

 private:
  bool Await(int socket, short events, int timeout_ms = -1);
  bool Write(int socket, const void* data, size_t size);
  bool Read(int socket, void* data, size_t size);

  const std::string name_;
  const int rank_;
  int interrupted_;
  int outgoing_ = -1;
  int incoming_ = -1;
  int unanswered_sends_ = 0;
};

}  // namespace sim
