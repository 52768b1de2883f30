// Non-blocking stream sockets.
#pragma once

#include <sys/types.h>

#include <span>

#include "base/fd.h"
#include "net/address.h"

namespace xhost {

// Fills in the port if it was 0.
Result<Fd> Listen(Address& address);

// Starts to connect; the socket turns writable when that ends. On failure errno says why.
Fd Dial(const Address& address);

// The errno with which connecting ended, or 0.
int DialResult(const Fd& socket);

// Empty if nobody is waiting, or on failure; errno says which.
Fd Accept(const Fd& listener);

// Sends a few bytes at once, and with them a descriptor unless it is empty.
bool SendWithFd(const Fd& socket, std::span<const char> bytes, const Fd& passed);

// As recv(). Keeps the first descriptor that comes along in `passed`, and closes any others.
ssize_t ReceiveWithFd(const Fd& socket, std::span<char> bytes, Fd& passed);

}  // namespace xhost
