#include "connect/listeners.h"

#include "base/text.h"
#include "net/socket.h"
#include "transport/shm.h"

namespace xhost {
namespace {

Result<Fd> ListenLocally(const std::string& name) {
  XHOST_ASSIGN(memory, SharedRings::Allocate());
  if (auto rings = SharedRings::Map(memory, true); !rings) return rings.error();
  Address address = Address::Unix(name);
  return Listen(address);
}

}  // namespace

Result<Listeners> Listeners::Open(const Options& options) {
  XHOST_ASSIGN(chosen, ChooseInterface(options.interface, options.route_to));
  XHOST_ASSIGN(tcp, Listen(chosen.address));
  XHOST_ASSIGN(token, RandomHex(kTokenBytes));
  XHOST_ASSIGN(unique, RandomHex(24));
  Listeners listeners;
  listeners.card = {HostId(), chosen.address, "-", token, options.transport, options.stripes};
  listeners.interface = chosen.name;
  listeners.tcp = std::move(tcp);

  std::string name = "jax_xhost-" + unique;
  if (options.transport == "tcp" || options.transport == "rdma") {
    listeners.no_shm = "the transport is set to '" + options.transport + "'";
  } else if (auto local = ListenLocally(name)) {
    listeners.local = std::move(*local);
    listeners.card.local_socket = name;
  } else {
    listeners.no_shm = local.error().message;
  }
  return listeners;
}

}  // namespace xhost
