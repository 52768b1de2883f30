// Compiles only if plugin/transport/rdma/api.h agrees with libfabric's real headers.
#include "transport/rdma/api.h"

#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>

#include "layout.h"

using namespace xhost::fi;

WE_SPELL(fi_ep_attr, EndpointAttr);
WE_SPELL(fi_domain_attr, DomainAttr);
WE_SPELL(fi_fabric_attr, FabricAttr);
WE_SPELL(fi_info, Info);
WE_SPELL(fi_av_attr, AddressesAttr);
WE_SPELL(fi_cq_attr, QueueAttr);
WE_SPELL(fi_cq_err_entry, QueueError);
WE_SPELL(fid, Object);
WE_SPELL(fi_ops, Object::Ops);
WE_SPELL(fid_mr, Memory);
WE_SPELL(fid_av, Addresses);
WE_SPELL(fi_ops_av, Addresses::Ops);
WE_SPELL(fid_cq, Queue);
WE_SPELL(fi_ops_cq, Queue::Ops);
WE_SPELL(fid_ep, Endpoint);
WE_SPELL(fi_ops_cm, Endpoint::Naming);
WE_SPELL(fi_ops_rma, Endpoint::Rma);
WE_SPELL(fid_domain, Domain);
WE_SPELL(fi_ops_domain, Domain::Ops);
WE_SPELL(fi_ops_mr, Domain::Registering);
WE_SPELL(fid_fabric, Fabric);
WE_SPELL(fi_ops_fabric, Fabric::Ops);

#define SAME_FUNCTION(name, result, ...) \
  static_assert(std::is_same_v<Ours<decltype(::name)>, result(__VA_ARGS__)>, #name);
XHOST_FABRIC_FUNCTIONS(SAME_FUNCTION)

SAME_VALUE(kRma, FI_RMA);
SAME_VALUE(kRead, FI_READ);
SAME_VALUE(kReceive, FI_RECV);
SAME_VALUE(kTransmit, FI_TRANSMIT);
SAME_VALUE(kRemoteRead, FI_REMOTE_READ);
SAME_VALUE(kOtherHosts, FI_REMOTE_COMM);
SAME_VALUE(kNumericHost, FI_NUMERICHOST);
SAME_VALUE(kSource, FI_SOURCE);
SAME_VALUE(kNeedsContext, FI_CONTEXT);
SAME_VALUE(kMrLocal, FI_MR_LOCAL);
SAME_VALUE(kMrVirtualAddress, FI_MR_VIRT_ADDR);
SAME_VALUE(kMrAllocated, FI_MR_ALLOCATED);
SAME_VALUE(kMrProviderKey, FI_MR_PROV_KEY);
SAME_VALUE(kAnySocketAddress, FI_SOCKADDR);
SAME_VALUE(kIpv4, FI_SOCKADDR_IN);
SAME_VALUE(kIpv6, FI_SOCKADDR_IN6);
SAME_VALUE(kReliableDatagram, FI_EP_RDM);
SAME_VALUE(kOneThreadPerDomain, FI_THREAD_DOMAIN);
SAME_VALUE(kManualProgress, FI_PROGRESS_MANUAL);
SAME_VALUE(kGuardsItsQueues, FI_RM_ENABLED);
SAME_VALUE(kOnlyContexts, FI_CQ_FORMAT_CONTEXT);
SAME_VALUE(kEnable, FI_ENABLE);
SAME_VALUE(kErrorWaits, FI_EAVAIL);
SAME_VALUE(EAGAIN, FI_EAGAIN);

// Those that we allocate.
SAME_SIZE(Context, fi_context);
SAME_SIZE(AddressesAttr, fi_av_attr);
SAME_SIZE(QueueAttr, fi_cq_attr);
SAME_SIZE(void*, fi_cq_entry);
static_assert(sizeof(QueueError) >= sizeof(fi_cq_err_entry));

#define SAME(real, field) SAME_MEMBER(Ours<real>, real, field)
SAME(fi_ep_attr, type);
SAME(fi_ep_attr, max_msg_size);
SAME(fi_domain_attr, name);
SAME(fi_domain_attr, threading);
SAME(fi_domain_attr, data_progress);
SAME(fi_domain_attr, resource_mgmt);
SAME(fi_domain_attr, av_type);
SAME(fi_domain_attr, mr_mode);
SAME(fi_domain_attr, mr_key_size);
SAME(fi_fabric_attr, prov_name);
SAME(fi_info, next);
SAME(fi_info, caps);
SAME(fi_info, mode);
SAME(fi_info, addr_format);
SAME(fi_info, src_addrlen);
SAME(fi_info, src_addr);
SAME(fi_info, ep_attr);
SAME(fi_info, domain_attr);
SAME(fi_info, fabric_attr);
SAME(fi_av_attr, type);
SAME(fi_av_attr, count);
SAME(fi_cq_attr, size);
SAME(fi_cq_attr, format);
SAME(fi_cq_err_entry, op_context);
SAME(fi_cq_err_entry, err);
SAME(fid, ops);
SAME(fi_ops, close);
SAME(fi_ops, bind);
SAME(fi_ops, control);
SAME(fid_mr, mem_desc);
SAME(fid_mr, key);
SAME(fid_av, ops);
SAME(fi_ops_av, insert);
SAME(fid_cq, ops);
SAME(fi_ops_cq, read);
SAME(fi_ops_cq, readerr);
SAME(fid_ep, cm);
SAME(fid_ep, rma);
SAME(fi_ops_cm, getname);
SAME(fi_ops_rma, read);
SAME(fid_domain, ops);
SAME(fid_domain, mr);
SAME(fi_ops_domain, av_open);
SAME(fi_ops_domain, cq_open);
SAME(fi_ops_domain, endpoint);
SAME(fi_ops_mr, reg);
SAME(fid_fabric, ops);
SAME(fi_ops_fabric, domain);
