// The part of libfabric's binary interface that we use, so that building needs none of its files.
// tests/abi/check_fabric.cc compares it with the real headers. Most calls go through tables in the
// objects. Structs that only the library allocates end after the last member that we need.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>

namespace xhost::fi {

// Capabilities, access rights and flags.
inline constexpr uint64_t kRma = 1ull << 2;
inline constexpr uint64_t kRead = 1ull << 8;
inline constexpr uint64_t kReceive = 1ull << 10;
inline constexpr uint64_t kTransmit = 1ull << 11;
inline constexpr uint64_t kRemoteRead = 1ull << 12;
inline constexpr uint64_t kOtherHosts = 1ull << 52;
inline constexpr uint64_t kNumericHost = 1ull << 55;
inline constexpr uint64_t kSource = 1ull << 57;
inline constexpr uint64_t kNeedsContext = 1ull << 59;

// What a provider may demand of registrations.
inline constexpr int kMrLocal = 1 << 2;
inline constexpr int kMrVirtualAddress = 1 << 4;
inline constexpr int kMrAllocated = 1 << 5;
inline constexpr int kMrProviderKey = 1 << 6;

inline constexpr uint32_t kAnySocketAddress = 1;
inline constexpr uint32_t kIpv4 = 2;
inline constexpr uint32_t kIpv6 = 3;
inline constexpr int kReliableDatagram = 3;
inline constexpr int kOneThreadPerDomain = 3;
inline constexpr int kManualProgress = 2;
inline constexpr int kGuardsItsQueues = 2;
inline constexpr int kOnlyContexts = 1;
inline constexpr int kEnable = 6;
inline constexpr int kErrorWaits = 259;

struct Context {
  void* internal[4];
};

struct EndpointAttr {
  int type;
  uint32_t protocol, protocol_version;
  size_t max_msg_size;
};

struct DomainAttr {
  void* domain;
  char* name;
  int threading, control_progress, data_progress, resource_mgmt, av_type, mr_mode;
  size_t mr_key_size;
};

struct FabricAttr {
  void* fabric;
  char *name, *prov_name;
};

struct Info {
  Info* next;
  uint64_t caps, mode;
  uint32_t addr_format;
  size_t src_addrlen, dest_addrlen;
  void* src_addr;
  void* unused[4];
  EndpointAttr* ep_attr;
  DomainAttr* domain_attr;
  FabricAttr* fabric_attr;
};

struct AddressesAttr {
  int type, rx_ctx_bits;
  size_t count;
  uint64_t unused[4];
};

struct QueueAttr {
  size_t size;
  uint64_t flags;
  int format, wait_obj;
  uint64_t unused[2];
};

struct QueueError {
  void* op_context;
  uint64_t unused[6];
  int err, prov_errno;
  void* err_data;
  size_t err_data_size;
  uint64_t room_for_later_versions[4];
};

struct Object {
  struct Ops {
    size_t size;
    int (*close)(Object*);
    int (*bind)(Object*, Object*, uint64_t flags);
    int (*control)(Object*, int command, void*);
  };
  size_t fclass;
  void* context;
  Ops* ops;
};

struct Memory {
  Object fid;
  void* mem_desc;
  uint64_t key;
};

struct Addresses {
  struct Ops {
    size_t size;
    int (*insert)(Addresses*, const void*, size_t count, uint64_t* out, uint64_t flags, void*);
  };
  Object fid;
  Ops* ops;
};

struct Queue {
  struct Ops {
    size_t size;
    ssize_t (*read)(Queue*, void* entries, size_t count);
    void* unused;
    ssize_t (*readerr)(Queue*, QueueError*, uint64_t flags);
  };
  Object fid;
  Ops* ops;
};

struct Endpoint {
  struct Naming {
    size_t size;
    void* unused;
    int (*getname)(Object*, void* address, size_t* size);
  };
  struct Rma {
    size_t size;
    ssize_t (*read)(Endpoint*, void* into, size_t size, void* descriptor, uint64_t peer,
                    uint64_t address, uint64_t key, void* context);
  };
  Object fid;
  void* ops;
  Naming* cm;
  void* msg;
  Rma* rma;
};

struct Domain {
  struct Ops {
    size_t size;
    int (*av_open)(Domain*, AddressesAttr*, Addresses**, void*);
    int (*cq_open)(Domain*, QueueAttr*, Queue**, void*);
    int (*endpoint)(Domain*, Info*, Endpoint**, void*);
  };
  struct Registering {
    size_t size;
    int (*reg)(Object*, const void*, size_t size, uint64_t access, uint64_t offset, uint64_t key,
               uint64_t flags, Memory**, void*);
  };
  Object fid;
  Ops* ops;
  Registering* mr;
};

struct Fabric {
  struct Ops {
    size_t size;
    int (*domain)(Fabric*, Info*, Domain**, void*);
  };
  Object fid;
  Ops* ops;
};

#define XHOST_FABRIC_FUNCTIONS(X)                                                       \
  X(fi_version, uint32_t, void)                                                         \
  X(fi_strerror, const char*, int)                                                      \
  X(fi_dupinfo, Info*, const Info*)                                                     \
  X(fi_freeinfo, void, Info*)                                                           \
  X(fi_getinfo, int, uint32_t, const char*, const char*, uint64_t, const Info*, Info**) \
  X(fi_fabric, int, FabricAttr*, Fabric**, void*)

struct Library {
#define XHOST_DECLARE_FABRIC(name, result, ...) result (*name)(__VA_ARGS__);
  XHOST_FABRIC_FUNCTIONS(XHOST_DECLARE_FABRIC)
#undef XHOST_DECLARE_FABRIC
};

}  // namespace xhost::fi
