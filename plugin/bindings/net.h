// What a link's set-up needs of net/ and Python lacks: TLS with a pre-shared key, which its ssl
// module has only from 3.13, and this host's addresses.
#pragma once

#include "bindings/common.h"

namespace xhost::bindings {

void BindNet(nb::module_& m);

}  // namespace xhost::bindings
