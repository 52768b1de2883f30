// Takes the memory of a call that repeats an earlier one, without entering the interpreter.
//
// _repeats.py says which calls qualify, and supplies every function of JAX's that is called here.
// All of this runs under the GIL, but any call into Python may let another thread in.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "bindings/loans.h"

namespace xhost::bindings {

using Marks = std::pair<uint64_t, uint64_t>;  // The sides of a JaxXhost_Origin.

struct Hooks {
  nb::object array_type, flatten, is_deleted, shards, address, second_handle, borrow, wait;
  std::vector<nb::object> context;  // JAX's settings. Each has a `value`.
  nb::object judge_context;         // Gives a Plainness, which depends on those values alone.
};

enum Plainness { kNotPlain, kPlainUnlessWide, kPlain };

struct LeafForm {
  size_t place;  // In the pytree's own order.
  bool held, slot;
  nb::object type, signature_of, signature;
  // Recognises a leaf that cannot change: a spec itself, or a weak reference to an array.
  nb::object handle;  // Or None.
};

// One tree as an earlier call had it.
struct Form {
  nb::object structure;          // None for a bare leaf.
  std::vector<LeafForm> leaves;  // In the order of their paths.
  bool unsharded;
};

struct Repeat {
  struct Batch {
    nb::object fence;
    std::vector<size_t> members;  // Indices into dst.leaves.
  };

  nb::object key;  // Stands for the call's scope and options.
  Form src, dst;
  std::vector<Batch> batches;
  bool wide;
  Marks marks;
  nb::object call;         // What the trees were described as.
  nb::object count_moves;  // For when a fence had to copy.
  size_t successor = 0;    // The repeat that came next last time.
};

// The memory of one call that repeats another.
struct Taken {
  std::shared_ptr<Repeat> repeat;  // Until its destinations are claimed.
  Marks marks;
  nb::object call, structure;
  nb::list arrays;                      // The destinations, in the pytree's own order.
  std::vector<nb::object> read, slots;  // Until they are borrowed, and claimed.
  std::vector<uintptr_t> sources, destinations;

  nb::object AsTheyAre() const;
};

class Repeats {
 public:
  explicit Repeats(Hooks hooks) : hooks_(std::move(hooks)) {}

  void Add(Repeat repeat) { known_.push_back(std::make_shared<Repeat>(std::move(repeat))); }
  // Freeing an object can let other threads in, so the table must be empty by then.
  void Clear() { auto dropped = std::exchange(known_, {}); }
  // Nothing, unless the call is like a known one in all but its memory, and no two of its leaves
  // share any. It changes nothing.
  std::optional<Taken> Find(nb::handle key, nb::handle arrays, nb::handle dsts);
  // Waits for the sources, and unless it `gathers`, borrows them. Returns the destinations'
  // lenders.
  std::vector<uint64_t> Borrow(Taken& taken, Loans& loans, bool gathers) const;
  // Consumes the destinations. If it `waits`, earlier computations have then finished with them.
  void Claim(Taken& taken, bool waits) const;

 private:
  struct Flat {
    nb::list leaves;
    nb::object structure;
  };

  Plainness JudgeContext();
  Flat Flatten(nb::handle tree) const;
  std::shared_ptr<Repeat> Search(nb::handle key, const Flat& src, const Flat& dst);
  bool Fits(LeafForm& form, nb::handle leaf) const;
  bool Fits(Form& form, const Flat& flat) const;
  std::vector<nb::object> Shards(const Form& form, const nb::list& leaves) const;
  std::vector<uintptr_t> Addresses(const std::vector<nb::object>& shards) const;
  void Fence(Repeat& repeat, Taken& taken) const;

  const Hooks hooks_;
  std::vector<std::shared_ptr<Repeat>> known_;
  size_t latest_ = 0;
  std::vector<nb::object> judged_values_;
  Plainness judgement_ = kNotPlain;
  const nb::object value_name_ = nb::steal(PyUnicode_InternFromString("value"));
  const nb::object array_name_ = nb::steal(PyUnicode_InternFromString("_array"));  // Of a Slot.
};

void BindRepeats(nb::module_& m);

}  // namespace xhost::bindings
