#include "bindings/site.h"

#include <frameobject.h>

namespace xhost::bindings {
namespace {

namespace nb = nanobind;

// More sees through more layers of a user's wrappers, and makes every call slower.
constexpr int kFrames = 8;

// Python finds a line number by a linear search. The offset of the instruction would not do
// instead, because it changes when the interpreter specializes the call.
uint64_t LinesOf(PyFrameObject* frame) {
  struct Known {
    PyObject* code;  // Owned, so that no other code object can take its address.
    int offset;
    uint64_t lines;
  };
  static Known table[251];

  PyCodeObject* code = PyFrame_GetCode(frame);
  nb::object owned = nb::steal(reinterpret_cast<PyObject*>(code));
  int offset = PyFrame_GetLasti(frame);
  Known& known = table[(reinterpret_cast<uintptr_t>(code) / 16 + offset) % std::size(table)];
  if (known.code == owned.ptr() && known.offset == offset) return known.lines;
  uint64_t lines = static_cast<uint64_t>(code->co_firstlineno) << 32 | PyFrame_GetLineNumber(frame);
  nb::object evicted = nb::steal(known.code);
  known = {owned.release().ptr(), offset, lines};
  return lines;
}

}  // namespace

uint64_t SiteOf(nb::handle given) {
  if (!PyFrame_Check(given.ptr())) throw nb::type_error("the caller must be a frame");
  uint64_t site = 0;
  nb::object held = nb::borrow(given);
  for (int depth = 0; held.is_valid() && depth < kFrames; ++depth) {
    auto* frame = reinterpret_cast<PyFrameObject*>(held.ptr());
    site = (site ^ site >> 29 ^ LinesOf(frame)) * 0x9e3779b97f4a7c15;
    held = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)));
  }
  return site | 1;
}

}  // namespace xhost::bindings
