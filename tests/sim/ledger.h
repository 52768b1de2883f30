// Which memory streams may touch, and which work touches it.
//
// "Device memory" is host memory that the ledger knows: an allocation of the driver's, or an
// array that JAX has lent. JAX frees a GPU buffer at once, whatever other streams still hold.
#pragma once

#include <optional>

#include "stream.h"

namespace sim::ledger {

enum class Use { kRead, kWrite };

void Allocate(uintptr_t address, size_t size, int device);

// Returns false if `address` is no allocation.
bool Free(uintptr_t address);

// Lends an array whose producer ends with the last operation launched on `stream`.
void Borrow(uintptr_t address, size_t size, const Stream& stream);
void Release(uintptr_t address);

// Whether [address, address + size) lies inside one allocation or array. If not, it is reported.
bool CheckBounds(const std::string& function, uintptr_t address, size_t size);

// Notes that the last operation launched on `stream` touches the memory at `address`.
void Touch(const std::string& function, uintptr_t address, Use use, const Stream& stream);

bool IsOn(uintptr_t address, int device);
std::optional<int> DeviceOf(uintptr_t address);

// Checks that computations launched on `compute` from now on see all that was written to the array.
void HandBack(uintptr_t address, const Stream& compute);

}  // namespace sim::ledger
