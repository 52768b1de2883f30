// Flattens a pytree, and finds the description that an earlier tree like it was given.
//
// This is the one loop over a call's leaves that is too slow in Python. It decides nothing:
// _flatten.py supplies the functions that say when two leaves are alike, and that describe a tree.
// It runs under the GIL, but any call into Python may let another thread in.
#pragma once

#include <nanobind/nanobind.h>

namespace xhost::bindings {

void BindTreeCache(nanobind::module_& m);

}  // namespace xhost::bindings
