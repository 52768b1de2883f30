"""`convert=`: what a function makes of the sources, described before any of it is made."""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jax_xhost._plan._dataflow import Dataflow
from jax_xhost._runtime._call import Batch, Stream, parse_budget
from jax_xhost._runtime._cutting import Cutter
from jax_xhost._tree import _host, _trees
from jax_xhost._tree._trees import Tree

# By jaxpr, which lives as long as JAX would reuse it.
_known: weakref.WeakKeyDictionary[Any, dict[tuple[Tree, float], "_Conversion"]]
_known = weakref.WeakKeyDictionary()


@functools.lru_cache(maxsize=8)
def _jitted(convert: Callable[[Any], Any]) -> Any:
    """The cache keeps alive functions, such as bound methods, that nothing else does."""
    return convert if isinstance(convert, jax.stages.Wrapped) else jax.jit(convert)


class _Conversion:
    """For one function, input tree and budget. It holds no array, and not the function's jaxpr."""

    def __init__(self, traced: Any, tree: Tree, inputs: list[Any], budget: float) -> None:
        given = tree.in_own_order(tree.side.leaves)
        flow = Dataflow(traced.jaxpr.jaxpr, given)
        origins = flow.origins()
        # An output that is an input travels as it is, unless it cannot be borrowed.
        passed = {o: at for o, at in enumerate(origins) if at < 0 and given[at].borrowable}
        computed = sorted(set(range(len(origins))) - set(passed), key=origins.__getitem__)
        cutter = Cutter(traced, flow, tree.side, inputs, budget)
        cuts = list(cutter.cut(computed))
        # One spec for each value, so that outputs which are one array count as tied.
        specs = {origins[o]: spec for cut in cuts for o, spec in cut.specs.items()}
        outputs = [inputs[at] if o in passed else specs[at] for o, at in enumerate(origins)]
        self.tree = _trees.describe(traced.out_tree.unflatten(outputs), _trees.CONVERTED)
        if cuts and not cutter.committed:
            self.tree = dataclasses.replace(self.tree, uncommitted=True)

        by_path = self.tree.order or range(len(outputs))
        leaf_of = {output: leaf for leaf, output in enumerate(by_path)}
        self._leaves = [passed.get(o, outputs[o]) for o in by_path]
        self._ready = tuple(sorted(leaf_of[o] for o in passed))
        self._cuts = [(tuple(leaf_of[o] for o in cut.specs), cut) for cut in cuts]
        self.order = self._ready + tuple(i for members, _ in self._cuts for i in members)

    def apply(self, inputs: list[Any], budget: float) -> tuple[list[Any], Stream]:
        batches = [
            Batch(members, cut.size, functools.partial(cut.make, inputs))
            for members, cut in self._cuts
            if self.tree.side.leaves[members[0]].devices
        ]
        stream = Stream(self._ready, batches, budget, len(self.tree.side.processes) > 1)
        return [inputs[x] if isinstance(x, int) else x for x in self._leaves], stream


def _stand_in(leaf: Any) -> Any:
    """What to trace for a host leaf, whose value may be one that `jax.jit` does not take."""
    if not _host.is_number(leaf):
        return np.False_
    return type(leaf)() if type(leaf) in _trees.PYTHON_TYPES else leaf


def converted(
    convert: Callable[[Any], Any], budget: Any, tree: Tree, leaves: list[Any]
) -> tuple[Tree, list[Any], Stream, tuple[int, ...]]:
    """The outputs, as specs where they are yet to be made; how to make them; and their order."""
    if not callable(convert):
        raise TypeError(f"convert must be a function of the source tree, not {convert!r}")
    budget = parse_budget(budget)
    stand_ins = leaves.copy()
    for i in tree.side.host:
        stand_ins[i] = _stand_in(leaves[i])
    with jax.disable_jit(False):
        traced = _jitted(convert).trace(tree.unflatten(stand_ins))
        inputs, key = tree.in_own_order(leaves), (tree, budget)
        known = _known.setdefault(traced.jaxpr, {})
        if key not in known:
            known[key] = _Conversion(traced, tree, inputs, budget)
    return known[key].tree, *known[key].apply(inputs, budget), known[key].order
