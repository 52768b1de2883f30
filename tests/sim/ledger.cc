#include "ledger.h"

#include <algorithm>
#include <bit>

namespace sim::ledger {
namespace {

struct Range {
  uintptr_t end = 0;
  unsigned devices = 0;  // A bit mask: JAX's CPU devices may share one copy of a replica.
  bool allocation = false;
  int holders = 0;
  Clock produced;  // For each stream that waits for the producer, where it first does.
  Clock reads;
  Clock writes;
  Clock receives;  // The writes by a communicator's stream. A local copy may pass those bytes on.
};

// Disjoint, by first address. An array stays after its last holder has gone, because the product
// holds destinations by other means; it leaves when its memory is lent or allocated again.
std::map<uintptr_t, Range>& Ranges() {
  static auto& ranges = *new std::map<uintptr_t, Range>;
  return ranges;
}

auto FirstEndingAfter(uintptr_t address) {
  auto next = Ranges().upper_bound(address);
  return next != Ranges().begin() && std::prev(next)->second.end > address ? std::prev(next) : next;
}

Range* Find(uintptr_t address) {
  auto found = FirstEndingAfter(address);
  return found != Ranges().end() && found->first <= address ? &found->second : nullptr;
}

void Absorb(Range& into, const Range& from) {
  into.end = std::max(into.end, from.end);
  into.devices |= from.devices;
  into.holders += from.holders;
  for (auto [stream, position] : from.produced) into.produced[stream] = position;
  Merge(into.reads, from.reads);
  Merge(into.writes, from.writes);
  Merge(into.receives, from.receives);
}

// Adds `range`, joined with the overlapping ranges that are still in use and replacing the rest.
void Insert(uintptr_t begin, Range range) {
  const uintptr_t end = range.end;
  for (auto old = FirstEndingAfter(begin); old != Ranges().end() && old->first < end;) {
    const Range& other = old->second;
    const bool lent_again = !range.allocation && old->first == begin && other.end == end &&
                            other.reads.empty() && other.writes.empty();
    if (other.holders > 0) {
      begin = std::min(begin, old->first);
      Absorb(range, other);
    } else if (lent_again) {
      for (auto [stream, position] : other.produced) range.produced[stream] = position;
    } else if (!HasRun(other.reads) || !HasRun(other.writes)) {
      Violation("early release: memory was reused while a stream still had work on it");
    }
    old = Ranges().erase(old);
  }
  Ranges().emplace(begin, std::move(range));
}

bool ComesAfterProducer(const Range& range, const Stream& stream) {
  return std::any_of(range.produced.begin(), range.produced.end(),
                     [&](auto wait) { return Ordered({wait}, stream.clock()); });
}

}  // namespace

void Allocate(uintptr_t address, size_t size, int device) {
  Range range;
  range.end = address + size;
  range.devices = 1u << device;
  range.allocation = true;
  Insert(address, std::move(range));
  Count("live.allocations");
}

bool Free(uintptr_t address) {
  auto found = Ranges().find(address);
  if (found == Ranges().end() || !found->second.allocation) {
    Violation("cuMemFree: not an allocation");
    return false;
  }
  if (!Ordered(found->second.reads) || !Ordered(found->second.writes)) {
    Violation("early release: cuMemFree before the stream was seen to pass its last use");
  }
  Ranges().erase(found);
  Count("live.allocations", -1);
  return true;
}

void Borrow(uintptr_t address, size_t size, const Stream& stream) {
  Range range;
  range.end = address + size;
  range.devices = 1u << stream.device();
  range.holders = 1;
  range.produced[stream.id()] = stream.launched();
  Insert(address, std::move(range));
  Count("live.borrows");
}

void Release(uintptr_t address) {
  Count("live.borrows", -1);
  Range* range = Find(address);
  if (range && --range->holders == 0 && !Ordered(range->reads)) {
    Violation("early release: a source was dropped before the stream was seen to pass its reads");
  }
}

bool CheckBounds(const std::string& function, uintptr_t address, size_t size) {
  const Range* range = Find(address);
  if (range && size <= range->end - address) return true;
  Violation(function + (range ? ": runs past the end of its buffer" : ": not device memory"));
  return false;
}

void Touch(const std::string& function, uintptr_t address, Use use, const Stream& stream) {
  Range* range = Find(address);
  if (!range) return Violation("early release: " + function + " uses memory that was freed");
  if (range->allocation) {
    if (!Ordered(range->writes, stream.clock()) ||
        (use == Use::kWrite && !Ordered(range->reads, stream.clock()))) {
      Violation("missing wait: " + function + " races with another stream on an allocation");
    }
  } else if (!ComesAfterProducer(*range, stream)) {
    Violation("missing wait: " + function + " is not ordered after the array's producer");
  } else if (use == Use::kRead && !Ordered(range->receives, stream.clock())) {
    Violation("missing wait: " + function + " reads a destination before it is filled");
  } else if (use == Use::kRead && range->holders == 0 && range->receives.empty()) {
    Violation("early release: " + function + " reads a source that nobody holds");
  }
  (use == Use::kRead ? range->reads : range->writes)[stream.id()] = stream.launched();
  if (use == Use::kWrite && stream.communicates) range->receives[stream.id()] = stream.launched();
}

bool IsOn(uintptr_t address, int device) {
  const Range* range = Find(address);
  return range && (range->devices >> device & 1);
}

std::optional<int> DeviceOf(uintptr_t address) {
  const Range* range = Find(address);
  if (!range) return std::nullopt;
  return std::countr_zero(range->devices);
}

void HandBack(uintptr_t address, const Stream& compute) {
  const Range* range = Find(address);
  if (range && !Ordered(range->writes, compute.clock())) {
    Violation("missing wait: the compute stream is not ordered after the writes to a result");
  } else if (range && !Ordered(range->reads, compute.clock())) {
    Violation("missing wait: the compute stream is not ordered after the copies of a result");
  }
}

}  // namespace sim::ledger
