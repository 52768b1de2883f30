#include "net/address.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <strings.h>
#include <sys/un.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <vector>

#include "base/fd.h"
#include "base/text.h"

namespace xhost {
namespace {

Address CopyAddress(const sockaddr* from) {
  Address address;
  address.size = from->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  std::memcpy(&address.storage, from, address.size);
  return address;
}

Result<std::vector<Address>> Resolve(const std::string& host, int port, int flags) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  hints.ai_flags = flags | AI_NUMERICSERV;
  addrinfo* list = nullptr;
  if (int error = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &list)) {
    return Error{JaxXhost_System,
                 Cat("cannot resolve '", Printable(host), "': ", gai_strerror(error))};
  }
  std::vector<Address> found;
  for (addrinfo* entry = list; entry; entry = entry->ai_next)
    found.push_back(CopyAddress(entry->ai_addr));
  freeaddrinfo(list);
  return found;
}

// IPv4 first. Link-local IPv6 addresses are left out: their scope means nothing to a peer.
Result<std::vector<Interface>> ListInterfaces() {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) return SystemError("getifaddrs");
  std::vector<Interface> found;
  for (int family : {AF_INET, AF_INET6}) {
    for (ifaddrs* entry = list; entry; entry = entry->ifa_next) {
      if (!entry->ifa_addr || entry->ifa_addr->sa_family != family) continue;
      Address address = CopyAddress(entry->ifa_addr);
      if ((entry->ifa_flags & IFF_UP) && !address.host().starts_with("fe80:")) {
        found.push_back({entry->ifa_name, address});
      }
    }
  }
  freeifaddrs(list);
  return found;
}

// Connecting a datagram socket only consults the routing table.
Result<Address> SourceAddressFor(const std::string& host) {
  constexpr int kAnyPort = 9;
  XHOST_ASSIGN(targets, Address::Lookup(host, kAnyPort));
  for (const Address& target : targets) {
    Fd probe = Fd::Open([&] { return socket(target.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0); });
    Address source;
    if (probe && connect(probe.get(), target.get(), target.size) == 0 &&
        getsockname(probe.get(), source.get(), &source.size) == 0) {
      return Address::Parse(source.host(), 0);
    }
  }
  return SystemError(Cat("no route to '", Printable(host), "'"));
}

}  // namespace

Result<Address> Address::Parse(const std::string& host, int port) {
  XHOST_ASSIGN(found, Resolve(host, port, AI_NUMERICHOST));
  return found.front();
}

Result<std::vector<Address>> Address::Lookup(const std::string& host, int port) {
  XHOST_ASSIGN(found, Resolve(host, port, 0));
  std::stable_partition(found.begin(), found.end(),
                        [](const Address& a) { return a.family() == AF_INET; });
  return found;
}

Address Address::Unix(const std::string& name) {
  sockaddr_un local{};
  local.sun_family = AF_UNIX;
  size_t length = name.copy(local.sun_path + 1, sizeof local.sun_path - 1);
  Address address;
  std::memcpy(&address.storage, &local, sizeof local);
  address.size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length);
  return address;
}

std::string Address::host() const {
  char text[NI_MAXHOST] = "";
  getnameinfo(get(), size, text, sizeof text, nullptr, 0, NI_NUMERICHOST);
  return text;
}

int Address::port() const {
  static_assert(offsetof(sockaddr_in, sin_port) == offsetof(sockaddr_in6, sin6_port));
  sockaddr_in inet;
  std::memcpy(&inet, &storage, sizeof inet);
  return ntohs(inet.sin_port);
}

void Address::set_port(uint16_t port) {
  port = htons(port);
  std::memcpy(reinterpret_cast<char*>(&storage) + offsetof(sockaddr_in, sin_port), &port,
              sizeof port);
}

bool Address::loopback() const { return host().starts_with("127.") || host() == "::1"; }

std::string Address::ToString() const {
  if (family() == AF_UNIX) return "a local socket";
  return family() == AF_INET6 ? Cat("[", host(), "]:", port()) : Cat(host(), ":", port());
}

Result<Interface> ChooseInterface(const std::string& setting, const std::string& route_to) {
  XHOST_ASSIGN(interfaces, ListInterfaces());
  if (setting.empty()) {
    auto source = route_to.empty() ? Address::Parse("127.0.0.1", 0) : SourceAddressFor(route_to);
    if (!source) {
      return Error{JaxXhost_System, source.error().message +
                                        "; set JAX_XHOST_INTERFACE to the interface to listen on"};
    }
    for (const Interface& known : interfaces) {
      if (known.address.host() == source->host()) return known;
    }
    return Interface{"unknown", *source};
  }
  auto numeric = Address::Parse(setting, 0);
  std::string choices;
  for (const Interface& known : interfaces) {
    if (strcasecmp(known.name.c_str(), setting.c_str()) == 0) return known;
    if (numeric && known.address.host() == numeric->host()) return known;
    choices += Cat(choices.empty() ? "" : ", ", known.name, " (", known.address.host(), ")");
  }
  if (numeric && numeric->host().starts_with("127.")) return Interface{"lo", *numeric};
  return Invalid(Cat("interface '", Printable(setting),
                     "' is not the name or address of an interface that is up here; use one of ",
                     choices));
}

Result<std::vector<std::string>> OwnHosts(const std::string& setting, const std::string& route_to) {
  auto chosen = ChooseInterface(setting, route_to);
  if (!setting.empty()) {
    if (!chosen) return chosen.error();
    return std::vector{chosen->address.host()};
  }
  XHOST_ASSIGN(interfaces, ListInterfaces());
  if (chosen) interfaces.insert(interfaces.begin(), *chosen);
  std::vector<std::string> hosts;
  for (const auto& [name, address] : interfaces) {
    if (!address.loopback() && !address.host().starts_with("169.254.")) {
      hosts.push_back(address.host());
    }
  }
  return hosts;
}

}  // namespace xhost
