#include "pjrt/prepare.h"

namespace xhost {
namespace {

using Holds = std::map<PJRT_Buffer*, std::unique_ptr<pjrt::HeldBuffer>>;

class Preparer {
 public:
  Preparer(const JaxXhost_Session& session, const JaxXhost_Transfer_Args& args)
      : args_(args), session_(session), options_(session_.engine->options()) {}

  Result<Prepared> Run() {
    XHOST_TRY(ReadOptions());
    for (const JaxXhost_Channel& channel : std::span(args_.channels, args_.num_channels)) {
      int peer = session_.ToEngine(channel.peer);
      if (peer < 0 || peer == options_.rank) {
        return Invalid(Cat("a channel names ", channel.peer, ", which is no other process"));
      }
      DraftOf(channel.send ? Direction::kSend : Direction::kReceive, peer);
    }
    for (size_t i = 0; i < args_.num_specs; ++i) {
      if (Failure failure = AddSpec(args_.specs[i])) {
        failure->message = Cat("spec ", i, ": ", failure->message);
        return *failure;
      }
    }
    for (const auto& dependency : std::span(args_.dependencies, args_.num_dependencies)) {
      XHOST_TRY(AddDependency(dependency));
    }
    return Finish();
  }

 private:
  struct Draft {
    std::shared_ptr<Parcel> parcel;
    std::string lines;
    size_t index = SIZE_MAX;  // Of its message, if it gets one.
  };

  Failure ReadOptions() {
    auto missing = [](const void* array, size_t count) { return count && !array; };
    if (missing(args_.specs, args_.num_specs) || missing(args_.channels, args_.num_channels) ||
        missing(args_.dependencies, args_.num_dependencies) ||
        missing(args_.src_ties, args_.num_src_ties) ||
        missing(args_.dst_ties, args_.num_dst_ties) || missing(args_.tag.data, args_.tag.size) ||
        missing(args_.description.data, args_.description.size) ||
        missing(args_.side.data, args_.side.size) ||
        missing(args_.if_peer_side.data, args_.if_peer_side.size)) {
      return Invalid("an array is null although its count is not 0");
    }
    if (args_.tag.size > kMaxTagBytes ||
        std::max(args_.description.size, args_.side.size) > kMaxDescriptionBytes ||
        args_.num_dst_ties > kMaxLeaves) {
      return Invalid(Cat("the limits are ", kMaxTagBytes, " bytes of tag, ", kMaxDescriptionBytes,
                         " bytes of description and ", kMaxLeaves, " ties; split the call"));
    }
    if (args_.refusal && args_.num_specs) return Invalid("a refusal has channels, but no specs");
    if (args_.bind_later ? !args_.num_channels || args_.num_specs || args_.num_dependencies ||
                               args_.refusal || args_.connect_only
                         : args_.side.size) {
      return Invalid("a side needs bind_later, and that needs channels and nothing to bind");
    }
    if (args_.side_later && (!args_.bind_later || args_.side.size ||
                             std::ranges::any_of(std::span(args_.channels, args_.num_channels),
                                                 &JaxXhost_Channel::send))) {
      return Invalid("side_later needs bind_later, no side, and no channel that sends");
    }
    if (!(args_.timeout_seconds >= 0))
      return Invalid("timeout_seconds must not be negative or NaN");
    Call& call = *out_.call;
    call.user_id = args_.user_id;
    call.timeout = args_.timeout_seconds == 0 ? 600s : FromSeconds(args_.timeout_seconds);
    call.cuda = !args_.refusal && (args_.cuda || (session_.client && session_.client->cuda));
    if (args_.refusal) call.refusal = Printable(args_.refusal);
    call.counted = !args_.uncounted;
    call.origin = args_.origin;
    if (args_.tag.size) call.tag.assign(args_.tag.data, args_.tag.size);
    call.bound = !args_.bind_later;
    call.expected_bytes = args_.expected_bytes;
    if (args_.side.size)
      call.side = std::make_shared<std::string>(args_.side.data, args_.side.size);
    call.side_later = args_.side_later;
    if (call.side_later) call.side = std::make_shared<std::string>();
    call.pages = args_.pages;
    for (const auto& tie : std::span(args_.src_ties, args_.num_src_ties))
      call.src_ties[tie.leaf] = tie.first;
    call.dst_ties.assign(args_.dst_ties, args_.dst_ties + args_.num_dst_ties);
    return {};
  }

  Draft& DraftOf(Direction direction, int peer, bool first = false) {
    Draft& draft = drafts_[{direction, first ? -1 : peer}];
    if (!draft.parcel) {
      draft.parcel = std::make_shared<Parcel>();
      draft.parcel->peer = peer;
      draft.parcel->direction = direction;
      draft.parcel->connect_only = args_.connect_only;
      draft.parcel->tag = out_.call->tag;
    }
    return draft;
  }

  Result<pjrt::HeldBuffer*> Hold(PJRT_Buffer* buffer, int device) {
    if (!session_.client) return Invalid("a PJRT_Buffer needs a session that has its client");
    if (!holds_) holds_ = std::make_shared<Holds>();
    auto& slot = (*holds_)[buffer];
    if (!slot) {
      XHOST_ASSIGN(held, pjrt::HeldBuffer::Hold(buffer));
      slot = std::move(held);
      out_.buffers.push_back(buffer);
    }
    const auto& local = session_.client->local_devices;
    if (device >= std::ssize(local) || local[device] != slot->device) {
      return Invalid("its buffer is not on the device that it names");
    }
    return slot.get();
  }

  // Adds one end of a spec to a payload, and returns its size.
  Result<uint64_t> AddEnd(JaxXhost_Memory memory, bool is_source, Piece piece, Payload& payload,
                          Draft& draft) {
    const bool cuda = out_.call->cuda;
    int device = is_source ? piece.src_device : piece.dst_device;
    if (cuda && static_cast<size_t>(device) >= options_.cuda_ordinals.size()) {
      return Invalid(Cat("this process has no CUDA device ", device));
    }
    pjrt::HeldBuffer* held = nullptr;
    if (args_.connect_only) {  // The piece only names its devices.
      memory = {.data = this, .size = 1};
    } else if (memory.buffer) {
      XHOST_ASSIGN(got, Hold(memory.buffer, device));
      held = got;
      memory.data = held->data;
      memory.size = held->size;
    }
    piece.snapshot = memory.mode == JaxXhost_Snapshot;
    piece.staged = memory.mode == JaxXhost_Staged;
    if (ends_++ && piece.staged != out_.call->staged) return Invalid("stage all ends, or none");
    out_.call->staged = piece.staged;
    if (!held && (piece.staged ? !cuda : memory.mode == JaxXhost_Supplied && is_source)) {
      piece.awaits = reinterpret_cast<uintptr_t>(memory.data);
      out_.call->late = true;
    } else if (memory.mode != JaxXhost_Copy &&
               (cuda || piece.snapshot != is_source || memory.mode >= JaxXhost_Supplied)) {
      return Invalid(Cat("mode ", memory.mode, " does not suit this end or this kind of memory"));
    }
    snapshots_ |= piece.snapshot;
    XHOST_ASSIGN(region, Region::Create(memory, indices_));
    if (cuda && !region.plain()) return Invalid("a region of CUDA memory must be whole bytes");
    uint64_t size = region.size();
    if (!args_.description.size) {
      draft.lines += (held && !memory.region ? held->type : Cat(size, " bytes")) + '\n';
    }
    piece.region = std::move(region);
    payload.Add(std::move(piece));
    return size;
  }

  Failure AddSpec(const JaxXhost_Spec& spec) {
    XHOST_ASSIGN(src, session_.Locate(spec.src_device));
    XHOST_ASSIGN(dst, session_.Locate(spec.dst_device));
    bool has_src = src.first == options_.rank, has_dst = dst.first == options_.rank;
    if (!has_src && !has_dst) return Invalid("neither of its devices belongs to this process");
    Draft& draft =
        !has_dst   ? DraftOf(Direction::kSend, dst.first)
        : !has_src ? DraftOf(Direction::kReceive, src.first)
                   : DraftOf(Direction::kLocal, options_.rank, spec.src.mode == JaxXhost_Supplied);
    if (args_.events) draft_of_spec_.push_back(&draft);
    Piece piece{.leaf = spec.leaf, .src_device = src.second, .dst_device = dst.second};
    XHOST_ASSIGN(
        size, AddEnd(has_dst ? spec.dst : spec.src, !has_dst, piece, draft.parcel->payload, draft));
    if (!has_src || !has_dst) return {};
    XHOST_ASSIGN(read, AddEnd(spec.src, true, piece, draft.parcel->source, draft));
    if (read != size) return Invalid(Cat("it copies ", read, " bytes into ", size));
    return {};
  }

  Failure AddDependency(const JaxXhost_Dependency& dependency) {
    if (dependency.kind == JaxXhost_AfterPjrtEvent && dependency.handle && session_.client) {
      out_.events.push_back(static_cast<pjrt::Event*>(dependency.handle));
      return {};
    }
    bool for_sends = dependency.kind == JaxXhost_SendAfterStream;
    if ((!for_sends && dependency.kind != JaxXhost_ReceiveAfterStream) || !out_.call->cuda) {
      return Invalid(
          "a dependency must be an event of the session's client, or a stream of a call "
          "in CUDA memory");
    }
    XHOST_ASSIGN(mark, MarkOf(session_, dependency));
    for (auto& [key, draft] : drafts_) {
      if (key.first == (for_sends ? Direction::kReceive : Direction::kSend)) continue;
      draft.parcel->after.push_back(mark);
    }
    return {};
  }

  Result<Prepared> Finish() {
    Call& call = *out_.call;
    call.unmet = static_cast<int>(out_.buffers.size() + out_.events.size());
    call.holds = holds_;
    if (snapshots_ && (call.unmet || call.late)) {
      return Invalid("a snapshot cannot wait for buffers, events or supplied sources");
    }
    if (args_.if_peer_side.size && (snapshots_ || call.unmet || call.late || call.cuda)) {
      return Invalid("if_peer_side needs host memory that is ready, and no snapshots");
    }
    std::shared_ptr<const std::string> description;
    Digest digest;
    call.messages.reserve(drafts_.size() + 2 * args_.bind_later);  // Binding may add local ones.
    for (auto& [key, draft] : drafts_) {  // In the order of Direction, so local ones come last.
      Parcel& parcel = *draft.parcel;
      bool local = parcel.direction == Direction::kLocal;
      if (local && (parcel.payload.size() == 0 || (parcel.connect_only && !call.cuda))) continue;
      draft.index = call.messages.size();
      if (snapshots_) XHOST_TRY(parcel.sources().PrepareSnapshot());
      if (!description || !args_.description.size) {
        description = std::make_shared<const std::string>(
            args_.description.size ? std::string(args_.description.data, args_.description.size)
                                   : draft.lines.substr(0, kMaxDescriptionBytes));
        (digest = {}).Mix(*description);
      }
      Message& message = call.messages.emplace_back();
      message.parcel = draft.parcel;
      message.description = description;
      message.terms = {digest, parcel.payload.shape(), parcel.payload.size(), call.cuda};
      message.orphan = call.refusal.has_value();
    }
    for (const Draft* draft : draft_of_spec_) {
      out_.message_of_spec.push_back(
          draft->index < call.messages.size() ? &call.messages[draft->index] : nullptr);
    }
    return std::move(out_);
  }

  const JaxXhost_Transfer_Args& args_;
  const JaxXhost_Session& session_;
  const Options& options_;
  Prepared out_{std::make_shared<Call>()};
  std::map<std::pair<Direction, int>, Draft> drafts_;
  std::vector<Draft*> draft_of_spec_;
  std::shared_ptr<Holds> holds_;
  IndexCache indices_;
  bool snapshots_ = false;
  size_t ends_ = 0;
};

}  // namespace

Result<Mark> MarkOf(const JaxXhost_Session& session, const JaxXhost_Dependency& stream) {
  XHOST_ASSIGN(device, session.Locate(stream.device));
  if (device.first != session.engine->options().rank) {
    return Invalid("a dependency's device is not this process's");
  }
  XHOST_ASSIGN(event,
               session.devices->Record(device.second, static_cast<cuda::CuStream>(stream.handle)));
  return Mark{device.second, event};
}

Result<Prepared> Prepare(const JaxXhost_Session& session, const JaxXhost_Transfer_Args& args) {
  return Preparer(session, args).Run();
}

}  // namespace xhost
