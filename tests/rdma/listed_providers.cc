// A libfabric.so.1 that only lists providers, for the devices that we have no way to emulate.
//
// XHOST_TEST_PROVIDER names the provider, which has two cards with no IP address. Opening one
// fails, so the library's error tells which card it chose.
#include <cerrno>
#include <cstdlib>

#include "transport/rdma/api.h"

using namespace xhost::fi;

namespace {

struct Entry {
  explicit Entry(const char* card, Entry* next = nullptr) {
    domain.name = const_cast<char*>(card);
    if (next) info.next = &next->info;
  }
  EndpointAttr endpoint{.max_msg_size = 1 << 30};
  DomainAttr domain{.mr_mode = kMrLocal};
  FabricAttr fabric{.prov_name = std::getenv("XHOST_TEST_PROVIDER")};
  Info info{.ep_attr = &endpoint, .domain_attr = &domain, .fabric_attr = &fabric};
};

}  // namespace

extern "C" {

uint32_t fi_version() { return 2 << 16; }
const char* fi_strerror(int) { return "it is only listed"; }
Info* fi_dupinfo(const Info*) { return &(new Entry("hints"))->info; }
void fi_freeinfo(Info*) {}
int fi_fabric(FabricAttr*, Fabric**, void*) { return -ENODEV; }

int fi_getinfo(uint32_t, const char*, const char*, uint64_t, const Info*, Info** first) {
  *first = &(new Entry("card0", new Entry("card1")))->info;
  return 0;
}
}
