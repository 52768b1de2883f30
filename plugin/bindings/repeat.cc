#include "bindings/repeat.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

namespace xhost::bindings {
namespace {

nb::object Invoke(nb::handle function, nb::handle argument) {
  PyObject* result = PyObject_CallOneArg(function.ptr(), argument.ptr());
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

// What cannot be compared, as a container's metadata may be, counts as different.
bool Equal(nb::handle a, nb::handle b) {
  int equal = PyObject_RichCompareBool(a.ptr(), b.ptr(), Py_EQ);
  if (equal >= 0) return equal;
  if (!PyErr_ExceptionMatches(PyExc_Exception)) throw nb::python_error();
  PyErr_Clear();
  return false;
}

bool HasRepeats(std::vector<uintptr_t> values) {
  std::ranges::sort(values);
  return std::ranges::adjacent_find(values) != values.end();
}

// Whether there can be ties or errors for the general path to find.
bool AnyShared(const Form& dst, const Taken& taken) {
  std::vector<uintptr_t> all = taken.sources;
  all.insert(all.end(), taken.destinations.begin(), taken.destinations.end());
  for (const LeafForm& leaf : dst.leaves) {
    if (leaf.held) continue;
    all.push_back(reinterpret_cast<uintptr_t>(PyList_GET_ITEM(taken.arrays.ptr(), leaf.place)));
  }
  return HasRepeats(std::move(all));
}

nb::list InPathOrder(const Form& form, const nb::list& leaves) {
  nb::list ordered;
  for (const LeafForm& leaf : form.leaves) ordered.append(leaves[leaf.place]);
  return ordered;
}

// A container's metadata may lead back to the transfer that holds the Taken.
int Traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  if (!nb::inst_ready(self)) return 0;
  const Taken& taken = *nb::inst_ptr<Taken>(self);
  for (PyObject* member : {taken.call.ptr(), taken.structure.ptr(), taken.arrays.ptr()}) {
    Py_VISIT(member);
  }
  return 0;
}

}  // namespace

nb::object Taken::AsTheyAre() const {
  return structure.is_none() ? nb::object(arrays[0]) : structure.attr("unflatten")(arrays);
}

Plainness Repeats::JudgeContext() {
  std::vector<nb::object> values;
  values.reserve(hooks_.context.size());
  for (nb::handle setting : hooks_.context) values.push_back(nb::getattr(setting, value_name_));
  auto same = [](nb::handle a, nb::handle b) { return a.is(b); };
  if (std::ranges::equal(values, judged_values_, same)) return judgement_;
  auto judgement = static_cast<Plainness>(nb::cast<int>(hooks_.judge_context()));
  if (judgement != kNotPlain) {  // To keep a trace alive would be to leak its tracers.
    judgement_ = judgement;
    judged_values_.swap(values);
  }
  return judgement;
}

Repeats::Flat Repeats::Flatten(nb::handle tree) const {
  if (tree.is_none()) return {{}, nb::none()};
  if (tree.type().is(hooks_.array_type)) {
    Flat flat{{}, nb::none()};
    flat.leaves.append(tree);
    return flat;
  }
  nb::object both = Invoke(hooks_.flatten, tree);
  Flat flat{nb::cast<nb::list>(both[0]), both[1]};
  if (flat.leaves.size() == 1 && tree.is(flat.leaves[0])) flat.structure = nb::none();
  return flat;
}

bool Repeats::Fits(LeafForm& form, nb::handle leaf) const {
  if (!leaf.type().is(form.type)) return false;
  bool is_array = form.type.is(hooks_.array_type);
  if (is_array && Invoke(hooks_.is_deleted, leaf).is(Py_True)) return false;
  if (leaf.is(is_array ? form.handle() : form.handle)) return true;
  nb::object signature = Invoke(form.signature_of, leaf);
  if (!Equal(signature, nb::object(form.signature))) return false;
  // The next call's parts are likeliest to be these very objects, which compare for free.
  form.signature = std::move(signature);
  if (is_array) form.handle = nb::weakref(leaf);
  return true;
}

bool Repeats::Fits(Form& form, const Flat& flat) const {
  auto fits = [&](LeafForm& leaf) {
    return Fits(leaf, PyList_GET_ITEM(flat.leaves.ptr(), leaf.place));
  };
  return std::ranges::all_of(form.leaves, fits) && Equal(flat.structure, form.structure);
}

// Programs are loops, so the search starts with what followed the latest repeat last time.
std::shared_ptr<Repeat> Repeats::Search(nb::handle key, const Flat& src, const Flat& dst) {
  size_t before = latest_, first = before < known_.size() ? known_[before]->successor : 0;
  for (size_t tried = 0; tried < known_.size(); ++tried) {
    size_t index = (first + tried) % known_.size();
    std::shared_ptr<Repeat> repeat = known_[index];
    if (repeat->src.leaves.size() != src.leaves.size() ||
        repeat->dst.leaves.size() != dst.leaves.size() || !Equal(key, repeat->key) ||
        !Fits(repeat->src, src) || !Fits(repeat->dst, dst)) {
      continue;
    }
    if (before < known_.size()) known_[before]->successor = index;
    latest_ = index;
    return repeat;
  }
  return nullptr;
}

std::vector<nb::object> Repeats::Shards(const Form& form, const nb::list& leaves) const {
  std::vector<nb::object> shards;
  for (const LeafForm& leaf : form.leaves) {
    if (!leaf.held) continue;
    if (shards.empty()) shards.reserve(form.leaves.size());
    nb::handle array = PyList_GET_ITEM(leaves.ptr(), leaf.place);
    if (form.unsharded) {
      shards.push_back(nb::borrow(array));
    } else {
      for (nb::handle shard : Invoke(hooks_.shards, array)) shards.push_back(nb::borrow(shard));
    }
  }
  return shards;
}

std::vector<uintptr_t> Repeats::Addresses(const std::vector<nb::object>& shards) const {
  std::vector<uintptr_t> addresses;
  addresses.reserve(shards.size());
  for (nb::handle shard : shards) {
    addresses.push_back(nb::cast<uintptr_t>(Invoke(hooks_.address, shard)));
  }
  return addresses;
}

void Repeats::Fence(Repeat& repeat, Taken& taken) const {
  auto place = [&](size_t member) { return repeat.dst.leaves[member].place; };
  // Then a result is like the array that it replaces, and is likely to be the next destination.
  bool committed = !(repeat.marks.second & 1);
  nb::list given = taken.arrays;
  taken.arrays = nb::steal<nb::list>(PySequence_List(given.ptr()));
  if (!taken.arrays.is_valid()) throw nb::python_error();
  for (const auto& [fence, members] : repeat.batches) {
    nb::list operands;
    for (size_t member : members) operands.append(given[place(member)]);
    nb::object fenced = Invoke(fence, operands);
    for (size_t i = 0; i < members.size(); ++i) {
      nb::object array = fenced[i];
      taken.arrays[place(members[i])] = array;
      if (committed) repeat.dst.leaves[members[i]].handle = nb::weakref(array);
    }
  }
  std::vector<uintptr_t> before = Addresses(Shards(repeat.dst, taken.arrays));
  before.swap(taken.destinations);
  if (before != taken.destinations) {
    nb::list addresses;
    for (uintptr_t address : before) addresses.append(address);
    repeat.count_moves(InPathOrder(repeat.dst, given), InPathOrder(repeat.dst, taken.arrays),
                       addresses);
  }
}

std::optional<Taken> Repeats::Find(nb::handle key, nb::handle arrays, nb::handle dsts) {
  Plainness plainness = known_.empty() ? kNotPlain : JudgeContext();
  if (plainness == kNotPlain) return {};
  Flat src = Flatten(arrays), dst = Flatten(dsts);
  std::shared_ptr<Repeat> repeat = Search(key, src, dst);
  if (!repeat || (repeat->wide && plainness != kPlain)) return {};

  Taken taken{repeat,        repeat->marks, repeat->call,
              dst.structure, dst.leaves,    Shards(repeat->src, src.leaves)};
  for (const LeafForm& leaf : repeat->dst.leaves) {
    if (!leaf.slot) continue;
    nb::object slot = taken.slots.emplace_back(taken.arrays[leaf.place]);
    taken.arrays[leaf.place] = nb::getattr(slot, array_name_);
  }
  taken.sources = Addresses(taken.read);
  taken.destinations = Addresses(Shards(repeat->dst, taken.arrays));
  if (AnyShared(repeat->dst, taken)) return {};
  return taken;
}

std::vector<uint64_t> Repeats::Borrow(Taken& taken, Loans& loans, bool gathers) const {
  std::vector<nb::object> read = std::move(taken.read);
  if (gathers) {
    for (nb::handle shard : read) Invoke(hooks_.wait, shard);
  } else if (!read.empty()) {
    nb::list holds;
    for (nb::handle shard : read)
      holds.append(Invoke(hooks_.borrow, Invoke(hooks_.second_handle, shard)));
    loans.Add(std::move(holds), taken.sources);
  }
  return Loans::Lenders(taken.destinations);
}

void Repeats::Claim(Taken& taken, bool waits) const {
  std::shared_ptr<Repeat> repeat = std::move(taken.repeat);
  if (!repeat) throw nb::value_error("it has been claimed already");
  if (!repeat->batches.empty()) Fence(*repeat, taken);
  for (nb::handle slot : std::exchange(taken.slots, {})) nb::setattr(slot, array_name_, nb::none());
  if (!waits) return;
  // The results of one program are ready together.
  for (const Repeat::Batch& batch : repeat->batches) {
    Invoke(hooks_.wait, taken.arrays[repeat->dst.leaves[batch.members.front()].place]);
  }
  for (const LeafForm& leaf : repeat->dst.leaves) {
    if (leaf.slot && leaf.held) Invoke(hooks_.wait, taken.arrays[leaf.place]);
  }
}

void BindRepeats(nb::module_& m) {
  using namespace nb::literals;
  using Object = nb::object;
  using Leaves = std::vector<std::tuple<size_t, bool, bool, Object, Object, Object, Object>>;
  using Batches = std::vector<std::pair<Object, std::vector<size_t>>>;
  nb::class_<Form>(m, "Form").def(
      "__init__",
      [](Form* self, Object structure, const Leaves& leaves, bool unsharded) {
        Form form{structure, {}, unsharded};
        for (const auto& [place, held, slot, type, signature_of, signature, handle] : leaves) {
          if (place >= leaves.size()) throw nb::value_error("there is no such leaf");
          form.leaves.push_back({place, held, slot, type, signature_of, signature, handle});
        }
        new (self) Form(std::move(form));
      },
      nb::arg().none(), nb::arg(), nb::arg());
  static const PyType_Slot kCollectable[] = {{Py_tp_traverse, reinterpret_cast<void*>(Traverse)},
                                             {}};
  nb::class_<Taken>(m, "Taken", nb::type_slots(kCollectable))
      .def_ro("call", &Taken::call)
      .def("as_they_are", &Taken::AsTheyAre)
      .def("hand_back", [](const Taken& self, nb::handle) { return self.AsTheyAre(); });
  nb::class_<Repeats>(m, "Repeats")
      .def(
          "__init__",
          [](Repeats* self, Object array_type, Object flatten, Object is_deleted, Object shards,
             Object address, Object second_handle, Object borrow, Object wait,
             std::vector<Object> context, Object judge_context) {
            new (self) Repeats({array_type, flatten, is_deleted, shards, address, second_handle,
                                borrow, wait, context, judge_context});
          },
          "array_type"_a, "flatten"_a, "is_deleted"_a, "shards"_a, "address"_a, "second_handle"_a,
          "borrow"_a, "wait"_a, "context"_a, "judge_context"_a)
      .def(
          "add",
          [](Repeats& self, Object key, const Form& src, const Form& dst, const Batches& batches,
             bool wide, Marks marks, Object call, Object count_moves) {
            Repeat repeat{key, src, dst, {}, wide, marks, call, count_moves};
            for (const auto& [fence, members] : batches) {
              repeat.batches.push_back({fence, members});
            }
            self.Add(std::move(repeat));
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
          nb::arg().none())
      .def("clear", &Repeats::Clear)
      .def("find", &Repeats::Find, nb::arg(), nb::arg().none(), nb::arg().none())
      .def("borrow", &Repeats::Borrow)
      .def("claim", &Repeats::Claim);
}

}  // namespace xhost::bindings
