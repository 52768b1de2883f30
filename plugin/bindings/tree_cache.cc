#include "bindings/tree_cache.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <vector>

#include "bindings/common.h"

namespace xhost::bindings {
namespace {

// What cannot be compared, as a container's metadata may be, counts as different.
bool Equal(nb::object a, nb::object b) {
  int equal = PyObject_RichCompareBool(a.ptr(), b.ptr(), Py_EQ);
  if (equal >= 0) return equal;
  if (!PyErr_ExceptionMatches(PyExc_Exception)) throw nb::python_error();
  PyErr_Clear();
  return false;
}

// The arguments of TreeCache in _native.pyi.
struct Hooks {
  nb::object array_type, flatten, is_deleted, array_signature, signature, is_constant, describe;
};

// The tree that is being looked up. Its leaves are in the pytree's own order.
struct GivenTree {
  nb::list leaves;
  nb::object structure;                // None for a bare array.
  std::vector<nb::object> signatures;  // Each is computed when it is first needed.

  nb::handle leaf(size_t i) const { return PyList_GET_ITEM(leaves.ptr(), i); }
};

struct KnownLeaf {
  nb::object signature;
  // The latest leaf that had this signature, which is recognised again without computing it. An
  // array is remembered by a weak reference, and a constant by a strong one.
  PyObject* latest = nullptr;
  nb::object reference;
};

struct KnownTree {
  nb::object structure;
  std::vector<KnownLeaf> leaves;
  nb::object description;
  std::optional<std::vector<size_t>> order;  // As in the description.
};

class TreeCache {
 public:
  TreeCache(Hooks hooks, size_t limit) : hooks_(std::move(hooks)), limit_(limit) {}

  // The tree's description, and its leaves in the order of their paths.
  nb::tuple Flatten(nb::handle tree) {
    GivenTree given = Split(tree);
    std::shared_ptr<KnownTree> known = Find(given);
    if (!known) known = Learn(tree, given);
    if (!known->order) return nb::make_tuple(known->description, given.leaves);
    nb::list by_path;
    for (size_t place : *known->order) by_path.append(given.leaves[place]);
    return nb::make_tuple(known->description, by_path);
  }

 private:
  // A loop passes a few trees in turn, so this many are first tried by their first leaf's identity.
  static constexpr size_t kLikely = 8;

  bool IsArray(nb::handle leaf) const { return leaf.type().is(hooks_.array_type); }

  GivenTree Split(nb::handle tree) const {
    GivenTree given{{}, nb::none(), {}};
    if (IsArray(tree)) {
      given.leaves.append(tree);
    } else {
      nb::object both = Invoke(hooks_.flatten, tree);
      given.leaves = nb::cast<nb::list>(both[0]);
      given.structure = both[1];
    }
    given.signatures.resize(given.leaves.size());
    return given;
  }

  nb::object SignatureOf(GivenTree& given, size_t i) const {
    if (!given.signatures[i].is_valid()) {
      nb::handle leaf = given.leaf(i);
      given.signatures[i] = Invoke(IsArray(leaf) ? hooks_.array_signature : hooks_.signature, leaf);
    }
    return given.signatures[i];
  }

  // The next call's parts are likeliest to be these very objects, which compare for free.
  void Remember(KnownLeaf& known, nb::handle leaf, nb::object signature) const {
    KnownLeaf updated{std::move(signature)};
    if (IsArray(leaf)) {
      updated.reference = nb::weakref(leaf);
    } else if (Invoke(hooks_.is_constant, leaf).is(Py_True)) {
      updated.reference = nb::borrow(leaf);
    }
    if (updated.reference.is_valid()) updated.latest = leaf.ptr();
    std::swap(known, updated);  // Freeing the old objects can let other threads in.
  }

  bool IsLatest(const KnownLeaf& known, nb::handle leaf) const {
    if (known.latest != leaf.ptr()) return false;
    // An array that has died may have left its address to another object.
    return known.reference.is(leaf) || leaf.is(known.reference());
  }

  bool Fits(KnownTree& known, GivenTree& given) const {
    if (known.leaves.size() != given.signatures.size()) return false;
    for (size_t i = 0; i < known.leaves.size(); ++i) {
      nb::handle leaf = given.leaf(i);
      if (IsLatest(known.leaves[i], leaf)) continue;
      nb::object signature = SignatureOf(given, i);
      if (!Equal(signature, known.leaves[i].signature)) return false;
      Remember(known.leaves[i], leaf, std::move(signature));
    }
    return Equal(given.structure, known.structure);
  }

  // It goes by index and copies each pointer, since other threads may change the list meanwhile.
  template <class Test>
  std::shared_ptr<KnownTree> Search(size_t count, Test fits) {
    for (size_t i = 0; i < std::min(count, known_.size()); ++i) {
      std::shared_ptr<KnownTree> known = known_[i];
      if (!fits(*known)) continue;
      auto place = std::ranges::find(known_, known);
      if (place != known_.end()) std::rotate(known_.begin(), place, place + 1);
      return known;
    }
    return nullptr;
  }

  std::shared_ptr<KnownTree> Find(GivenTree& given) {
    for (nb::handle leaf : given.leaves) {
      if (IsArray(leaf) && Invoke(hooks_.is_deleted, leaf).is(Py_True)) return nullptr;
    }
    auto fits = [&](KnownTree& known) { return Fits(known, given); };
    auto starts_alike = [&](KnownTree& known) {
      return !known.leaves.empty() && !given.signatures.empty() &&
             known.leaves[0].latest == given.leaf(0).ptr() && fits(known);
    };
    std::shared_ptr<KnownTree> known = Search(kLikely, starts_alike);
    return known ? known : Search(limit_, fits);
  }

  std::shared_ptr<KnownTree> Learn(nb::handle tree, GivenTree& given) {
    auto known = std::make_shared<KnownTree>();
    known->structure = given.structure;
    known->description = Invoke(hooks_.describe, tree);  // It raises if the tree is wrong.
    known->order = nb::cast<decltype(known->order)>(known->description.attr("order"));
    known->leaves.resize(given.signatures.size());
    for (size_t i = 0; i < known->leaves.size(); ++i) {
      Remember(known->leaves[i], given.leaf(i), SignatureOf(given, i));
    }
    known_.insert(known_.begin(), known);
    if (known_.size() > limit_) {
      std::shared_ptr<KnownTree> oldest = std::move(known_.back());  // It is freed after the pop.
      known_.pop_back();
    }
    return known;
  }

  const Hooks hooks_;
  const size_t limit_;
  std::vector<std::shared_ptr<KnownTree>> known_;  // The most recently used comes first.
};

}  // namespace

void BindTreeCache(nb::module_& m) {
  using namespace nb::literals;
  using Object = nb::object;
  nb::class_<TreeCache>(m, "TreeCache")
      .def(
          "__init__",
          [](TreeCache* self, Object array_type, Object flatten, Object is_deleted,
             Object array_signature, Object signature, Object is_constant, Object describe,
             size_t limit) {
            new (self) TreeCache({array_type, flatten, is_deleted, array_signature, signature,
                                  is_constant, describe},
                                 limit);
          },
          "array_type"_a, "flatten"_a, "is_deleted"_a, "array_signature"_a, "signature"_a,
          "is_constant"_a, "describe"_a, "limit"_a)
      .def("flatten", &TreeCache::Flatten, nb::arg().none());
}

}  // namespace xhost::bindings
