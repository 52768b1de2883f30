// What every binding needs to call the extension's C table.
//
// No engine thread takes the GIL while it holds a lock, so a short call may keep the GIL. Every
// call that can wait or copy releases it.
#pragma once

#include <nanobind/nanobind.h>

#include <cstring>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jax_xhost/extension.h"

namespace xhost::bindings {

namespace nb = nanobind;

using Channels = std::vector<std::pair<int32_t, bool>>;

inline const JaxXhost_Extension& api = *JaxXhost_GetExtension();

inline JaxXhost_Bytes BytesOf(std::string_view text) { return {text.data(), text.size()}; }
inline void Assign(void* string, JaxXhost_Bytes text) {
  static_cast<std::string*>(string)->assign(text.data, text.size);
}

template <class Out, class Pairs>
std::vector<Out> Convert(const Pairs& pairs) {
  std::vector<Out> out;
  for (const auto& [first, second] : pairs) out.push_back({first, second});
  return out;
}

// Calls a Python function, without the general call's cost.
inline nb::object Invoke(nb::handle function, nb::handle argument) {
  PyObject* result = PyObject_CallOneArg(function.ptr(), argument.ptr());
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

// A JaxXhost_Error, as Python sees it.
struct FailureRecord {
  int32_t code;
  nb::str message;
  int32_t peer;
  uint64_t cause;
  bool cancelled;
};

// A Failure, or None.
inline nb::object TakeError(JaxXhost_Error* error) {
  if (!error) return nb::none();
  std::unique_ptr<JaxXhost_Error, decltype(api.Error_Destroy)> owned(error, api.Error_Destroy);
  auto message = nb::steal<nb::str>(
      PyUnicode_DecodeUTF8(error->message, std::strlen(error->message), "replace"));
  return nb::cast(FailureRecord{error->code, message, error->peer, error->cause, error->cancelled});
}

inline void Raise(JaxXhost_Error* error) {
  if (!error) return;
  PyObject* type = error->code == JaxXhost_InvalidArgument ? PyExc_ValueError : PyExc_RuntimeError;
  nb::object message = TakeError(error).attr("message");
  PyErr_SetObject(type, message.ptr());
  throw nb::python_error();
}

template <class Body>
auto WithoutGil(Body body) {
  nb::gil_scoped_release released;
  return body();
}

// Owns a session of the core.
struct Session {
  ~Session() {
    nb::gil_scoped_release released;
    api.Session_Close(handle);
    api.Session_Destroy(handle);
  }

  JaxXhost_Session* handle = nullptr;
  bool troubled = false;
};

void BindEvent(nb::module_& m);

}  // namespace xhost::bindings
