// What a process publishes about itself, and the first bytes of every connection.
#pragma once

#include <array>
#include <span>
#include <string>

#include "base/limits.h"
#include "net/address.h"

namespace xhost {

inline constexpr size_t kTokenBytes = 32;

// A process's entry in the store.
struct Card {
  std::string host_id;       // Equal for processes that share a loopback interface.
  Address address;           // As bound.
  std::string local_socket;  // "-" if it cannot use shared memory.
  std::string token;
  std::string transport;
  int stripes = 0;
  std::string key;  // For TLS. Unlike the token, it is never sent over a connection.
  bool encrypt = false;
  std::string advertised;  // The host to dial in place of the address's, if any.

  std::string ToDial() const;  // "host:port"
  std::string Encode() const;
  static Result<Card> Decode(const std::string& text);
};

using Magic = std::array<char, 8>;

// From the dialer, inside TLS if either end encrypts. Over the local socket, which never leaves the
// kernel and so needs no TLS, the shared memory comes with it.
struct Hello {
  static constexpr Magic kMagic{'J', 'A', 'X', 'X', 'H', 'O', 'S', 'T'};
  static constexpr int32_t kMain = -1;

  Magic magic = kMagic;
  uint32_t version = kProtocolVersion;
  int32_t from = 0;
  int32_t stripe = kMain;
  int32_t stripes = 0;
  std::array<char, kTokenBytes> token{};  // The listener's.

  // Why the listener with this card, in a job of `size`, should drop it; or null.
  const char* Objection(const Card& card, int rank, int size) const;
};

// The listener's answers. It does not answer a Hello that it objects to.
inline constexpr Magic kAccepted{'X', 'H', 'O', 'S', 'T', ' ', 'O', 'K'};
inline constexpr Magic kCrossed{'X', 'H', 'O', 'S', 'T', ' ', '>', '<'};  // Its own dial wins.
inline constexpr Magic kNoMemory{'X', 'H', 'O', 'S', 'T', ' ', 'N', 'M'};

std::string HostId();

}  // namespace xhost
