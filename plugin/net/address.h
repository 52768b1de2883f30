// IP addresses, and choosing the one to listen on.
#pragma once

#include <netinet/in.h>
#include <sys/socket.h>

#include <string>

#include "base/error.h"

namespace xhost {

// Of any family.
struct Address {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;

  // From a numeric host; asks no name server.
  static Result<Address> Parse(const std::string& host, int port);
  // In Linux's abstract namespace: no file, and gone with its process.
  static Address Unix(const std::string& name);

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
  int family() const { return storage.ss_family; }
  std::string host() const;
  int port() const;
  std::string ToString() const;  // "host:port" or "[host]:port".
};

struct Interface {
  std::string name;
  Address address;
};

// The interface that `setting` names (by name or address); else the one that routes to the host
// `route_to`; else loopback. Sends no packet.
Result<Interface> ChooseInterface(const std::string& setting, const std::string& route_to);

}  // namespace xhost
