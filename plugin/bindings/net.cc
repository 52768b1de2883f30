#include "bindings/net.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "net/address.h"
#include "net/tls.h"

namespace xhost::bindings {
namespace {

[[noreturn]] void Throw(const Error& error) {
  PyErr_SetString(error.code == JaxXhost_InvalidArgument ? PyExc_ValueError
                  : error.code == JaxXhost_Mismatch      ? PyExc_ConnectionError
                                                         : PyExc_RuntimeError,
                  error.message.c_str());
  throw nb::python_error();
}

template <class T>
T ValueOf(Result<T> result) {
  if (!result) Throw(result.error());
  return std::move(*result);
}

// Guarded by the GIL.
class MemoryTls {
 public:
  MemoryTls(const nb::bytes& key, bool dialer)
      : tls_(ValueOf(Tls::Start({key.c_str(), key.size()}, dialer, [this](std::span<char> into) {
          size_t count = input_.copy(into.data(), into.size());
          input_.remove_prefix(count);
          return count;
        }))) {}
  MemoryTls(const MemoryTls&) = delete;

  nb::bytes Decrypt(const nb::bytes& ciphertext) {
    input_ = {ciphertext.c_str(), ciphertext.size()};
    std::string plain;
    char buffer[16 << 10];
    while (size_t count = ValueOf(tls_->Read(buffer))) plain.append(buffer, count);
    return nb::bytes(plain.data(), plain.size());
  }

  nb::bytes Encrypt(const nb::bytes& plain) {
    if (plain.size() && !ready()) throw nb::value_error("the TLS handshake is not over");
    if (Failure failure = tls_->Write({plain.c_str(), plain.size()})) Throw(*failure);
    std::string output = std::exchange(tls_->output, {});
    return nb::bytes(output.data(), output.size());
  }

  bool ready() const { return tls_->ready(); }

 private:
  std::string_view input_;
  std::unique_ptr<Tls> tls_;
};

}  // namespace

void BindNet(nb::module_& m) {
  nb::class_<MemoryTls>(m, "Tls")
      .def(nb::init<const nb::bytes&, bool>())
      .def("decrypt", &MemoryTls::Decrypt)
      .def("encrypt", &MemoryTls::Encrypt)
      .def_prop_ro("ready", &MemoryTls::ready);
  m.def("own_hosts", [](const std::string& interface, const std::string& route_to) {
    return ValueOf(WithoutGil([&] { return OwnHosts(interface, route_to); }));
  });
}

}  // namespace xhost::bindings
