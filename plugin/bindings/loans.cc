#include "bindings/loans.h"

#include <nanobind/stl/vector.h>

#include <algorithm>
#include <utility>

namespace xhost::bindings {
namespace {

std::vector<Loans*>& living = *new std::vector<Loans*>;  // Loans may outlive static objects.

}  // namespace

Loans::Loans(uint64_t owner) : owner_(owner), place_(living.size()) { living.push_back(this); }

Loans::~Loans() {
  living[place_] = living.back();
  living[place_]->place_ = place_;
  living.pop_back();
}

void Loans::Add(nb::object hold, const std::vector<uintptr_t>& addresses) {
  holds_.push_back(std::move(hold));
  addresses_.insert(addresses_.end(), addresses.begin(), addresses.end());
  sorted_ = false;
}

// Freeing an object can let other threads in, which must still find the memory lent.
void Loans::Clear() {
  std::exchange(holds_, {}).clear();
  addresses_.clear();
}

std::vector<uint64_t> Loans::Lenders(const std::vector<uintptr_t>& addresses) {
  std::vector<uint64_t> owners;
  if (addresses.empty()) return owners;
  for (Loans* loans : living) {
    if (!std::exchange(loans->sorted_, true)) std::ranges::sort(loans->addresses_);
    auto lent = [&](uintptr_t at) {
      return at && std::ranges::binary_search(loans->addresses_, at);
    };
    if (!loans->addresses_.empty() && std::ranges::any_of(addresses, lent)) {
      owners.push_back(loans->owner_);
    }
  }
  return owners;
}

void BindLoans(nb::module_& m) {
  nb::class_<Loans>(m, "Loans")
      .def(nb::init<uint64_t>())
      .def("add", &Loans::Add)
      .def("clear", &Loans::Clear)
      .def_static("lenders", &Loans::Lenders);
}

}  // namespace xhost::bindings
