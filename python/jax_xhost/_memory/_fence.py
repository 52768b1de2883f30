"""Makes destinations safe to write: arrays that nobody else holds, and that no earlier work reads.

A fence is a jitted identity that donates its argument. XLA orders it behind the argument's readers
and gives the result the same memory, unless NumPy or another transfer can see that: then it copies.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.layout import Format, Layout

from jax_xhost._base import _compat
from jax_xhost._memory._aliasing import Ties
from jax_xhost._tree import _placement
from jax_xhost._tree._leaf import Leaf
from jax_xhost._tree._trees import ARRAY, SLOT, SPEC, Tree

# Compile time grows faster than the number of operands; each program costs about 6 µs to call.
BATCH = 128

reallocated = 0


def placement(sharding: Any, leaf: Leaf) -> Any:
    """What to pass as `out_shardings` to keep an array as it lies."""
    return sharding if leaf.order is None else Format(Layout(leaf.order), sharding)


@functools.lru_cache(maxsize=256)
def _program(where: Any) -> Any:
    def jax_xhost_fence(arrays: list[jax.Array]) -> list[jax.Array]:
        return arrays

    return jax.jit(jax_xhost_fence, donate_argnums=0, out_shardings=where)


@functools.lru_cache(maxsize=1024)
def _allocator(shape: tuple[int, ...], dtype: Any, where: Any) -> Callable[[], Any]:
    def jax_xhost_reserve() -> Any:
        if _placement.is_key_dtype(dtype):
            return _compat.wrap_keys(jnp.zeros(shape, jnp.uint32), dtype)
        return jnp.zeros(shape, dtype)

    return jax.jit(jax_xhost_reserve, out_shardings=where)


def allocate(spec: Any, leaf: Leaf) -> Any:
    if not leaf.devices:
        return jax.make_array_from_single_device_arrays(
            spec.shape, spec.sharding, [], dtype=spec.dtype
        )
    return _compat.call_plainly(
        _allocator(leaf.shape, spec.dtype, placement(spec.sharding, leaf)), leaf.bits >= 64
    )


def allocate_like(shard: Any, size: int) -> Any:
    """A flat array of the shard's dtype, on its device."""
    return _compat.call_plainly(
        _allocator((size,), shard.dtype, shard.sharding), shard.dtype.itemsize >= 8
    )


@functools.lru_cache(maxsize=256)
def _copier(where: Any) -> Any:
    def jax_xhost_copy(arrays: list[jax.Array]) -> list[jax.Array]:
        return list(map(jnp.copy, arrays))

    return jax.jit(jax_xhost_copy, out_shardings=where)


def copies(tree: Tree, leaves: list[Any]) -> list[Any]:
    """Plain copies of the leaves that are held, laid out as they are. It waits for nothing."""
    arrays: list[Any] = [None] * len(leaves)
    for where, members in _by_placement(tree, leaves, tree.side.held):
        originals = [tree.plain(leaves, i) for i in members]
        made = _compat.call_plainly(_copier(where), tree.side.wide, originals)
        for i, array in zip(members, made, strict=True):
            arrays[i] = array
    return arrays


def _by_placement(
    tree: Tree, leaves: list[Any], members: Iterable[int]
) -> Iterator[tuple[Any, list[int]]]:
    groups: dict[Any, list[int]] = {}
    for i in members:
        where = placement(tree.plain(leaves, i).sharding, tree.side.leaves[i])
        groups.setdefault(where, []).append(i)
    for where, alike in groups.items():
        for batch in in_batches(alike, lambda i: tree.side.leaves[i].type_text):
            yield where, batch


def in_batches(members: list[int], type_of: Callable[[int], str]) -> list[list[int]]:
    """Deals the leaves out so that many batches have the same types, and so share one program."""
    groups = [list(g) for _, g in itertools.groupby(sorted(members, key=type_of), type_of)]
    batches: list[list[int]] = []
    while (total := sum(map(len, groups))) > BATCH:
        fewest = -(-total // BATCH)
        sizes = list(map(len, groups))
        # By the operands that are left to compile: those of one batch, and the remainders.
        count = min(range(max(fewest // 2, 2), 2 * fewest + 1), key=lambda n: _to_compile(sizes, n))
        if _to_compile(sizes, count) >= total:
            break
        shares = [(group, len(group) // count) for group in groups]
        batches += [[i for g, n in shares for i in g[at * n : (at + 1) * n]] for at in range(count)]
        groups = [group[n * count :] for group, n in shares if len(group) % count]
    rest = list(itertools.chain.from_iterable(groups))
    return batches + [rest[start : start + BATCH] for start in range(0, len(rest), BATCH)]


def _to_compile(sizes: list[int], count: int) -> float:
    batch = sum(size // count for size in sizes)
    return batch + sum(size % count for size in sizes) if batch <= BATCH else math.inf


class Fence:
    """How to fence the leaves of one tree."""

    def __init__(self, tree: Tree, leaves: list[Any], ties: Ties) -> None:
        tied = {i for i, _ in ties}
        fenced = (i for i in tree.side.held if tree.kinds[i] is ARRAY and i not in tied)
        self._tree, self._ties = tree, ties
        self.batches = [(_program(at), batch) for at, batch in _by_placement(tree, leaves, fenced)]
        self._others = [i for i, kind in enumerate(tree.kinds) if kind in (SLOT, SPEC)]
        # The results of one program are ready together.
        self._awaited = [members[0] for _, members in self.batches]
        self._awaited += [i for i in self._others if tree.side.leaves[i].devices]
        self._one_program = None
        if tree.all_held_arrays and [m for _, m in self.batches] == [tree.side.held]:
            self._one_program = self.batches[0][0]

    def consume(self, leaves: list[Any], before: list[int]) -> tuple[list[Any], list[int]]:
        """Fences the leaves, whose memory was at `before`.

        Returns an array for each, a plain one where it is held, and their shards' addresses.
        """
        tree = self._tree
        if self._one_program:
            arrays = _compat.call_plainly(self._one_program, tree.side.wide, leaves)
        else:
            arrays = self._apply(leaves)
        held = arrays if tree.all_held_arrays else list(map(arrays.__getitem__, tree.side.held))
        after = _compat.addresses(tree.shards_of(held))
        if after != before:
            self.count_moves(leaves, arrays, before)
        return arrays, after

    def wait(self, arrays: list[Any]) -> None:
        """Blocks until earlier computations have finished with what `consume` returned."""
        for i in self._awaited:
            arrays[i].block_until_ready()

    def _apply(self, leaves: list[Any]) -> list[Any]:
        tree = self._tree
        arrays = list(leaves)
        # Allocating can fail, so it comes before anything is consumed.
        for i in self._others:
            is_slot = tree.kinds[i] is SLOT
            arrays[i] = leaves[i]._array if is_slot else allocate(leaves[i], tree.side.leaves[i])
        for i in tree.key_dtypes:
            if tree.side.leaves[i].devices:
                arrays[i] = _compat.key_data(arrays[i])
        for program, members in self.batches:
            fenced = _compat.call_plainly(
                program, tree.side.wide, list(map(arrays.__getitem__, members))
            )
            for i, array in zip(members, fenced, strict=False):
                arrays[i] = array
        for i in self._others:
            if tree.kinds[i] is SLOT:
                leaves[i]._array = None
        for i, first in self._ties:
            arrays[i] = arrays[first]
        return arrays

    def count_moves(self, leaves: list[Any], arrays: list[Any], before: list[int]) -> None:
        global reallocated
        tree, tied, at = self._tree, {i for i, _ in self._ties}, 0
        for i in tree.side.held:
            if tree.kinds[i] is SPEC:
                continue
            leaf = tree.side.leaves[i]
            memory, at = before[at : at + len(leaf.devices)], at + len(leaf.devices)
            if tree.kinds[i] is ARRAY and _compat.memory_of(arrays[i]) != memory:
                reallocated += i not in tied and not leaf.empty
                leaves[i].delete()  # Some versions of JAX leave an array alive when they copy it.

    def compile(self, leaves: list[Any]) -> None:
        tree = self._tree
        with _compat.plain_context(tree.side.wide):
            for program, members in self.batches:
                program.lower([tree.plain(leaves, i) for i in members]).compile()


_fences: dict[tuple[Tree, Ties], Fence] = {}


def fence_for(tree: Tree, leaves: list[Any], ties: Ties) -> Fence:
    key = (tree, tuple(ties))
    fence = _fences.get(key)
    if fence is None:
        if len(_fences) >= 512:
            _fences.clear()
        fence = _fences[key] = Fence(tree, leaves, ties)
    return fence


def wrap(tree: Tree, arrays: list[Any], ties: Ties) -> list[Any]:
    """Turns what `Fence.consume` returned back into leaves."""
    if tree.key_dtypes:
        arrays = list(arrays)
        with _compat.plain_context():
            for i, dtype in tree.key_dtypes.items():
                if tree.side.leaves[i].devices:
                    arrays[i] = _compat.wrap_keys(arrays[i], dtype)
    for i, first in ties:
        arrays[i] = arrays[first]
    return arrays
