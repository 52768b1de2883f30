// What keeps a call's sources intact, and lets a later call find out that its destination is one.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <vector>

namespace xhost::bindings {

namespace nb = nanobind;

// Guarded by the GIL.
class Loans {
 public:
  explicit Loans(uint64_t owner);
  Loans(const Loans&) = delete;
  ~Loans();

  // While `hold` lives, the memory at these addresses stays as it is.
  void Add(nb::object hold, const std::vector<uintptr_t>& addresses);
  // Ends the loans now, though a traceback or another thread may keep this object alive.
  void Clear();
  // The owners of the loans that cover any of these addresses.
  static std::vector<uint64_t> Lenders(const std::vector<uintptr_t>& addresses);

 private:
  const uint64_t owner_;
  std::vector<nb::object> holds_;
  std::vector<uintptr_t> addresses_;
  bool sorted_ = true;
  size_t place_;  // Among the living.
};

void BindLoans(nb::module_& m);

}  // namespace xhost::bindings
