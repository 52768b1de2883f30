// One call's turn in the core. It exists before the turn is taken, so that a Ctrl-C can never lose
// the knowledge that the core is using the call's memory.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <span>

#include "bindings/common.h"
#include "bindings/program.h"
#include "bindings/site.h"

namespace xhost::bindings {
namespace {

using Marks = std::pair<uint64_t, uint64_t>;  // The sides of a JaxXhost_Origin.
using Claims = std::tuple<uint64_t, uint64_t, uint64_t>;
using Ties = std::vector<std::pair<uint32_t, uint32_t>>;
using Addresses = std::vector<uintptr_t>;
using Streams = std::vector<std::tuple<int32_t, int64_t, uintptr_t>>;

constexpr double kSlice = 0.05;  // Seconds between chances for Ctrl-C.

std::vector<JaxXhost_Dependency> DependenciesOn(const Streams& streams) {
  std::vector<JaxXhost_Dependency> dependencies;
  for (auto [kind, device, stream] : streams) {
    dependencies.push_back({kind, device, reinterpret_cast<void*>(stream)});
  }
  return dependencies;
}

std::vector<void*> Pointers(const Addresses& addresses) {
  std::vector<void*> pointers;
  for (uintptr_t address : addresses) pointers.push_back(reinterpret_cast<void*>(address));
  return pointers;
}

// Guarded by the GIL. Only the thread that made it takes the turn; any thread may then bind.
class Event {
 public:
  Event(nb::handle session, uint64_t user_id, const nb::bytes& tag, nb::handle caller, bool counted)
      : owner_(nb::borrow(session)),
        tag_(tag.c_str(), tag.size()),
        common_{.struct_size = sizeof common_,
                .session = nb::cast<Session&>(session).handle,
                .tag = BytesOf(tag_),
                .user_id = user_id,
                .uncounted = !counted,
                .origin = {.site = caller.is_none() ? 0 : SiteOf(caller)}} {}
  Event(const Event&) = delete;
  ~Event() {
    if (handle_) api.Event_Destroy(handle_);
  }

  void Ask(double timeout, const Channels& pairs) {
    auto channels = Convert<JaxXhost_Channel>(pairs);
    JaxXhost_Transfer_Args args = Args(timeout, {}, channels, false);
    args.bind_later = true;
    args.side_later = 1;
    Submit(args);
    asking_ = true;
  }

  // After Ask, this gives the turn its side. Otherwise only the first call counts.
  void TakeTurn(double timeout, Marks marks, const Channels& pairs, bool cuda,
                const nb::bytes& side, uint64_t expected_bytes) {
    if (std::exchange(asking_, false)) {
      JaxXhost_Bytes text{side.c_str(), side.size()};
      Raise(WithoutGil([&] { return api.Event_Describe(handle_, text, expected_bytes); }));
    }
    if (handle_) return;
    auto channels = Convert<JaxXhost_Channel>(pairs);
    JaxXhost_Transfer_Args args = Args(timeout, marks, channels, cuda);
    args.bind_later = true;
    args.side = {side.c_str(), side.size()};
    args.expected_bytes = expected_bytes;
    Submit(args);
  }

  // Without sources, they are left to Supply. With `if_peer_side`, the core may bind the call at
  // any later time, or never.
  void Bind(double timeout, Marks marks, const Program& program,
            const std::optional<Addresses>& sources, const Addresses& destinations,
            const std::vector<Selection>& selections, Claims pages, const Ties& src_pairs,
            const Ties& dst_pairs, const Streams& streams, const nb::bytes& if_peer_side) {
    auto src_ties = Convert<JaxXhost_Tie>(src_pairs), dst_ties = Convert<JaxXhost_Tie>(dst_pairs);
    auto dependencies = DependenciesOn(streams);
    Expansion expansion(program, sources ? &*sources : nullptr, &destinations, selections,
                        dst_ties);
    JaxXhost_Transfer_Args args = Args(timeout, marks, program, expansion);
    args.dependencies = dependencies.data();
    args.num_dependencies = dependencies.size();
    args.pages = {std::get<0>(pages), std::get<1>(pages), std::get<2>(pages)};
    args.src_ties = src_ties.data();
    args.num_src_ties = src_ties.size();
    args.dst_ties = dst_ties.data();
    args.num_dst_ties = dst_ties.size();
    args.if_peer_side = {if_peer_side.c_str(), if_peer_side.size()};
    guessed_ |= if_peer_side.size() > 0;
    Submit(args);
  }

  // `count` is that of all addresses before these, so that a second try changes nothing.
  void Supply(size_t count, const Addresses& addresses, const Streams& streams) {
    if (count != supplied_) return;
    auto pointers = Pointers(addresses);
    auto after = DependenciesOn(streams);
    Raise(WithoutGil([&] {
      return api.Event_Supply(handle_, pointers.data(), pointers.size(), after.data(),
                              after.size());
    }));
    supplied_ += addresses.size();
  }

  std::pair<int64_t, uint64_t> Lend(int32_t peer, bool sources, uintptr_t data, uint64_t emptied) {
    JaxXhost_Staging staging{peer, sources, reinterpret_cast<void*>(data), emptied};
    Raise(WithoutGil([&] { return api.Event_Lend(handle_, &staging); }));
    return {staging.next, staging.through};
  }

  void Connect(double timeout, const Program& program) {
    Expansion expansion(program, nullptr, nullptr, {}, {});
    JaxXhost_Transfer_Args args = Args(timeout, {}, program, expansion);
    args.connect_only = true;
    Submit(args);
  }

  void Refuse(const Channels& pairs, const std::string& reason) {
    auto channels = Convert<JaxXhost_Channel>(pairs);
    JaxXhost_Transfer_Args args = Args(0, {}, channels, false);
    args.user_id = 0;
    args.refusal = reason.c_str();
    Submit(args);
  }

  void Fail(int code, const std::string& message) {
    WithoutGil([&] { api.Event_Fail(handle_, code, message.c_str()); });
  }

  nb::bytes PeerSide() {
    std::string side;
    api.Event_PeerSide(handle_, Assign, &side);
    return nb::bytes(side.data(), side.size());
  }

  nb::object Wait(int stage, double seconds) {
    bool reached = false;
    if (!handle_) return nb::bool_(false);
    auto try_for = [&](double limit) { return api.Event_Await(handle_, stage, limit, &reached); };
    JaxXhost_Error* error = try_for(0);
    if (!reached && seconds > 0)
      error = WithoutGil([&] { return try_for(std::min(seconds, kSlice)); });
    return error ? TakeError(error) : nb::bool_(reached);
  }

  JaxXhost_Event* handle() const { return handle_; }
  bool guessed() const { return guessed_; }
  bool bound() {
    if (guessed_ && !bound_)
      api.Error_Destroy(api.Event_Await(handle_, JaxXhost_Bound, 0, &bound_));
    return bound_;
  }

 private:
  JaxXhost_Transfer_Args Args(double timeout, Marks marks,
                              std::span<const JaxXhost_Channel> channels, bool cuda) const {
    JaxXhost_Transfer_Args args = common_;
    args.timeout_seconds = timeout;
    std::tie(args.origin.src, args.origin.dst) = marks;
    args.channels = channels.data();
    args.num_channels = channels.size();
    args.cuda = cuda;
    return args;
  }

  JaxXhost_Transfer_Args Args(double timeout, Marks marks, const Program& program,
                              const Expansion& expansion) const {
    JaxXhost_Transfer_Args args = Args(timeout, marks, program.channels, program.cuda);
    args.specs = expansion.specs.data();
    args.num_specs = expansion.specs.size();
    args.description = BytesOf(program.description);
    return args;
  }

  // Takes the turn too, unless it has been taken.
  void Submit(JaxXhost_Transfer_Args& args) {
    if (bound_) return;
    if (JaxXhost_Event* turn = handle_) {
      Raise(WithoutGil([&] { return api.Event_Bind(turn, &args); }));
    } else {
      Raise(WithoutGil([&] { return api.CrossHostTransferBuffers(&args); }));
      handle_ = args.event;
    }
    bound_ |= !args.bind_later && !args.if_peer_side.size;
  }

  const nb::object owner_;
  const std::string tag_;
  const JaxXhost_Transfer_Args common_;
  JaxXhost_Event* handle_ = nullptr;
  bool asking_ = false;
  bool bound_ = false;
  bool guessed_ = false;
  size_t supplied_ = 0;
};

}  // namespace

void BindEvent(nb::module_& m) {
  using namespace nb::literals;
  nb::class_<FailureRecord>(m, "Failure")
      .def(nb::init<int32_t, nb::str, int32_t, uint64_t, bool>(), "code"_a, "message"_a,
           "peer"_a = -1, "cause"_a = 0, "cancelled"_a = false)
      .def_ro("code", &FailureRecord::code)
      .def_ro("message", &FailureRecord::message)
      .def_ro("peer", &FailureRecord::peer)
      .def_ro("cause", &FailureRecord::cause)
      .def_ro("cancelled", &FailureRecord::cancelled);
  nb::class_<Event>(m, "Event")
      .def(nb::init<nb::handle, uint64_t, const nb::bytes&, nb::handle, bool>(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def_prop_ro("started", [](const Event& self) { return self.handle() != nullptr; })
      .def_prop_ro("bound", &Event::bound)
      .def_prop_ro("guessed", &Event::guessed)
      .def("ask", &Event::Ask)
      .def("take_turn", &Event::TakeTurn)
      .def("bind", &Event::Bind, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg() = nb::bytes(""))
      .def("supply", &Event::Supply)
      .def("lend", &Event::Lend)
      .def("connect", &Event::Connect)
      .def("refuse", &Event::Refuse)
      .def("fail", &Event::Fail)
      .def("peer_side", &Event::PeerSide)
      .def("wait", &Event::Wait)
      .def("cancel",
           [](Event& self) { return WithoutGil([&] { return api.Event_Cancel(self.handle()); }); })
      .def("progress",
           [](Event& self) {
             std::pair<uint64_t, uint64_t> bytes;
             api.Event_Progress(self.handle(), &bytes.first, &bytes.second);
             return bytes;
           })
      .def("expect_hand_back", [](Event& self, const Addresses& addresses) {
        auto pointers = Pointers(addresses);
        Raise(api.Event_ExpectHandBack(self.handle(), pointers.data(), pointers.size()));
      });
}

}  // namespace xhost::bindings
