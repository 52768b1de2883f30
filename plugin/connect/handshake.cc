#include "connect/handshake.h"

#include <sys/stat.h>

#include <fstream>

#include "base/text.h"

namespace xhost {

std::string Card::ToDial() const {
  if (advertised.empty()) return address.ToString();
  bool ipv6 = advertised.find(':') != std::string::npos;
  return Cat(ipv6 ? "[" : "", Printable(advertised), ipv6 ? "]:" : ":", address.port());
}

std::string Card::Encode() const {
  return Cat("jax_xhost ", kProtocolVersion, ' ', host_id, ' ', address.host(), ' ', address.port(),
             ' ', local_socket, ' ', token, ' ', transport, ' ', stripes, ' ', key, ' ', encrypt,
             ' ', advertised);
}

Result<Card> Card::Decode(const std::string& text) {
  if (text.starts_with("gone: ")) return Error{JaxXhost_PeerFailed, Printable(text.substr(6))};
  std::istringstream in(text);
  in.imbue(std::locale::classic());
  std::string product, host;
  uint32_t version = 0;
  int port = 0;
  Card card;
  if (in >> product >> version && product == "jax_xhost" && version != kProtocolVersion) {
    return Error{JaxXhost_PeerFailed,
                 Cat("it speaks protocol version ", version, " and this process ", kProtocolVersion,
                     "; install the same jax-xhost on both")};
  }
  in >> card.host_id >> host >> port >> card.local_socket >> card.token >> card.transport >>
      card.stripes >> card.key >> card.encrypt;
  auto address = Address::Parse(host, port);
  if (!in || product != "jax_xhost" || !address || port <= 0 || port > 65535 ||
      card.token.size() != kTokenBytes || card.key.size() != kTokenBytes || card.stripes < 0 ||
      card.stripes > kMaxStripes) {
    return Error{JaxXhost_PeerFailed, "its entry in the key-value store is malformed"};
  }
  card.address = *address;
  in >> card.advertised;
  return card;
}

const char* Hello::Objection(const Card& card, int rank, int size) const {
  if (magic != kMagic) return "it does not speak our protocol";
  if (version != kProtocolVersion) return "its protocol version differs";
  int difference = 0;  // In constant time.
  for (size_t i = 0; i < kTokenBytes; ++i) difference |= token[i] ^ card.token[i];
  if (difference) return "its token is wrong";
  bool in_range = from >= 0 && from < size && from != rank && stripe >= kMain &&
                  stripe < card.stripes && stripes >= 0 && stripes <= kMaxStripes;
  return in_range ? nullptr : "its greeting is out of range";
}

std::string HostId() {
  std::string id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> id;
  struct stat network{};
  stat("/proc/self/ns/net", &network);
  // A wrong "same host" costs only a failed attempt on the local socket.
  return Cat(id, '/', network.st_ino);
}

}  // namespace xhost
