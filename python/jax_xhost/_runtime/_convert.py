"""`convert=`: one traced function, cut into programs that each make a few of its outputs."""

import dataclasses
import functools
import math
import numbers
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_xhost._base import _compat
from jax_xhost._runtime._call import Batch, Stream
from jax_xhost._tree import _host, _placement, _trees
from jax_xhost._tree._trees import Tree

DEFAULT_BUDGET = 256 << 20
# More overlap converting with sending more finely, and each costs a compilation.
_BATCHES_IN_BUDGET = 4

# This keeps alive the functions, such as bound methods, that nothing else does between calls.
_jitted = functools.lru_cache(maxsize=8)(jax.jit)
_known: weakref.WeakKeyDictionary[Any, dict[tuple[Tree, float], "_Conversion"]]
_known = weakref.WeakKeyDictionary()  # By jaxpr, which lives as long as JAX would reuse it.


class _Program(NamedTuple):
    outputs: list[int]  # These and the inputs count leaves in their pytree's own order.
    inputs: list[int]
    compiled: Any
    specs: list[Any]

    @property
    def size(self) -> int:
        return sum(_bytes(spec.sharding.shard_shape(spec.shape), spec.dtype) for spec in self.specs)

    def run(self, inputs: list[Any]) -> list[Any]:
        arrays = self.compiled(*(inputs[i] for i in self.inputs))
        return [_compat.key_data(x) if _placement.is_key_dtype(x.dtype) else x for x in arrays]


def _bytes(shape: tuple[int, ...], dtype: Any) -> int:
    return math.prod(shape) * int(dtype.itemsize)


class _Conversion:
    """For one function, input tree and budget. It holds no array, and not the function's jaxpr."""

    def __init__(self, traced: Any, tree: Tree, inputs: list[Any], budget: float) -> None:
        places = tree.order or range(len(inputs))
        leaf_of = dict(zip(places, tree.side.leaves, strict=True))
        origins = _compat.origins(traced)
        # An output that is an input travels as it is, unless it cannot be borrowed.
        passed = {
            output: origin + len(inputs)
            for output, origin in enumerate(origins)
            if origin < 0 and leaf_of[origin + len(inputs)].borrowable
        }
        computed = sorted(set(range(len(origins))) - set(passed), key=origins.__getitem__)
        cutter = _Cutter(traced, tree, inputs, budget)
        programs = list(cutter.programs(computed))
        # One spec for each value, so that outputs which are one array count as tied.
        specs = {origins[o]: s for p in programs for o, s in zip(p.outputs, p.specs, strict=True)}
        outputs = [inputs[passed[o]] if o in passed else specs[at] for o, at in enumerate(origins)]
        self.tree = _trees.describe(traced.out_tree.unflatten(outputs), _trees.CONVERTED)
        if programs and not cutter.committed:
            self.tree = dataclasses.replace(self.tree, uncommitted=True)

        by_path = self.tree.order or range(len(outputs))
        numbers = {output: number for number, output in enumerate(by_path)}
        self._leaves = [passed[o] if o in passed else outputs[o] for o in by_path]
        self._ready = tuple(sorted(numbers[o] for o in passed))
        self._programs = [(tuple(numbers[o] for o in p.outputs), p.size, p) for p in programs]
        self.order = self._ready + tuple(i for members, _, _ in self._programs for i in members)

    def apply(self, inputs: list[Any], budget: float) -> tuple[list[Any], Stream]:
        leaves = self.tree.side.leaves
        batches = [
            Batch(members, size, functools.partial(program.run, inputs))
            for members, size, program in self._programs
            if leaves[members[0]].devices
        ]
        stream = Stream(self._ready, batches, budget, len(self.tree.side.processes) > 1)
        return [inputs[x] if isinstance(x, int) else x for x in self._leaves], stream


class _Cutter:
    """Cuts alike in every process, since the programs may hold collectives."""

    def __init__(self, traced: Any, tree: Tree, inputs: list[Any], budget: float) -> None:
        self._traced, self._tree, self._inputs, self._budget = traced, tree, inputs, budget
        self._types = jax.tree.leaves(traced.out_info)
        arrays = [i for i, x in enumerate(inputs) if not _trees.simple_kind(x)]
        self.committed = [i for i in arrays if getattr(inputs[i], "committed", True)]
        self._anchors = self.committed or arrays
        # Shardings are known only once a program is compiled, so they are guessed from the inputs'.
        leaves = tree.side.leaves
        whole = sum(math.prod(leaf.shape) for leaf in leaves)
        self._spread = whole / (sum(math.prod(leaf.shard_shape) for leaf in leaves) or 1) or 1

    def programs(self, outputs: list[int]) -> Iterator[_Program]:
        limit, start, size = self._budget * self._spread / _BATCHES_IN_BUDGET, 0, 0
        for end, output in enumerate(outputs):
            more = _bytes(self._types[output].shape, self._types[output].dtype)
            if size + more > limit and end > start:
                yield from self._within_budget(outputs[start:end])
                start, size = end, 0
            size += more
        if outputs:
            yield from self._within_budget(outputs[start:])

    def _within_budget(self, outputs: list[int]) -> Iterator[_Program]:
        program = self._compile(outputs)
        if len(outputs) == 1 or program.size <= self._budget:
            yield program
        else:
            yield from self._within_budget(outputs[: len(outputs) // 2])
            yield from self._within_budget(outputs[len(outputs) // 2 :])

    def _compile(self, outputs: list[int]) -> _Program:
        evaluate, used = _compat.pruned(self._traced, outputs)
        for i in used:
            if _trees.simple_kind(self._inputs[i]) and _stand_in(self._inputs[i]) is _OPAQUE:
                raise TypeError(
                    f"convert computes with a leaf of type {type(self._inputs[i]).__name__} that "
                    f"holds no numbers; it can only pass such a leaf on, or drop it"
                )
        # An input that it does not use still says on which devices a program runs.
        inputs = used if set(used) & set(self._anchors) else used + self._anchors[:1]

        def jax_xhost_convert(*arguments: Any) -> list[Any]:
            return evaluate(*arguments[: len(used)])

        lowered = jax.jit(jax_xhost_convert, keep_unused=True).lower(
            *(self._inputs[i] for i in inputs)
        )
        compiled = lowered.compile()
        specs = [
            jax.ShapeDtypeStruct(self._types[o].shape, self._types[o].dtype, sharding=where)
            for o, where in zip(outputs, compiled.output_formats, strict=True)
        ]
        return _Program(outputs, inputs, compiled, specs)


_OPAQUE = jax.ShapeDtypeStruct((), np.bool_)


def _stand_in(leaf: Any) -> Any:
    """What to trace for a host leaf, whose value may be one that `jax.jit` does not take."""
    if type(leaf) in (bool, int, float, complex):
        return type(leaf)()
    numeric = isinstance(leaf, np.ndarray | np.generic) and _host.is_jax_dtype(leaf.dtype)
    return leaf if numeric else _OPAQUE


def converted(
    convert: Callable[[Any], Any], budget: Any, tree: Tree, leaves: list[Any]
) -> tuple[Tree, list[Any], Stream, tuple[int, ...]]:
    """The outputs, as specs where they are yet to be made; how to make them; and their order."""
    if not callable(convert):
        raise TypeError(f"convert must be a function of the source tree, not {convert!r}")
    if isinstance(budget, bool) or not isinstance(budget, numbers.Real) or not float(budget) > 0:
        raise ValueError(f"budget must be a positive number of bytes, or math.inf, not {budget!r}")
    stand_ins = leaves.copy()
    for i in tree.side.host:
        stand_ins[i] = _stand_in(leaves[i])
    with jax.disable_jit(False):
        traced = _jitted(convert).trace(tree.unflatten(stand_ins))
        inputs, key = tree.in_own_order(leaves), (tree, float(budget))
        known = _known.setdefault(traced.jaxpr, {})
        if key not in known:
            known[key] = _Conversion(traced, tree, inputs, float(budget))
    return known[key].tree, *known[key].apply(inputs, float(budget)), known[key].order
