// Fabric, on libfabric.
#include "transport/rdma/fabric.h"

#include <sys/random.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <algorithm>
#include <filesystem>
#include <map>

#include "base/text.h"
#include "transport/rdma/chunk.h"
#include "transport/rdma/providers.h"

namespace xhost::rdma {
namespace {

// On `verbs`, two endpoints pin 66 MiB of libfabric's own buffers, and a peer's chunks 60 more.
constexpr size_t kLeastLockedBytes = 128 << 20;
// The polls in a row that must find no ended read before an endpoint on `verbs` is closed.
constexpr int kQuietPolls = 16;

struct CloseObject {
  void operator()(auto* object) const { object->fid.ops->close(&object->fid); }
};
template <class T>
using Owned = std::unique_ptr<T, CloseObject>;

rlim_t LockLimit() {
  rlimit limit{};
  return getrlimit(RLIMIT_MEMLOCK, &limit) == 0 ? limit.rlim_cur : RLIM_INFINITY;
}

Failure CheckFabric(const Provider& provider, ssize_t result, const char* action) {
  if (result >= 0) return {};
  std::string text = Cat("libfabric (", provider.Describe(), ") cannot ", action, ": ",
                         provider.library->fi_strerror(static_cast<int>(-result)));
  if ((result == -ENOMEM || result == -EPERM) && LockLimit() != RLIM_INFINITY) {
    text += Cat(". RDMA locks memory, and `ulimit -l` allows only ", LockLimit() >> 10,
                " KiB; set it to unlimited (in Docker, --ulimit memlock=-1)");
  }
  return Error{JaxXhost_System, text};
}

// Owns what `open` makes.
template <class T>
Failure Make(Owned<T>& owner, const Provider& provider, const char* action, auto open) {
  T* object = nullptr;
  XHOST_TRY(CheckFabric(provider, open(&object), action));
  owner.reset(object);
  return {};
}

struct RealRegistration final : Registration {
  Owned<fi::Memory> memory;
};

class RealEndpoint final : public Endpoint {
 public:
  explicit RealEndpoint(const Provider& provider) : provider_(provider) {}
  ~RealEndpoint() override {
    bool old_tcp = provider_.software() && provider_.library->fi_version() < (1 << 16 | 18);
    if (!unfinished_.empty() && old_tcp) BreakConnections();
    if (enabled() && provider_.layered() && !provider_.software()) ReadOwnMessages();
  }

  Failure Open(fi::Domain* domain, size_t peers) {
    fi::Info* info = provider_.info.get();
    // Room for every read that can be under way: `verbs` does not notice an overrun.
    fi::QueueAttr queue{.size = peers * kWindow, .format = fi::kOnlyContexts};
    fi::AddressesAttr addresses{.type = info->domain_attr->av_type, .count = peers};
    XHOST_TRY(Make(queue_, provider_, "open a completion queue",
                   [&](auto out) { return domain->ops->cq_open(domain, &queue, out, nullptr); }));
    XHOST_TRY(Make(addresses_, provider_, "open an address vector", [&](auto out) {
      return domain->ops->av_open(domain, &addresses, out, nullptr);
    }));
    XHOST_TRY(Make(endpoint_, provider_, "open an endpoint",
                   [&](auto out) { return domain->ops->endpoint(domain, info, out, nullptr); }));
    fi::Object* self = &endpoint_->fid;
    char name[kMaxFabricText];
    size_t size = sizeof name;
    int result = self->ops->bind(self, &addresses_->fid, 0);
    if (!result) result = self->ops->bind(self, &queue_->fid, fi::kTransmit | fi::kReceive);
    if (!result) result = self->ops->control(self, fi::kEnable, nullptr);
    if (!result) result = endpoint_->cm->getname(self, name, &size);
    if (Failure failure = CheckFabric(provider_, result, "enable an endpoint")) {
      if (result == -EINVAL)
        failure->message += ". If its queues are short, set FI_UNIVERSE_SIZE=64";
      return failure;
    }
    address_.assign(name, size);
    return {};
  }

  const std::string& address() const override { return address_; }

  Result<bool> Read(const std::string& source, const Grant& grant, Registration& into,
                    fi::Context& context) override {
    XHOST_ASSIGN(peer, Resolve(source));
    ssize_t result = endpoint_->rma->read(endpoint_.get(), into.data, grant.size, into.descriptor,
                                          peer, grant.address, grant.key, &context);
    if (result == -EAGAIN) return false;
    XHOST_TRY(CheckFabric(provider_, result, "start a read"));
    unfinished_[&context] = peer;
    return true;
  }

  Completion Poll() override {
    void* context = nullptr;
    ssize_t result = queue_->ops->read(queue_.get(), &context, 1);
    if (result == -EAGAIN) return {};
    if (result == -fi::kErrorWaits) {
      fi::QueueError error{};
      if (queue_->ops->readerr(queue_.get(), &error, 0) != 1) return {};
      context = error.op_context;
      result = error.err ? -std::abs(error.err) : -EIO;
    }
    unfinished_.erase(context);
    return {static_cast<fi::Context*>(context), CheckFabric(provider_, result, "finish a read")};
  }

 private:
  bool enabled() const { return !address_.empty(); }

  // On `verbs`, libfabric's two ends send each other a credit as soon as they have connected. Up to
  // 2.6, closing frees a connection and only then handles what has arrived on it, so an unread
  // credit crashes the process. A poll handles at most 32 arrivals, hence several.
  void ReadOwnMessages() {
    for (int quiet = 0; quiet < kQuietPolls;) quiet = Poll().context ? 0 : quiet + 1;
  }

  // Before 1.18, the `tcp` provider frees a half-received read twice when it is closed, and
  // crashes. It does cope with a socket that ends, so those to our sources are ended first.
  void BreakConnections() {
    std::error_code error;
    for (std::filesystem::directory_iterator entry("/proc/self/fd", error), end;
         !error && entry != end; entry.increment(error)) {
      int fd = std::atoi(entry->path().filename().c_str());
      sockaddr_storage remote{};
      socklen_t size = sizeof remote;
      if (getpeername(fd, reinterpret_cast<sockaddr*>(&remote), &size) != 0) continue;
      auto source = peers_.find({reinterpret_cast<char*>(&remote), size});
      auto from_it = [&](const auto& read) { return read.second == source->second; };
      if (source != peers_.end() && std::ranges::any_of(unfinished_, from_it)) {
        shutdown(fd, SHUT_RDWR);
      }
    }
    // A read that had not begun to arrive may be dropped without a word, so this also ends once
    // the provider has had rounds enough to empty its sockets.
    for (size_t rounds = unfinished_.size() * 64; !unfinished_.empty() && rounds; --rounds) Poll();
  }

  Result<uint64_t> Resolve(const std::string& source) {
    if (auto known = peers_.find(source); known != peers_.end()) return known->second;
    // libfabric takes an address without its length, and the peer's may be too short.
    std::string padded = source + std::string(kMaxFabricText, '\0');
    uint64_t peer = 0;
    int count = addresses_->ops->insert(addresses_.get(), padded.data(), 1, &peer, 0, nullptr);
    XHOST_TRY(CheckFabric(provider_, count ? count : -EINVAL, "use the peer's address"));
    return peers_[source] = peer;
  }

  const Provider& provider_;
  Owned<fi::Queue> queue_;
  Owned<fi::Addresses> addresses_;
  Owned<fi::Endpoint> endpoint_;  // Closed first.
  std::string address_;
  std::map<std::string, uint64_t> peers_;
  std::map<void*, uint64_t> unfinished_;  // The peer of each read, by its context.
};

class RealFabric final : public Fabric {
 public:
  RealFabric(Provider provider, int peers) : provider_(std::move(provider)), peers_(peers) {
    const fi::Info& info = *provider_.info;
    dialect = Cat(info.fabric_attr->prov_name, info.addr_format == fi::kIpv6 ? " over IPv6" : "");
    description = Cat("using ", provider_.Describe(), "; found ", provider_.choices);
    software = provider_.software();
  }

  Failure Open() {
    fi::Info* info = provider_.info.get();
    XHOST_TRY(Make(fabric_, provider_, "open the fabric", [&](auto out) {
      return provider_.library->fi_fabric(info->fabric_attr, out, nullptr);
    }));
    XHOST_TRY(Make(domain_, provider_, "open the device", [&](auto out) {
      return fabric_->ops->domain(fabric_.get(), info, out, nullptr);
    }));
    if (software || LockLimit() >= kLeastLockedBytes) return {};
    // Short of locked memory, libfabric would just never connect. Only a trial tells whether the
    // limit binds this process.
    auto trial = std::make_unique_for_overwrite<char[]>(kLeastLockedBytes);
    auto registered = Register({trial.get(), kLeastLockedBytes}, Use::kDestination);
    return registered ? Failure() : registered.error();
  }

  Result<std::unique_ptr<Registration>> Register(std::span<char> memory, Use use) override {
    const fi::DomainAttr& domain = *provider_.info->domain_attr;
    // Where the choice is ours, a stranger cannot guess the key.
    uint64_t key = 0;
    if (!(domain.mr_mode & fi::kMrProviderKey) &&
        getrandom(&key, std::min(sizeof key, domain.mr_key_size), 0) < 0) {
      return SystemError("getrandom");
    }
    auto made = std::make_unique<RealRegistration>();
    XHOST_TRY(Make(made->memory, provider_, "register memory", [&](auto out) {
      uint64_t access = use == Use::kSource ? fi::kRemoteRead : fi::kRead;
      return domain_->mr->reg(&domain_->fid, memory.data(), memory.size(), access, 0, key, 0, out,
                              nullptr);
    }));
    bool by_address = domain.mr_mode & fi::kMrVirtualAddress;
    made->data = memory.data();
    made->descriptor = made->memory->mem_desc;
    made->grant = {by_address ? reinterpret_cast<uintptr_t>(memory.data()) : 0, made->memory->key,
                   memory.size()};
    return std::unique_ptr<Registration>(std::move(made));
  }

  Result<std::unique_ptr<Endpoint>> OpenEndpoint() override {
    auto endpoint = std::make_unique<RealEndpoint>(provider_);
    XHOST_TRY(endpoint->Open(domain_.get(), peers_));
    return std::unique_ptr<Endpoint>(std::move(endpoint));
  }

 private:
  const Provider provider_;
  const int peers_;
  Owned<fi::Fabric> fabric_;
  Owned<fi::Domain> domain_;
};

}  // namespace

Result<std::unique_ptr<Fabric>> OpenFabric(const std::string& host, int peers, int rank) {
  XHOST_ASSIGN(provider, ChooseProvider(host, rank));
  auto fabric = std::make_unique<RealFabric>(std::move(provider), peers);
  XHOST_TRY(fabric->Open());
  return std::unique_ptr<Fabric>(std::move(fabric));
}

Result<std::string> TryFabric(const std::string& host) {
  XHOST_ASSIGN(fabric, OpenFabric(host, 1));
  if (auto endpoint = fabric->OpenEndpoint(); !endpoint) return endpoint.error();
  return fabric->description;
}

}  // namespace xhost::rdma
