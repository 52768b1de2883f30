// Non-blocking stream sockets.
#pragma once

#include <sys/types.h>

#include <span>

#include "base/fd.h"
#include "net/address.h"

namespace xhost {

// Fills in the port if it was 0.
Result<Fd> Listen(Address& address);
// On the first of these ports that is free, which it fills in.
Result<Fd> Listen(Address& address, std::span<const uint16_t> ports);

// Starts to connect; the socket turns writable when that ends, which without any answer takes 7 s.
// On failure errno says why.
Fd Dial(const Address& address);

// The errno with which connecting ended, or 0. A firewall's ICMP refusal is EACCES, so that
// ECONNREFUSED is left for a port on which nothing listens.
int DialResult(const Fd& socket);

// Empty if nobody is waiting, or on failure; errno says which.
Fd Accept(const Fd& listener);

// Sends a few bytes at once, and with them a descriptor unless it is empty.
bool SendWithFd(const Fd& socket, std::span<const char> bytes, const Fd& passed);

// As recv(). Keeps the first descriptor that comes along in `passed`, and closes any others.
ssize_t ReceiveWithFd(const Fd& socket, std::span<char> bytes, Fd& passed);

}  // namespace xhost
