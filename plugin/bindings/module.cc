// jax_xhost._native: flat lists into the extension's C table. See _native.pyi.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <span>

#include "bindings/common.h"
#include "bindings/digest.h"
#include "bindings/gaps.h"
#include "bindings/loans.h"
#include "bindings/net.h"
#include "bindings/program.h"
#include "bindings/tree_cache.h"

namespace xhost::bindings {
namespace {

using namespace nb::literals;
using Text = std::optional<std::string>;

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

// A _settings.Settings, and the memory that the core's arguments point to.
class Network {
 public:
  Network(nb::handle settings, const Text& route_to)
      : transport_(nb::cast<std::string>(settings.attr("transport"))),
        interface_(nb::cast<Text>(settings.attr("interface"))),
        advertise_(nb::cast<Text>(settings.attr("advertise"))),
        ports_(nb::cast<std::vector<uint16_t>>(settings.attr("ports"))),
        args{.struct_size = sizeof args,
             .transport = transport_.c_str(),
             .network_interface = interface_ ? interface_->c_str() : nullptr,
             .route_to = route_to ? route_to->c_str() : nullptr,
             .stripes = nb::cast<int>(settings.attr("stripes")),
             .ports = ports_.data(),
             .num_ports = ports_.size(),
             .advertise = advertise_ ? advertise_->c_str() : nullptr,
             .encrypt = nb::cast<bool>(settings.attr("encrypt"))} {}
  Network(const Network&) = delete;

 private:
  const std::string transport_;
  const Text interface_, advertise_;
  const std::vector<uint16_t> ports_;

 public:
  JaxXhost_Session_Create_Args args;
};

void CreateSession(Session* self, const std::string& name, int rank,
                   const std::vector<std::string>& peer_names, nb::handle store,
                   const std::vector<int32_t>& cuda_ordinals, nb::handle settings,
                   const Text& route_to) {
  std::vector<const char*> names;
  for (const std::string& peer : peer_names) names.push_back(peer.c_str());
  Network network(settings, route_to);
  JaxXhost_Session_Create_Args& args = network.args;
  args.name = name.c_str();
  args.process_index = rank;
  args.process_count = static_cast<int32_t>(names.size());
  args.peer_names = names.data();
  // With no names it is open, and its peers come with Join.
  if (names.empty()) {
    args.open = 1;
    args.process_count = rank + 1;
    args.peer_names = nullptr;
  } else {
    args.store = MakeStore(store);
  }
  args.cuda_ordinals = cuda_ordinals.data();
  args.num_cuda_ordinals = cuda_ordinals.size();
  args.reports = true;
  Raise(WithoutGil([&] { return api.Session_Create(&args); }));
  new (self) Session{args.session};
}

// The joined session, the core's number for its first guest, and this process's card.
std::tuple<std::unique_ptr<Session>, int, std::string> Join(
    Session& self, int rank, const std::vector<std::string>& peer_names, int first_guest,
    int num_guests) {
  std::vector<const char*> names;
  for (const std::string& peer : peer_names) names.push_back(peer.c_str());
  JaxXhost_Join_Args args{.struct_size = sizeof args,
                          .session = self.handle,
                          .process_index = rank,
                          .process_count = static_cast<int32_t>(names.size()),
                          .first_guest = first_guest,
                          .num_guests = num_guests,
                          .peer_names = names.data()};
  std::string card;
  Raise(WithoutGil([&] { return api.Session_Join(&args, Assign, &card); }));
  return {std::unique_ptr<Session>(new Session{args.joined}), args.first_peer, card};
}

void Introduce(Session& self, const std::vector<std::string>& texts) {
  std::vector<JaxXhost_Bytes> cards;
  for (const std::string& text : texts) cards.push_back(BytesOf(text));
  Raise(WithoutGil([&] { return api.Session_Introduce(self.handle, cards.data(), cards.size()); }));
}

// Adds the ids of the calls that the core has reported, each under a new key. They go straight
// into the caller's dictionary, where no interruption can lose them.
bool Collect(Session& self, nb::dict& into) {
  static uint64_t last_key = 0;
  JaxXhost_Report reports[64];
  for (size_t count = std::size(reports); count == std::size(reports);) {
    count = api.Session_Collect(self.handle, reports, std::size(reports), &self.troubled);
    for (const JaxXhost_Report& report : std::span(reports, count))
      into[nb::int_(++last_key)] = report.user_id;
  }
  return into.size();
}

void BindPrograms(nb::module_& m) {
  nb::class_<Buffers>(m, "Buffers")
      .def("__init__", [](Buffers* self, std::vector<int64_t> shape, std::vector<int64_t> strides,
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
  using Entries = std::vector<std::tuple<nb::object, uint32_t, size_t, size_t, size_t>>;
  nb::class_<Program>(m, "Program")
      .def("__init__", [](Program* self, const Entries& entries, const Channels& channels,
                          std::string description, bool cuda) {
        Program program{{}, Convert<JaxXhost_Channel>(channels), std::move(description), cuda};
        for (const auto& [leaf, index, src, dst, selection] : entries) {
          program.entries.push_back(
              {leaf, nb::cast<const LeafProgram*>(leaf), index, src, dst, selection});
        }
        new (self) Program(std::move(program));
      });
}

void BindSession(nb::module_& m) {
  nb::class_<Session>(m, "Session")
      .def("__init__", CreateSession, "name"_a, "rank"_a, "peer_names"_a, "store"_a.none(),
           "cuda_ordinals"_a, "settings"_a, "route_to"_a.none())
      .def("check",
           [](Session& self, const Channels& pairs, const nb::bytes& tag) {
             auto channels = Convert<JaxXhost_Channel>(pairs);
             return TakeError(api.Session_Check(self.handle, channels.data(), channels.size(),
                                                {tag.c_str(), tag.size()}));
           })
      .def("join", Join)
      .def("introduce", Introduce)
      .def("collect", Collect)
      .def_ro("troubled", &Session::troubled)
      .def("next_notice",
           [](Session& self) {
             std::string text;
             int32_t peer = -1;
             int kind = WithoutGil(
                 [&] { return api.Session_NextNotice(self.handle, &peer, Assign, &text); });
             return nb::make_tuple(kind, peer, nb::bytes(text.data(), text.size()));
           })
      .def("send_note",
           [](Session& self, int32_t peer, const nb::bytes& note) {
             JaxXhost_Bytes bytes{note.c_str(), note.size()};
             Raise(WithoutGil([&] { return api.Session_SendNote(self.handle, peer, bytes); }));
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
             return WithoutGil([&] { return api.Session_Flush(self.handle, seconds); });
           })
      .def("close", [](Session& self) { WithoutGil([&] { api.Session_Close(self.handle); }); });
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // Cached plans live as long as the process.
  BindPrograms(m);
  BindLoans(m);
  BindTreeCache(m);
  BindEvent(m);
  BindSession(m);
  BindNet(m);
  BindDigest(m);
  BindGaps(m);
  m.attr("PROTOCOL_VERSION") = api.protocol_version;
  m.def("hand_back_handler", [] { return nb::capsule(api.hand_back_handler); });
  m.def(
      "probe",
      [](nb::handle settings, const Text& route_to) {
        Network network(settings, route_to);
        std::string json;
        Raise(WithoutGil([&] { return api.Probe(&network.args, Assign, &json); }));
        return json;
      },
      "settings"_a, "route_to"_a.none());
}

}  // namespace xhost::bindings
