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

Result<Fd> ListenOnTcp(Address& address, const std::vector<uint16_t>& ports) {
  if (ports.empty()) return Listen(address);
  Result<Fd> listener = Listen(address, ports);
  if (listener) return listener;
  return Error{
      JaxXhost_System,
      Cat(listener.error().message, "; JAX_XHOST_PORTS lists ", ports.size(),
          ", and each process on a host needs one for its job, and more for each open link, "
          "publisher and subscriber")};
}

}  // namespace

Result<Listeners> Listeners::Open(const Options& options) {
  XHOST_ASSIGN(chosen, ChooseInterface(options.interface, options.route_to));
  XHOST_ASSIGN(tcp, ListenOnTcp(chosen.address, options.ports));
  XHOST_ASSIGN(token, RandomHex(kTokenBytes));
  XHOST_ASSIGN(key, RandomHex(kTokenBytes));
  XHOST_ASSIGN(unique, RandomHex(24));
  Listeners listeners;
  listeners.card = {.host_id = HostId(),
                    .address = chosen.address,
                    .local_socket = "-",
                    .token = token,
                    .transport = options.transport,
                    .stripes = options.stripes,
                    .key = key,
                    .encrypt = options.encrypt,
                    .advertised = options.advertise};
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
