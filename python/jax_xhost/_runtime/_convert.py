"""`convert=`: describes what a function makes of the sources, before any of it is made.

The function is traced by `jax.jit`, whose own cache decides when it must be traced again. Each
trace becomes a `_Conversion`: the tree of its outputs, and the programs that make them in batches.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jax_xhost._base import _compat
from jax_xhost._base._cache import Cache
from jax_xhost._plan._dataflow import Dataflow
from jax_xhost._runtime import _static_leaves
from jax_xhost._runtime._call import Batch, Stream
from jax_xhost._runtime._cutting import Cut, Cutter
from jax_xhost._tree import _trees
from jax_xhost._tree._flatten import signature
from jax_xhost._tree._leaf import Leaf
from jax_xhost._tree._trees import Tree

# By jaxpr, which lives as long as JAX would reuse it.
_conversions: weakref.WeakKeyDictionary[Any, dict[Hashable, "_Conversion"]]
_conversions = weakref.WeakKeyDictionary()
# A larger limit serves more functions and trees in turn, and keeps more compiled programs.
_cuts: Cache[list[Cut]] = Cache(16)


class Converted(NamedTuple):
    """The result of a conversion, most of which is yet to be made."""

    tree: Tree
    leaves: list[Any]  # A `ShapeDtypeStruct` for each that the stream is to make.
    stream: Stream
    order: tuple[int, ...]  # In which the leaves travel.


def converted(
    convert: Callable[[Any], Any], budget: float, tree: Tree, leaves: list[Any]
) -> Converted:
    """Traces and compiles `convert` for these sources, unless that has been done. Nothing runs."""
    if not callable(convert):
        raise TypeError(f"convert must be a function of the source tree, not {convert!r}")
    static = {i for i in tree.side.host if _static_leaves.is_static(leaves[i])}
    traced_leaves = [i for i in tree.in_own_order(range(len(leaves))) if i not in static]
    inputs = [leaves[i] for i in traced_leaves]
    mesh = _mesh_for(tree, _compat.current_mesh())
    with _compat.running_under(mesh):
        traced = _trace(convert, tree, leaves, static)
        known, key = (
            _conversions.setdefault(traced.jaxpr, {}),
            (tree, traced.out_tree, budget, mesh),
        )
        if key not in known:
            described = [tree.side.leaves[i] for i in traced_leaves]
            known[key] = _Conversion(traced, inputs, described, budget)
    return known[key].apply(inputs, mesh)


@functools.lru_cache(maxsize=256)
def _mesh_for(tree: Tree, current: Mesh) -> Mesh | None:
    """The mesh to run the function under.

    That is the current one, unless JAX would refuse the sources under it, as when each process has
    set a mesh of its own. The sources' mesh then takes its place, if they have one.
    """
    if current.empty:
        return None
    shardings = [own.sharding for own in tree.types.values() if own.committed]
    if not shardings:
        return current
    meshes = (each.mesh for each in shardings if isinstance(each, jax.NamedSharding))
    theirs = next((mesh for mesh in meshes if isinstance(mesh, Mesh)), None)
    if _compat.devices_in_order(shardings[0]) != tuple(current.devices.flat):
        return theirs
    # Two meshes on the same devices can be mixed only if neither has an explicit axis.
    if theirs is not None and (theirs.explicit_axes or current.explicit_axes):
        return theirs
    return current


@functools.lru_cache(maxsize=8)
def _jitted(convert: Callable[[Any], Any], takes_static_leaves: bool) -> Any:
    """The cache keeps alive functions, such as bound methods, that nothing else does."""
    if isinstance(convert, jax.stages.Wrapped):
        if not takes_static_leaves:
            return convert
        convert = convert.__wrapped__  # type: ignore[attr-defined]

    def jax_xhost_convert(tree: Any) -> Any:
        return jax.tree.map(_static_leaves.hide, convert(_static_leaves.reveal(tree)))

    return jax.jit(jax_xhost_convert)


def _trace(convert: Callable[[Any], Any], tree: Tree, leaves: list[Any], static: set[int]) -> Any:
    arguments = leaves.copy()
    for i in tree.side.host:
        # An integer that is only passed on may be too large for JAX, so 0 is traced in its place.
        arguments[i] = 0 if type(leaves[i]) is int else _static_leaves.hide(leaves[i])
    try:
        return _jitted(convert, bool(static)).trace(tree.unflatten(arguments))
    except TypeError as error:
        if static:
            first = min(static)
            error.add_note(
                f"Note that {tree.side.name(first)} is of type {type(leaves[first]).__name__}. "
                f"Such a leaf reaches convert as itself, not as an array."
            )
        raise


class _PassedOn(NamedTuple):
    """An output that is one of the inputs, and so travels as it is."""

    input: int


class _Conversion:
    """One trace of a function, for one input tree and budget. It holds no array.

    JAX numbers the traced inputs and outputs in their pytree's own order. The leaves of a `Tree`
    are in the order of their paths, and include the static ones.
    """

    def __init__(
        self, traced: Any, inputs: list[Any], described: list[Leaf], budget: float
    ) -> None:
        flow = Dataflow(traced.jaxpr.jaxpr, described)
        origins = flow.origins()
        # An input that cannot be borrowed is copied by a program, like any computed output.
        passed = {
            output: _PassedOn(origin)
            for output, origin in enumerate(origins)
            if origin < 0 and described[origin].borrowable
        }
        computed = sorted(set(range(len(origins))) - set(passed), key=origins.__getitem__)
        cutter = Cutter(traced, flow, described, inputs, budget)
        cuts = _cut_once(cutter, traced, flow, computed, inputs, budget)

        # One spec for each value, so that outputs which are one array count as tied.
        specs = {origins[output]: spec for cut in cuts for output, spec in cut.specs.items()}
        outputs = [inputs[at] if o in passed else specs[at] for o, at in enumerate(origins)]
        result = _static_leaves.reveal(traced.out_tree.unflatten(outputs))
        self._tree = _trees.describe(result, _trees.CONVERTED)

        own_leaves = jax.tree.leaves(result)
        places = self._tree.order or range(len(own_leaves))
        self._leaves = [own_leaves[place] for place in places]
        leaf_of = [
            i
            for i in self._tree.in_own_order(range(len(places)))
            if not _static_leaves.is_static(self._leaves[i])
        ]
        for output, source in passed.items():
            self._leaves[leaf_of[output]] = source
        self._cuts = [(tuple(leaf_of[output] for output in cut.specs), cut) for cut in cuts]
        made = tuple(i for members, _ in self._cuts for i in members)
        if not cutter.committed:
            uncommitted = self._tree.uncommitted + made
            self._tree = dataclasses.replace(self._tree, uncommitted=uncommitted)
        self._ready = tuple(sorted(set(range(len(places))) - set(made)))
        self._order = self._ready + made
        self._budget = budget
        programs = (program for cut in cuts for program in cut.programs)
        self._read = {flow.inputs[number].leaf for each in programs for number in each.inputs}

    def apply(self, inputs: list[Any], mesh: Mesh | None) -> Converted:
        side = self._tree.side
        leaves = [inputs[x.input] if isinstance(x, _PassedOn) else x for x in self._leaves]
        # A program reads its inputs only when it runs, and JAX may share a NumPy array's memory
        # until then. The caller is free to change the array as soon as the call returns.
        inputs = [
            np.array(x) if number in self._read and isinstance(x, np.ndarray) else x
            for number, x in enumerate(inputs)
        ]
        batches = [
            Batch(members, cut.size, functools.partial(cut.make, inputs, mesh))
            for members, cut in self._cuts
            if side.leaves[members[0]].devices
        ]
        stream = Stream(self._ready, batches, self._budget, len(side.processes) > 1)
        return Converted(self._tree, leaves, stream, self._order)


def _cut_once(
    cutter: Cutter,
    traced: Any,
    flow: Dataflow,
    outputs: list[int],
    inputs: list[Any],
    budget: float,
) -> list[Cut]:
    """Reuses the programs of an earlier trace that does the same work.

    So text that changes with every call, such as a run's name, costs a trace but no compilation.
    """
    if traced.jaxpr.effects or traced.jaxpr.consts:  # A task's form says nothing of these.
        return list(cutter.cut(outputs))
    work = flow.task(outputs)
    key = (
        work.form,
        tuple(work.outputs),
        tuple(work.inputs),
        tuple(flow.inputs),
        tuple(map(signature, inputs)),
        budget,
        _compat.trace_context(),
        _compat.current_mesh(),
    )
    cuts = _cuts.get(key)
    return _cuts.put(key, list(cutter.cut(outputs))) if cuts is None else cuts
