// Rising positions, each written as the number of elements that were skipped before it.
//
// A gap below 255 is one byte. A longer one is the byte 255 and then the rest of it, seven bits to
// a byte, lowest first, with the top bit set in all bytes but the last.
#pragma once

#include "bindings/common.h"

namespace xhost::bindings {

void BindGaps(nb::module_& m);

}  // namespace xhost::bindings
