// Element-wise addition into host memory.
#pragma once

#include <cstddef>
#include <cstdint>

namespace xhost {

// Adds `bytes` worth of elements from `in` to `out`. Neither needs to be aligned.
using Adder = void (*)(char* out, const char* in, size_t bytes, const uint8_t* table);

// Null if the JaxXhost_Mode cannot add elements of this width.
Adder FindAdder(int mode, int element_bits);

}  // namespace xhost
