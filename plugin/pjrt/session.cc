#include "pjrt/session.h"

#include <cstring>

#include "net/tls.h"
#include "transport/nccl/nccl.h"

using namespace xhost;

int JaxXhost_Session::ToEngine(int64_t process) const {
  if (!joined) return process >= 0 && process < engine->options().size ? process : -1;
  if (process == joined->process_index) return engine->options().rank;
  int64_t guest = process - joined->first_guest;
  return guest >= 0 && guest < joined->num_guests ? joined->first_peer + guest : -1;
}

int JaxXhost_Session::FromEngine(int peer) const {
  return joined ? peer - joined->first_peer + joined->first_guest : peer;
}

Result<std::pair<int, int>> JaxXhost_Session::Locate(int64_t device) const {
  int64_t id = device;
  if (uses_client_ids) {
    auto found = client->devices.find(device);
    id = found == client->devices.end() ? -1 : found->second;
  }
  int process = ToEngine(id >> 32);
  if (process < 0 || (id & 0xffffffff) > 0xffff) {
    return Invalid(Cat("there is no device with the id ", device));
  }
  return std::pair<int, int>(process, id & 0xffff);
}

namespace xhost {
namespace {

constexpr size_t kLongestHostName = 253;

class GivenStore final : public Store {
 public:
  explicit GivenStore(const JaxXhost_Store& store) : store_(store) {}
  ~GivenStore() override {
    if (store_.release) store_.release(store_.context);
  }
  bool usable() const { return store_.put && store_.try_get; }

  bool Put(const std::string& key, const std::string& value) override {
    return store_.put(store_.context, {key.data(), key.size()}, {value.data(), value.size()});
  }
  std::string TryGet(const std::string& key) override {
    std::string value(1024, '\0');
    size_t size =
        store_.try_get(store_.context, {key.data(), key.size()}, value.data(), value.size());
    value.resize(std::min(size, value.size()));
    return value;
  }

 private:
  const JaxXhost_Store store_;
};

Result<Options> NetworkOptions(const JaxXhost_Session_Create_Args& given) {
  JaxXhost_Session_Create_Args args{};  // What an older client does not know of stays zero.
  std::memcpy(&args, &given, std::min(given.struct_size, sizeof args));
  Options options;
  if (args.transport) options.transport = args.transport;
  if (options.transport != "auto" && options.transport != "shm" && options.transport != "tcp" &&
      options.transport != "rdma") {
    return Invalid(
        Cat("transport is '", Printable(options.transport), "'; use auto, shm, tcp or rdma"));
  }
  if (args.network_interface) options.interface = args.network_interface;
  if (args.route_to) options.route_to = args.route_to;
  if (args.ports) options.ports.assign(args.ports, args.ports + args.num_ports);
  if (std::ranges::count(options.ports, 0)) return Invalid("ports holds 0; use 1 to 65535");
  if (args.advertise) options.advertise = args.advertise;
  if (options.advertise.size() > kLongestHostName ||
      std::ranges::any_of(options.advertise, [](unsigned char c) { return c <= ' ' || c > '~'; })) {
    return Invalid(
        Cat("advertise is '", Printable(options.advertise), "'; use a host name or an address"));
  }
  options.encrypt = args.encrypt;
  if (options.encrypt && options.transport == "rdma") {
    return Invalid("the transport 'rdma' cannot be encrypted; use 'tcp', or do not encrypt");
  }
  if (options.encrypt) XHOST_TRY(Tls::Load());
  if (args.stripes < -1 || args.stripes > kMaxStripes) {
    return Invalid(Cat("stripes is ", args.stripes, "; use -1 to ", kMaxStripes));
  }
  // A stripe keeps a core busy, and most cores belong to the application.
  int by_cores = UsableCores() < 8 ? 0 : std::min(UsableCores() / 4, 4);
  options.stripes = args.stripes == 0 ? by_cores : std::max(args.stripes, 0);
  return options;
}

}  // namespace

Result<std::unique_ptr<JaxXhost_Session>> CreateSession(const JaxXhost_Session_Create_Args& args) {
  auto store = std::make_shared<GivenStore>(args.store);
  XHOST_ASSIGN(options, NetworkOptions(args));
  auto session = std::make_unique<JaxXhost_Session>();
  options.name = args.name ? args.name : "default";
  options.rank = args.process_index;
  options.size = args.process_count;
  options.reports = args.reports;
  if (args.cuda_ordinals) {
    options.cuda_ordinals.assign(args.cuda_ordinals, args.cuda_ordinals + args.num_cuda_ordinals);
  }
  if (args.client) {
    XHOST_ASSIGN(client, pjrt::Client::Inspect(args.client));
    session->client = client;
    options.cuda_ordinals = client.ordinals;
    session->uses_client_ids = args.process_count == 0;
    if (session->uses_client_ids) {
      options.rank = client.process_index;
      options.size = client.process_count;
    }
  }
  if (options.rank < 0 || options.rank >= options.size) {
    return Invalid(Cat("process_index ", options.rank, " is not below process_count ", options.size,
                       "; pass a client, or both numbers"));
  }
  options.store = store->usable() ? store : pjrt::MakeCallbackStore(args.client_args);
  if (args.struct_size >= offsetof(JaxXhost_Session_Create_Args, open) + sizeof args.open &&
      args.open) {
    if (args.client || options.store) return Invalid("an open session takes no client or store");
    options.store = options.guests = std::make_shared<Guests>(options.size);
  }
  if (options.size > 1 && !options.store) {
    return Invalid("several processes need a store, or client_args with key-value callbacks");
  }
  for (int i = 0; args.peer_names && i < options.size; ++i) {
    options.peer_names.push_back(Printable(args.peer_names[i] ? args.peer_names[i] : ""));
  }

  session->devices = std::make_shared<cuda::Devices>(options.cuda_ordinals);
  auto make_device = [devices = session->devices](TransportEvents& events) {
    return MakeNcclTransport(events, devices);
  };
  XHOST_ASSIGN(engine, Engine::Create(std::move(options), make_device));
  session->engine = engine;
  return session;
}

Result<std::string> JoinSession(JaxXhost_Join_Args& args) {
  if (!args.session->engine->options().guests || args.session->joined) {
    return Invalid("only a session that was created as open can be joined");
  }
  const int64_t end = int64_t{args.first_guest} + args.num_guests;
  bool own_is_guest = args.process_index >= args.first_guest && args.process_index < end;
  if (args.first_guest < 0 || args.num_guests < 1 || end > args.process_count || own_is_guest ||
      args.process_index < 0 || args.process_index >= args.process_count || !args.peer_names) {
    return Invalid(
        "the guests and process_index must be different processes below process_count, and each "
        "process needs a name");
  }
  auto name = [&](int i) { return Printable(args.peer_names[i] ? args.peer_names[i] : ""); };
  Guests::Group group{.own_rank = args.process_index,
                      .first_rank = args.first_guest,
                      .own_name = name(args.process_index)};
  for (int i = args.first_guest; i < end; ++i) group.names.push_back(name(i));
  auto session = std::make_unique<JaxXhost_Session>(*args.session);
  XHOST_ASSIGN(joined, session->engine->Join(std::move(group)));
  session->joined = {args.process_index, args.first_guest, args.num_guests, joined.first};
  args.joined = session.release();
  args.first_peer = joined.first;
  return joined.card;
}

Result<std::string> Probe(const JaxXhost_Session_Create_Args& args) {
  XHOST_ASSIGN(options, NetworkOptions(args));
  XHOST_ASSIGN(listeners, Listeners::Open(options));
  auto verdict = [](bool available, const std::string& reason) {
    return Cat("{\"available\":", available ? "true" : "false", ",\"reason\":", Json(reason), "}");
  };
  bool tcp = options.transport != "shm";
  Result<int> nccl = cuda::Load();
  Result<std::string> fabric = rdma::TryFabric(listeners.card.address.host());
  return Cat(
      "{\"address\":", Json(listeners.card.address.host()),
      ",\"interface\":", Json(listeners.interface), ",\"protocol\":", kProtocolVersion,
      ",\"abi\":", JAX_XHOST_ABI_VERSION, ",\"transports\":{\"shm\":",
      verdict(!!listeners.local, listeners.local ? "for peers on this host" : listeners.no_shm),
      ",\"tcp\":",
      verdict(tcp, tcp ? Cat("with ", options.stripes, " extra stripes",
                             options.encrypt ? ", encrypted" : "")
                       : "the transport is set to 'shm'"),
      ",\"rdma\":", verdict(!!fabric, fabric ? *fabric : fabric.error().message),
      ",\"nccl\":", verdict(!!nccl, nccl ? Cat("NCCL version code ", *nccl) : nccl.error().message),
      "}}");
}

}  // namespace xhost
