// A peer's frames for the rdma transport; see transport/rdma/rdma.h.
#include "engine/peer.h"

namespace xhost {

Failure Peer::OnFabric(std::string_view dialect) {
  if (fabric_ == kAgreed || fabric_ == kDeclined) return ProtocolError("it named its fabric twice");
  auto& rdma = services_.rdma;
  if (rdma && dialect == rdma->fabric->dialect) {
    fabric_ = kAgreed;
    rdma->granter.AddPeer(rank_, connection_);
    rdma->reader.AddPeer(rank_, connection_, traffic_->in);
    return {};
  }
  fabric_ = kDeclined;
  if (!rdma) Send(FrameKind::kFabric, 0);
  auto show = [](std::string_view text) {
    return text.empty() ? "is not set to rdma" : "has the provider " + Printable(text);
  };
  services_.notices.Post(
      {JaxXhost_NoticeWarning, -1,
       Cat("transfers with ", name(), " use ", host_transport_, ", not RDMA: it ", show(dialect),
           ", and this process ", show(rdma ? rdma->fabric->dialect : ""),
           ". Give both the same JAX_XHOST_TRANSPORT and FI_PROVIDER")});
  return {};
}

Failure Peer::OnRdmaFrame(const FrameHeader& header, std::string_view bytes) {
  if (fabric_ != kAgreed) return ProtocolError("it uses a fabric that was not agreed");
  rdma::Rdma& rdma = *services_.rdma;
  if (header.kind == FrameKind::kSource) {
    if (bytes.empty()) return ProtocolError("an empty address");
    rdma.reader.OnSource(rank_, bytes);
  } else if (header.kind == FrameKind::kGrant) {
    BodyReader body(bytes);
    auto grant = body.Get<rdma::Grant>();
    if (!body.ok()) return ProtocolError("a malformed grant");
    if (auto parcel = FindReceive(header.id))
      return rdma.reader.OnGrant(parcel, header.value, grant);
  } else if (std::shared_ptr<Parcel> parcel = rdma.granter.OnTaken(rank_, header)) {
    traffic_->out.Beat();
    if (parcel->payload.late()) OnRangeWritten(*parcel);
  }
  return {};
}

}  // namespace xhost
