// jax_xhost._native: flat lists into the extension's C table. See _native.pyi.
//
// No engine thread takes the GIL while it holds a lock, so a short call may keep the GIL. Every
// call that can wait or copy releases it.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>
#include <span>

#include "bindings/program.h"
#include "bindings/repeat.h"

namespace xhost::bindings {
namespace {

using namespace nb::literals;
using Channels = std::vector<std::pair<int32_t, bool>>;
using Ties = std::vector<std::pair<uint32_t, uint32_t>>;
using Text = std::optional<std::string>;

const JaxXhost_Extension& api = *JaxXhost_GetExtension();

constexpr double kSignalInterval = 0.05;  // Seconds between chances for Ctrl-C.

JaxXhost_Bytes BytesOf(std::string_view text) { return {text.data(), text.size()}; }
void Assign(void* string, JaxXhost_Bytes text) {
  static_cast<std::string*>(string)->assign(text.data, text.size);
}

template <class Out, class Pairs>
std::vector<Out> Convert(const Pairs& pairs) {
  std::vector<Out> out;
  for (const auto& [first, second] : pairs) out.push_back({first, second});
  return out;
}

// (code, message, peer, cause), or None.
nb::object TakeError(JaxXhost_Error* error) {
  if (!error) return nb::none();
  std::unique_ptr<JaxXhost_Error, decltype(api.Error_Destroy)> owned(error, api.Error_Destroy);
  nb::object message =
      nb::steal(PyUnicode_DecodeUTF8(error->message, std::strlen(error->message), "replace"));
  return nb::make_tuple(error->code, message, error->peer, error->cause);
}

void Raise(JaxXhost_Error* error) {
  if (!error) return;
  PyObject* type = error->code == JaxXhost_InvalidArgument ? PyExc_ValueError : PyExc_RuntimeError;
  nb::object message = TakeError(error)[1];
  PyErr_SetObject(type, message.ptr());
  throw nb::python_error();
}

template <class Body>
auto WithoutGil(Body body) {
  nb::gil_scoped_release released;
  return body();
}

// Calls try_for(seconds) until it returns true or the time is up.
template <class TryFor>
bool WaitInterruptibly(double seconds, TryFor try_for) {
  for (; seconds > 0; seconds -= kSignalInterval) {
    if (WithoutGil([&] { return try_for(std::min(seconds, kSignalInterval)); })) return true;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }
  return false;
}

struct Event {
  explicit Event(JaxXhost_Event* event) : handle(event, api.Event_Destroy) {}

  nb::object Wait(int stage, double seconds) {
    JaxXhost_Error* error = nullptr;
    auto try_for = [&](double limit) {
      bool reached = false;
      error = api.Event_Await(handle.get(), stage, limit, &reached);
      return reached;
    };
    bool reached = try_for(0) || WaitInterruptibly(seconds, try_for);
    return error ? TakeError(error) : nb::bool_(reached);
  }

  std::unique_ptr<JaxXhost_Event, decltype(api.Event_Destroy)> handle;
};

// A Python object with put(key, value) and try_get(key). A failure there means "not yet".
JaxXhost_Store MakeStore(nb::handle store) {
  auto put = [](void* self, JaxXhost_Bytes key, JaxXhost_Bytes value) {
    if (!nb::is_alive()) return false;
    nb::gil_scoped_acquire gil;
    try {
      nb::handle(static_cast<PyObject*>(self))
          .attr("put")(nb::str(key.data, key.size), nb::str(value.data, value.size));
      return true;
    } catch (const std::exception&) {
      return false;
    }
  };
  auto try_get = [](void* self, JaxXhost_Bytes key, char* value, size_t capacity) -> size_t {
    if (!nb::is_alive()) return 0;
    nb::gil_scoped_acquire gil;
    try {
      nb::object found =
          nb::handle(static_cast<PyObject*>(self)).attr("try_get")(nb::str(key.data, key.size));
      return found.is_none() ? 0 : nb::cast<std::string>(found).copy(value, capacity);
    } catch (const std::exception&) {
      return 0;
    }
  };
  auto release = [](void* self) {
    if (!nb::is_alive()) return;
    nb::gil_scoped_acquire gil;
    nb::handle(static_cast<PyObject*>(self)).dec_ref();
  };
  return {store.inc_ref().ptr(), put, try_get, release};
}

JaxXhost_Session_Create_Args NetworkArgs(const std::string& transport, const Text& interface,
                                         const Text& route_to, int stripes) {
  JaxXhost_Session_Create_Args args{};
  args.struct_size = sizeof args;
  args.transport = transport.c_str();
  args.network_interface = interface ? interface->c_str() : nullptr;
  args.route_to = route_to ? route_to->c_str() : nullptr;
  args.stripes = stripes;
  return args;
}

struct Session {
  Session(const std::string& name, int rank, const std::vector<std::string>& peer_names,
          nb::handle store, const std::vector<int32_t>& cuda_ordinals, const std::string& transport,
          const Text& interface, const Text& route_to, int stripes) {
    std::vector<const char*> names;
    for (const std::string& peer : peer_names) names.push_back(peer.c_str());
    JaxXhost_Session_Create_Args args = NetworkArgs(transport, interface, route_to, stripes);
    args.name = name.c_str();
    args.process_index = rank;
    args.process_count = static_cast<int32_t>(names.size());
    args.peer_names = names.data();
    args.store = MakeStore(store);
    args.cuda_ordinals = cuda_ordinals.data();
    args.num_cuda_ordinals = cuda_ordinals.size();
    args.reports = true;
    Raise(WithoutGil([&] { return api.Session_Create(&args); }));
    handle = args.session;
  }

  ~Session() {
    nb::gil_scoped_release released;
    api.Session_Close(handle);
    api.Session_Destroy(handle);
  }

  JaxXhost_Transfer_Args Args(std::span<const JaxXhost_Channel> channels,
                              std::string_view tag) const {
    JaxXhost_Transfer_Args args{};
    args.struct_size = sizeof args;
    args.session = handle;
    args.channels = channels.data();
    args.num_channels = channels.size();
    args.tag = BytesOf(tag);
    return args;
  }

  static Event Start(JaxXhost_Transfer_Args& args) {
    Raise(WithoutGil([&] { return api.CrossHostTransferBuffers(&args); }));
    return Event(args.event);
  }

  // Appends the event to `receipt`. A returned one would be lost to a Ctrl-C that came meanwhile,
  // and with it the knowledge that the core is using the memory.
  void Submit(nb::list receipt, uint64_t user_id, std::string_view tag, double timeout,
              const Program& program, const std::vector<uintptr_t>& sources,
              const std::vector<uintptr_t>& destinations, const std::vector<Selection>& selections,
              Claims pages, const Ties& src_pairs, const Ties& dst_pairs,
              const std::vector<std::tuple<int32_t, int64_t, uintptr_t>>& streams) {
    auto src_ties = Convert<JaxXhost_Tie>(src_pairs), dst_ties = Convert<JaxXhost_Tie>(dst_pairs);
    std::vector<JaxXhost_Dependency> dependencies;
    for (auto [kind, device, stream] : streams) {
      dependencies.push_back({kind, device, reinterpret_cast<void*>(stream)});
    }
    Expansion expansion(program, &sources, &destinations, selections, dst_ties);
    JaxXhost_Transfer_Args args = Args(program.channels, tag);
    args.dependencies = dependencies.data();
    args.num_dependencies = dependencies.size();
    args.specs = expansion.specs.data();
    args.num_specs = expansion.specs.size();
    args.cuda = program.cuda;
    args.timeout_seconds = timeout;
    args.description = BytesOf(program.description);
    args.pages = {std::get<0>(pages), std::get<1>(pages), std::get<2>(pages)};
    args.src_ties = src_ties.data();
    args.num_src_ties = src_ties.size();
    args.dst_ties = dst_ties.data();
    args.num_dst_ties = dst_ties.size();
    args.user_id = user_id;
    receipt.append(Start(args));
  }

  void Repeat(nb::list receipt, uint64_t user_id, std::string_view tag, double timeout,
              const Taken& taken) {
    Submit(receipt, user_id, tag, timeout, nb::cast<const Program&>(taken.program), taken.sources,
           taken.destinations, {}, taken.claims, {}, {}, {});
  }

  Event Connect(const Program& program, double timeout) {
    Expansion expansion(program, nullptr, nullptr, {}, {});
    JaxXhost_Transfer_Args args = Args(program.channels, "");
    args.specs = expansion.specs.data();
    args.num_specs = expansion.specs.size();
    args.cuda = program.cuda;
    args.timeout_seconds = timeout;
    args.description = BytesOf(program.description);
    args.connect_only = true;
    return Start(args);
  }

  void Refuse(const Channels& pairs, std::string_view tag, const std::string& reason) {
    auto channels = Convert<JaxXhost_Channel>(pairs);
    JaxXhost_Transfer_Args args = Args(channels, tag);
    args.refusal = reason.c_str();
    Start(args);
  }

  nb::object Check(const Channels& pairs, std::string_view tag) {
    auto channels = Convert<JaxXhost_Channel>(pairs);
    return TakeError(api.Session_Check(handle, channels.data(), channels.size(), BytesOf(tag)));
  }

  // The ids of the calls that the core has reported since the last time.
  nb::list Collect() {
    nb::list ids;
    JaxXhost_Report reports[64];
    for (size_t count = std::size(reports); count == std::size(reports);) {
      count = api.Session_Collect(handle, reports, std::size(reports), &troubled);
      for (const JaxXhost_Report& report : std::span(reports, count)) ids.append(report.user_id);
    }
    return ids;
  }

  nb::tuple NextNotice() {
    int32_t peer = -1;
    std::string text;
    int kind = WithoutGil([&] { return api.Session_NextNotice(handle, &peer, Assign, &text); });
    return nb::make_tuple(kind, peer, nb::bytes(text.data(), text.size()));
  }

  JaxXhost_Session* handle = nullptr;
  bool troubled = false;
};

void BindPrograms(nb::module_& m) {
  nb::class_<Buffers>(m, "Buffers").def(
      "__init__", [](Buffers* self, std::vector<int64_t> shape, std::vector<int64_t> strides,
                     bool row_major, bool packed, int32_t mode, nb::bytes table) {
        if (shape.size() != strides.size()) throw nb::value_error("one stride per dimension");
        new (self) Buffers{shape, strides, row_major, packed, mode, {table.c_str(), table.size()}};
      });
  nb::class_<LeafProgram>(m, "LeafProgram")
      .def("__init__", [](LeafProgram* self, Matrix pieces, int bits, int axis, const Buffers& src,
                          const Buffers& dst) {
        if (pieces.shape(1) != kExtents + src.shape.size() ||
            src.shape.size() != dst.shape.size()) {
          throw nb::value_error("the ranks differ");
        }
        new (self) LeafProgram{pieces, bits, axis, src, dst};
      });
  using Entries = std::vector<std::tuple<nb::object, size_t, size_t, size_t>>;
  nb::class_<Program>(m, "Program")
      .def("__init__", [](Program* self, const Entries& entries, const Channels& channels,
                          std::string description, bool cuda) {
        Program program{{}, Convert<JaxXhost_Channel>(channels), std::move(description), cuda};
        for (const auto& [leaf, src, dst, selection] : entries) {
          program.entries.push_back(
              {leaf, nb::cast<const LeafProgram*>(leaf), src, dst, selection});
        }
        new (self) Program(std::move(program));
      });
}

void BindEvent(nb::module_& m) {
  nb::class_<Event>(m, "Event")
      .def("wait", &Event::Wait)
      .def("cancel",
           [](Event& self) {
             return WithoutGil([&] { return api.Event_Cancel(self.handle.get()); });
           })
      .def("progress",
           [](Event& self) {
             std::pair<uint64_t, uint64_t> bytes;
             api.Event_Progress(self.handle.get(), &bytes.first, &bytes.second);
             return bytes;
           })
      .def("expect_hand_back", [](Event& self, const std::vector<uintptr_t>& addresses) {
        std::vector<void*> pointers;
        for (uintptr_t address : addresses) pointers.push_back(reinterpret_cast<void*>(address));
        Raise(api.Event_ExpectHandBack(self.handle.get(), pointers.data(), pointers.size()));
      });
}

void BindSession(nb::module_& m) {
  nb::class_<Session>(m, "Session")
      .def(nb::init<const std::string&, int, const std::vector<std::string>&, nb::handle,
                    const std::vector<int32_t>&, const std::string&, const Text&, const Text&,
                    int>(),
           "name"_a, "rank"_a, "peer_names"_a, "store"_a.none(), "cuda_ordinals"_a, "transport"_a,
           "interface"_a.none(), "route_to"_a.none(), "stripes"_a)
      .def("submit", &Session::Submit)
      .def("repeat", &Session::Repeat)
      .def("connect", &Session::Connect)
      .def("refuse", &Session::Refuse)
      .def("check", &Session::Check)
      .def("collect", &Session::Collect)
      .def_ro("troubled", &Session::troubled)
      .def("await_notice",
           [](Session& self, double seconds, bool drive) {
             auto await = [&] { return api.Session_AwaitNotice(self.handle, seconds, drive); };
             return seconds > 0 ? WithoutGil(await) : await();
           })
      .def("next_notice", &Session::NextNotice)
      .def("send_note",
           [](Session& self, int peer, std::string_view note) {
             Raise(WithoutGil(
                 [&] { return api.Session_SendNote(self.handle, peer, BytesOf(note)); }));
           })
      .def("stats",
           [](Session& self) {
             std::string json;
             api.Session_Stats(self.handle, Assign, &json);
             return json;
           })
      .def(
          "idle_stream",
          [](Session& self, int64_t device) {
            void* stream = nullptr;
            Raise(WithoutGil([&] { return api.Session_IdleStream(self.handle, device, &stream); }));
            return reinterpret_cast<uintptr_t>(stream);
          })
      .def("flush",
           [](Session& self, double seconds) {
             return WaitInterruptibly(
                 seconds, [&](double limit) { return api.Session_Flush(self.handle, limit); });
           })
      .def("close", [](Session& self) { WithoutGil([&] { api.Session_Close(self.handle); }); });
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // Cached plans live as long as the process.
  BindPrograms(m);
  BindRepeats(m);
  BindEvent(m);
  BindSession(m);
  m.attr("PROTOCOL_VERSION") = api.protocol_version;
  m.def("hand_back_handler", [] { return nb::capsule(api.hand_back_handler); });
  m.def(
      "probe",
      [](const std::string& transport, const Text& interface, const Text& route_to, int stripes) {
        JaxXhost_Session_Create_Args args = NetworkArgs(transport, interface, route_to, stripes);
        std::string json;
        Raise(WithoutGil([&] { return api.Probe(&args, Assign, &json); }));
        return json;
      },
      "transport"_a, "interface"_a.none(), "route_to"_a.none(), "stripes"_a);
}

}  // namespace xhost::bindings
