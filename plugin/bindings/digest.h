// The digest of a shard in host memory, which docs/publishing.md defines.
#pragma once

#include "bindings/common.h"

namespace xhost::bindings {

void BindDigest(nb::module_& m);

}  // namespace xhost::bindings
