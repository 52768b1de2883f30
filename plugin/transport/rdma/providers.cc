#include "transport/rdma/providers.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <set>
#include <vector>

#include "base/text.h"
#include "net/address.h"
#include "transport/wire.h"

namespace xhost::rdma {
namespace {

constexpr uint32_t kOldestFabric = 1 << 16 | 11;
// Asked for this version, `efa` reads with its device by default.
constexpr uint32_t kWantedFabric = 1 << 16 | 18;

constexpr char kCacheVariable[] = "FI_MR_CACHE_MAX_COUNT";

// The cache keeps a closed registration's key alive, and on `verbs` lets peers write with it.
Failure CheckCacheIsOff() {
  const char* count = std::getenv(kCacheVariable);
  if (count && count == std::string_view("0")) return {};
  return Invalid(
      Cat("libfabric's registration cache would leave arrays open to peers after "
          "their transfers; start the process with ",
          kCacheVariable, "=0"));
}

// `efa` uses the cache only for programs that leave registering to it.
bool MayCache(const Provider& provider) {
  bool efa = provider.info->fabric_attr->prov_name == std::string_view("efa");
  return !provider.software() && !(efa && provider.info->domain_attr->mr_mode & fi::kMrLocal);
}

Result<fi::Library> OpenLibfabric() {
  constexpr char kName[] = "libfabric.so.1";
  void* handle = dlopen(kName, RTLD_NOW | RTLD_NOLOAD);
  // libfabric reads its variables once, so for a copy that is loaded already it may be too late.
  if (!handle) {
    setenv(kCacheVariable, "0", false);
    XHOST_TRY(CheckCacheIsOff());
    // Before Linux 5.13, `efa` otherwise aborts a process that forks. It also aborts one that asks
    // for both this and huge pages.
    if (!std::getenv("FI_EFA_USE_HUGE_PAGE")) setenv("FI_EFA_FORK_SAFE", "1", false);
    // Or else a library that Debian's libfabric links to takes over SIGINT and SIGTERM.
    setenv("IPATH_NO_BACKTRACE", "1", false);
    handle = dlopen(kName, RTLD_NOW);
  }
  if (!handle) {
    return Error{JaxXhost_System,
                 Cat("the rdma transport cannot load ", kName, " (", dlerror(),
                     "); install libfabric, which Debian and Ubuntu call libfabric1, or add its "
                     "folder to LD_LIBRARY_PATH")};
  }
  fi::Library library;
#define XHOST_RESOLVE_FABRIC(name, ...)                                          \
  library.name = reinterpret_cast<decltype(library.name)>(dlsym(handle, #name)); \
  if (!library.name) return Error{JaxXhost_System, "libfabric lacks " #name "; upgrade it"};
  XHOST_FABRIC_FUNCTIONS(XHOST_RESOLVE_FABRIC)
  if (library.fi_version() < kOldestFabric) {
    return Error{JaxXhost_System, "libfabric is too old; install 1.11 or later"};
  }
  return library;
}

Result<const fi::Library*> LoadLibfabric() {
  static std::mutex mutex;
  static std::optional<fi::Library> library;
  std::lock_guard lock(mutex);
  if (!library) {  // A failure is not remembered: its cause may have been cured.
    XHOST_ASSIGN(opened, OpenLibfabric());
    library = opened;
  }
  return &*library;
}

// Empty unless it has an IP address.
std::string HostOf(const fi::Info& info) {
  Address address;
  bool ip = info.addr_format >= fi::kAnySocketAddress && info.addr_format <= fi::kIpv6;
  if (!ip || !info.src_addr || info.src_addrlen > sizeof address.storage) return "";
  std::memcpy(&address.storage, info.src_addr, address.size = info.src_addrlen);
  return address.host();
}

// What can read other hosts' memory, best first. With `host`, only what is bound to that.
std::vector<Provider> Candidates(const fi::Library& library, const char* host) {
  std::shared_ptr<fi::Info> hints(library.fi_dupinfo(nullptr), library.fi_freeinfo);
  if (!hints) return {};
  hints->caps = fi::kRma | fi::kRead | fi::kRemoteRead | fi::kOtherHosts;
  hints->mode = fi::kNeedsContext;
  hints->ep_attr->type = fi::kReliableDatagram;
  fi::DomainAttr& domain = *hints->domain_attr;
  domain.mr_mode = fi::kMrLocal | fi::kMrVirtualAddress | fi::kMrAllocated | fi::kMrProviderKey;
  domain.threading = fi::kOneThreadPerDomain;
  domain.data_progress = fi::kManualProgress;
  domain.resource_mgmt = fi::kGuardsItsQueues;

  fi::Info* first = nullptr;
  if (library.fi_getinfo(std::min(library.fi_version(), kWantedFabric), host, nullptr,
                         host ? fi::kSource | fi::kNumericHost : 0, hints.get(), &first)) {
    return {};
  }
  std::shared_ptr<fi::Info> list(first, library.fi_freeinfo);
  std::vector<Provider> found;
  for (fi::Info* info = first; info; info = info->next) {
    Provider provider{&library, {list, info}};
    // One layer imitates reads with datagrams. The other lists addresses that it cannot open.
    bool imitates = std::string_view(info->fabric_attr->prov_name).ends_with("ofi_rxd");
    if (imitates || (provider.layered() && HostOf(*info).empty())) continue;
    if (info->ep_attr->max_msg_size >= kChunkBytes) found.push_back(provider);
  }
  return found;
}

// Chooses among the cards of the same provider as `first`. A host's processes usually have
// consecutive ranks, so they get different cards.
Provider CardForRank(const std::vector<Provider>& all, const Provider& first, int rank) {
  std::string_view name = first.info->fabric_attr->prov_name;
  std::vector<Provider> cards;
  std::set<std::string> seen;
  for (const Provider& provider : all) {
    bool alike = provider.info->fabric_attr->prov_name == name &&
                 provider.info->addr_format == first.info->addr_format;
    if (alike && seen.insert(provider.Describe()).second) cards.push_back(provider);
  }
  return cards[rank % cards.size()];
}

}  // namespace

bool Provider::software() const {
  std::string_view name = info->fabric_attr->prov_name;
  name = name.substr(0, name.find(';'));
  return name == "tcp" || name == "net" || name == "sockets";
}

bool Provider::layered() const {
  return std::string_view(info->fabric_attr->prov_name).ends_with("ofi_rxm");
}

std::string Provider::Describe() const {
  const char* device = info->domain_attr->name;
  return Cat(info->fabric_attr->prov_name, " on ", device ? device : "any device",
             software() ? " (software)" : "");
}

Result<Provider> ChooseProvider(const std::string& host, int rank) {
  XHOST_ASSIGN(library, LoadLibfabric());
  std::vector<Provider> all = Candidates(*library, nullptr);
  std::string choices;
  std::set<std::string> seen;
  for (const Provider& provider : all) {
    std::string text = provider.Describe();
    if (seen.insert(text).second) choices += (choices.empty() ? "" : ", ") + text;
  }

  std::erase_if(all, [](const Provider& provider) { return provider.software(); });
  if (all.empty()) {
    all = Candidates(*library, host.c_str());
    std::erase_if(all, [](const Provider& provider) { return !provider.software(); });
  }
  if (all.empty()) {
    const char* setting = std::getenv("FI_PROVIDER");
    return Error{JaxXhost_System,
                 Cat("libfabric has no provider that can read remote memory",
                     setting ? " with FI_PROVIDER=" + Printable(setting) : "",
                     ". Check with `fi_info -t FI_EP_RDM -c FI_RMA` that the device is up and, for "
                     "verbs, has an IP address; or set the transport to 'tcp'")};
  }
  // A device's IPv6 address is often only link-local.
  Provider best = *std::ranges::min_element(all, {}, [&](const Provider& provider) {
    return HostOf(*provider.info) == host ? 0 : provider.info->addr_format == fi::kIpv6 ? 2 : 1;
  });
  if (HostOf(*best.info).empty()) best = CardForRank(all, best, rank);
  if (MayCache(best)) XHOST_TRY(CheckCacheIsOff());
  best.choices = choices;
  return best;
}

}  // namespace xhost::rdma
