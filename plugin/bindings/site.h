// Where in the user's program a call was made.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>

namespace xhost::bindings {

// A digest of the line numbers of a Python frame and its callers, which is equal in processes that
// run the same program, wherever that is installed. Never 0. Needs the GIL.
uint64_t SiteOf(nanobind::handle frame);

}  // namespace xhost::bindings
