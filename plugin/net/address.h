// IP addresses, and choosing the one to listen on.
#pragma once

#include <netinet/in.h>
#include <sys/socket.h>

#include <string>
#include <vector>

#include "base/error.h"

namespace xhost {

// Of any family.
struct Address {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;

  // From a numeric host; asks no name server.
  static Result<Address> Parse(const std::string& host, int port);
  // From a host name too, so it may block. IPv4 first.
  static Result<std::vector<Address>> Lookup(const std::string& host, int port);
  // In Linux's abstract namespace: no file, and gone with its process.
  static Address Unix(const std::string& name);

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
  int family() const { return storage.ss_family; }
  std::string host() const;
  int port() const;
  void set_port(uint16_t port);
  bool loopback() const;
  std::string ToString() const;  // "host:port" or "[host]:port".
};

struct Interface {
  std::string name;
  Address address;
};

// The interface that `setting` names (by name or address); else the one that routes to the host
// `route_to`; else loopback. Sends no packet.
Result<Interface> ChooseInterface(const std::string& setting, const std::string& route_to);

// The hosts under which others may reach a socket that is bound to all interfaces, best first: that
// of `setting` alone; else the one that routes to `route_to`, and the rest, without loopback.
Result<std::vector<std::string>> OwnHosts(const std::string& setting, const std::string& route_to);

}  // namespace xhost
