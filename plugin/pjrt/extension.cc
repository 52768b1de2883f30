// The extension's table. Nothing is thrown past it.
#include <cstring>

#include "pjrt/prepare.h"
#include "transport/nccl/hand_back.h"

namespace xhost {
namespace {

struct OwnedError : JaxXhost_Error {
  std::string text;
};

JaxXhost_Error out_of_memory{JaxXhost_System, -1, "out of memory or threads", 0};

// Runs a body that returns a Failure.
template <class Body>
JaxXhost_Error* Guarded(Body body) noexcept {
  try {
    Failure failure = body();
    if (!failure) return nullptr;
    auto* error =
        new OwnedError{{failure->code, failure->peer, nullptr, failure->cause, failure->cancelled},
                       std::move(failure->message)};
    error->message = error->text.c_str();
    return error;
  } catch (const std::exception&) {
    return &out_of_memory;
  }
}

void ErrorDestroy(JaxXhost_Error* error) {
  if (error != &out_of_memory) delete static_cast<OwnedError*>(error);
}

// Runs a body that needs a session or an event, if that is usable.
template <class Handle, class Body>
JaxXhost_Error* With(Handle* handle, Body body) noexcept {
  return Guarded([&]() -> Failure {
    if (!handle) return Invalid("the session or event is null");
    if (handle->generation != ForkGeneration()) {
      return Invalid(
          "a forked child cannot use its parent's transfers; spawn a new process instead");
    }
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      return {};
    } else {
      return body();
    }
  });
}

template <class Args>
Failure CheckSize(const Args* args, size_t least = sizeof(Args)) {
  if (args && args->struct_size >= least) return {};
  return Invalid(Cat("set struct_size to the size of the arguments, at least ", least));
}

// The fields that an older client does not know of are zero.
Result<JaxXhost_Transfer_Args> Widen(const JaxXhost_Transfer_Args* given) {
  XHOST_TRY(CheckSize(given, offsetof(JaxXhost_Transfer_Args, bind_later)));
  JaxXhost_Transfer_Args args{};
  std::memcpy(&args, given, std::min(given->struct_size, sizeof args));
  return args;
}

void WatchDependencies(const Prepared& prepared, const std::shared_ptr<Engine>& engine,
                       const std::shared_ptr<Call>& call) {
  if (prepared.buffers.empty() && prepared.events.empty()) return;
  // A dependency may outlive both.
  auto done = [engine = std::weak_ptr(engine), call = std::weak_ptr(call)](Failure failure) {
    auto live_engine = engine.lock();
    auto live_call = call.lock();
    if (live_engine && live_call) live_engine->DependencyDone(live_call, std::move(failure));
  };
  for (PJRT_Buffer* buffer : prepared.buffers) pjrt::WhenReady(buffer, done);
  for (pjrt::Event* event : prepared.events) pjrt::WhenReady(event, done);
}

void Deliver(JaxXhost_TextCallback callback, void* context, const std::string& text) {
  if (callback) callback(context, {text.data(), text.size()});
}

JaxXhost_Error* SessionCreate(JaxXhost_Session_Create_Args* args) {
  return Guarded([&]() -> Failure {
    XHOST_TRY(CheckSize(args, kLeastSessionArgs));
    XHOST_ASSIGN(session, CreateSession(*args));
    args->session = session.release();
    return {};
  });
}

bool SessionFlush(JaxXhost_Session* session, double seconds) {
  bool ended = true;
  ErrorDestroy(With(session, [&] {
    if (!session->joined) ended = session->engine->Drain(FromSeconds(seconds));
  }));
  return ended;
}

void SessionClose(JaxXhost_Session* session) {
  ErrorDestroy(With(session, [&] {
    if (auto& joined = session->joined) {
      return session->engine->Leave(joined->first_peer, joined->num_guests);
    }
    session->engine->Close();
    session->devices->Clear();
  }));
}

void SessionDestroy(JaxXhost_Session* session) {
  SessionFlush(session, ToSeconds(kForever));
  SessionClose(session);
  ErrorDestroy(With(session, [&] { delete session; }));
}

JaxXhost_Error* SessionJoin(JaxXhost_Join_Args* args, JaxXhost_TextCallback card, void* context) {
  if (JaxXhost_Error* error = Guarded([&] { return CheckSize(args); })) return error;
  return With(args->session, [&]() -> Failure {
    XHOST_ASSIGN(text, JoinSession(*args));
    Deliver(card, context, text);
    return {};
  });
}

JaxXhost_Error* SessionIntroduce(JaxXhost_Session* session, const JaxXhost_Bytes* cards,
                                 size_t count) {
  return With(session, [&]() -> Failure {
    if (!session->joined || !cards || count != static_cast<size_t>(session->joined->num_guests)) {
      return Invalid("pass a session from Session_Join, and one card for each of its guests");
    }
    std::vector<std::string> texts;
    for (auto [data, size] : std::span(cards, count)) {
      if (!data) return Invalid("a card is null");
      texts.emplace_back(data, size);
    }
    session->engine->Introduce(session->joined->first_peer, std::move(texts));
    return {};
  });
}

JaxXhost_Error* CrossHostTransferBuffers(JaxXhost_Transfer_Args* given) {
  JaxXhost_Transfer_Args args;
  auto widen = [&]() -> Failure {
    XHOST_ASSIGN(widened, Widen(given));
    args = widened;
    return {};
  };
  if (JaxXhost_Error* error = Guarded(widen)) return error;
  return With(args.session, [&]() -> Failure {
    const std::shared_ptr<Engine>& engine = args.session->engine;
    XHOST_ASSIGN(prepared, Prepare(*args.session, args));
    const std::shared_ptr<Call>& call = prepared.call;
    auto event = std::unique_ptr<JaxXhost_Event>(new JaxXhost_Event{engine, call});
    if (args.bind_later || call->late) {
      event->session = std::make_shared<const JaxXhost_Session>(*args.session);
      for (const Message& message : call->messages) {
        if (message.direction() == Direction::kLocal) break;
        event->channels.push_back(
            {args.session->FromEngine(message.peer()), message.direction() == Direction::kSend});
      }
    }
    XHOST_TRY(engine->Submit(call));
    WatchDependencies(prepared, engine, call);
    for (size_t i = 0; i < prepared.message_of_spec.size(); ++i) {
      args.events[i] = new JaxXhost_Event{engine, call, prepared.message_of_spec[i]};
    }
    given->event = event.release();
    return {};
  });
}

JaxXhost_Error* EventBind(JaxXhost_Event* event, const JaxXhost_Transfer_Args* given) {
  return With(event, [&]() -> Failure {
    XHOST_ASSIGN(args, Widen(given));
    if (!event->session) return Invalid("only the event of a bind_later call can be bound");
    args.channels = event->channels.data();
    args.num_channels = event->channels.size();
    args.tag = {event->call->tag.data(), event->call->tag.size()};
    args.events = nullptr;
    args.side = {};
    args.bind_later = args.connect_only = false;
    args.side_later = 0;
    XHOST_ASSIGN(prepared, Prepare(*event->session, args));
    auto remote = [](const Message& m) { return m.direction() != Direction::kLocal; };
    if (std::ranges::count_if(prepared.call->messages, remote) != std::ssize(event->channels)) {
      return Invalid("a spec uses a channel on which the call has taken no turn");
    }
    if (auto [text, size] = args.if_peer_side; size) {
      prepared.call->peer_side = std::make_shared<const std::string>(text, size);
      event->engine->BindIfGuessed(*event->call, prepared.call);
    } else if (event->engine->Bind(*event->call, *prepared.call)) {
      WatchDependencies(prepared, event->engine, event->call);
    }
    return {};
  });
}

JaxXhost_Error* EventDescribe(JaxXhost_Event* event, JaxXhost_Bytes side, uint64_t expected_bytes) {
  return With(event, [&]() -> Failure {
    if (!side.data || !side.size || side.size > kMaxDescriptionBytes) {
      return Invalid(Cat("a side has 1 to ", kMaxDescriptionBytes, " bytes"));
    }
    event->engine->Describe(*event->call, {side.data, side.size}, expected_bytes);
    return {};
  });
}

JaxXhost_Error* EventSupply(JaxXhost_Event* event, void* const* addresses, size_t count,
                            const JaxXhost_Dependency* dependencies, size_t num_dependencies) {
  return With(event, [&]() -> Failure {
    if (!event->session) return {};  // Other processes send their replicas of these sources.
    if ((count && !addresses) || (num_dependencies && !dependencies) ||
        std::count(addresses, addresses + count, nullptr)) {
      return Invalid("an array or an address is null");
    }
    std::vector<Mark> after;
    for (const JaxXhost_Dependency& dependency : std::span(dependencies, num_dependencies)) {
      if (dependency.kind != JaxXhost_SendAfterStream || !event->call->cuda) {
        return Invalid("supplied sources can wait only for streams, in CUDA memory");
      }
      XHOST_ASSIGN(mark, MarkOf(*event->session, dependency));
      after.push_back(mark);
    }
    event->engine->Supply(*event->call, {addresses, count}, after);
    return {};
  });
}

JaxXhost_Error* EventLend(JaxXhost_Event* event, JaxXhost_Staging* staging) {
  return With(event, [&]() -> Failure {
    if (!staging) return Invalid("staging is null");
    JaxXhost_Staging own = *staging;
    if (event->session) own.peer = event->session->ToEngine(own.peer);
    Failure failure = event->engine->Lend(*event->call, own);
    staging->next = own.next;
    staging->through = own.through;
    return failure;
  });
}

void EventFail(JaxXhost_Event* event, int32_t code, const char* message) {
  ErrorDestroy(With(event, [&] {
    bool known = code > JaxXhost_InvalidArgument && code <= JaxXhost_System;
    event->engine->Abort(*event->call, {known ? static_cast<JaxXhost_Code>(code) : JaxXhost_System,
                                        Printable(message ? message : "", kMaxReasonBytes)});
  }));
}

void EventPeerSide(JaxXhost_Event* event, JaxXhost_TextCallback side, void* context) {
  ErrorDestroy(With(event, [&] {
    if (auto text = event->engine->PeerSide(*event->call)) Deliver(side, context, *text);
  }));
}

JaxXhost_Error* EventAwait(JaxXhost_Event* event, int32_t stage, double seconds, bool* reached) {
  bool in_time = true;
  JaxXhost_Error* error = With(event, [&]() -> Failure {
    bool unless_met = stage & JAX_XHOST_UNLESS_MET;
    stage &= ~JAX_XHOST_UNLESS_MET;
    if (stage < 0 || stage > JaxXhost_Bound) return Invalid(Cat("there is no stage ", stage));
    Failure failure;
    in_time = event->engine->Await(*event->call, event->only, static_cast<JaxXhost_Stage>(stage),
                                   unless_met, FromSeconds(seconds), failure);
    return failure;
  });
  if (reached) *reached = in_time;
  return error;
}

void EventProgress(JaxXhost_Event* event, uint64_t* done, uint64_t* total) {
  if (!done || !total) return;
  *done = *total = 0;
  ErrorDestroy(With(event, [&] {
    std::tie(*done, *total) = event->engine->Progress(*event->call, event->only);
  }));
}

bool EventCancel(JaxXhost_Event* event) {
  bool cancelled = false;
  ErrorDestroy(With(event, [&] { cancelled = event->engine->Cancel(*event->call); }));
  return cancelled;
}

void EventDestroy(JaxXhost_Event* event) {
  ErrorDestroy(With(event, [&] { delete event; }));
}

JaxXhost_Error* SessionCheck(JaxXhost_Session* session, const JaxXhost_Channel* channels,
                             size_t count, JaxXhost_Bytes tag) {
  return With(session, [&]() -> Failure {
    if ((count && !channels) || (tag.size && !tag.data)) return Invalid("an array is null");
    std::vector<JaxXhost_Channel> own(channels, channels + count);
    for (JaxXhost_Channel& channel : own) channel.peer = session->ToEngine(channel.peer);
    return session->engine->Check(own, std::string(tag.data, tag.data + tag.size));
  });
}

size_t SessionCollect(JaxXhost_Session* session, JaxXhost_Report* reports, size_t capacity,
                      bool* troubled) {
  size_t count = 0;
  ErrorDestroy(With(session, [&] {
    count = session->engine->Collect(reports, capacity);
    if (troubled) *troubled = session->engine->troubled();
  }));
  return count;
}

int32_t SessionNextNotice(JaxXhost_Session* session, int32_t* peer, JaxXhost_TextCallback text,
                          void* context) {
  Notice notice;
  ErrorDestroy(With(session, [&] {
    notice = session->engine->notices().Next();
    Deliver(text, context, notice.text);
  }));
  if (peer) *peer = notice.peer;
  return notice.kind;
}

bool SessionAwaitNotice(JaxXhost_Session* session, double seconds, bool drive) {
  bool ready = true;
  ErrorDestroy(With(session, [&] {
    Engine& engine = *session->engine;
    Duration limit = FromSeconds(seconds);
    // Once it sleeps, a driver would not hear of a notice.
    if (drive) engine.AwaitNotice(std::min<Duration>(limit, 5ms));
    ready = engine.notices().Await(drive ? limit - 5ms : limit);
  }));
  return ready;
}

JaxXhost_Error* SessionSendNote(JaxXhost_Session* session, int32_t peer, JaxXhost_Bytes note) {
  return With(session, [&]() -> Failure {
    const Options& options = session->engine->options();
    if (peer < 0 || peer >= options.size || peer == options.rank || (note.size && !note.data) ||
        note.size > kMaxDescriptionBytes) {
      return Invalid(
          Cat("a note goes to another process and has at most ", kMaxDescriptionBytes, " bytes"));
    }
    return session->engine->SendNote(peer, {note.data, note.size});
  });
}

void SessionStats(JaxXhost_Session* session, JaxXhost_TextCallback json, void* context) {
  ErrorDestroy(With(session, [&] { Deliver(json, context, session->engine->Stats()); }));
}

JaxXhost_Error* ProbeEntry(const JaxXhost_Session_Create_Args* args, JaxXhost_TextCallback json,
                           void* context) {
  return Guarded([&]() -> Failure {
    XHOST_TRY(CheckSize(args, kLeastSessionArgs));
    XHOST_ASSIGN(text, Probe(*args));
    Deliver(json, context, text);
    return {};
  });
}

JaxXhost_Error* SessionIdleStream(JaxXhost_Session* session, int64_t device, void** stream) {
  return With(session, [&]() -> Failure {
    XHOST_ASSIGN(place, session->Locate(device));
    XHOST_ASSIGN(idle, session->devices->IdleStream(place.second));
    *stream = idle;
    return {};
  });
}

JaxXhost_Error* EventExpectHandBack(JaxXhost_Event* event, void* const* addresses, size_t count) {
  return With(event, [&] {
    cuda::ExpectHandBack({addresses, count}, event->engine->DoneMarks(*event->call));
  });
}

}  // namespace
}  // namespace xhost

extern "C" __attribute__((visibility("default"))) const JaxXhost_Extension*
JaxXhost_GetExtension() {
  using namespace xhost;
  static const JaxXhost_Extension table{
      .struct_size = sizeof(JaxXhost_Extension),
      .type = JAX_XHOST_EXTENSION_TYPE,
      .next = nullptr,
      .abi_version = JAX_XHOST_ABI_VERSION,
      .protocol_version = kProtocolVersion,
      .Error_Destroy = ErrorDestroy,
      .Session_Create = SessionCreate,
      .Session_Flush = SessionFlush,
      .Session_Close = SessionClose,
      .Session_Destroy = SessionDestroy,
      .CrossHostTransferBuffers = CrossHostTransferBuffers,
      .Event_Await = EventAwait,
      .Event_Progress = EventProgress,
      .Event_Cancel = EventCancel,
      .Event_Destroy = EventDestroy,
      .Session_Check = SessionCheck,
      .Session_Collect = SessionCollect,
      .Session_NextNotice = SessionNextNotice,
      .Session_AwaitNotice = SessionAwaitNotice,
      .Session_SendNote = SessionSendNote,
      .Session_Stats = SessionStats,
      .Probe = ProbeEntry,
      .Session_IdleStream = SessionIdleStream,
      .Event_ExpectHandBack = EventExpectHandBack,
      .hand_back_handler = reinterpret_cast<void*>(&cuda::HandBack),
      .Event_Bind = EventBind,
      .Event_Fail = EventFail,
      .Event_PeerSide = EventPeerSide,
      .Event_Supply = EventSupply,
      .Event_Lend = EventLend,
      .Session_Join = SessionJoin,
      .Session_Introduce = SessionIntroduce,
      .Event_Describe = EventDescribe,
  };
  return &table;
}
