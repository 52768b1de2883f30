"""Makes destinations safe to write: arrays that nobody else holds, and that no earlier work reads.

A fence is a jitted identity that donates its argument. XLA orders it behind the argument's readers
and gives the result the same memory, unless NumPy or another transfer can see that: then it copies.
On an accelerator it also waits for all that is in the device's queue. On CPU it does not.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_xhost._base import _compat
from jax_xhost._memory._aliasing import Ties
from jax_xhost._memory._allocation import allocators
from jax_xhost._memory._held import Held
from jax_xhost._memory._programs import MAX_PROGRAMS, in_batches, placement
from jax_xhost._tree._trees import ARRAY, SLOT, SPEC, Tree

reallocated = 0


def _placement_of(tree: Tree, i: int) -> Any:
    return placement(tree.types[i].sharding, tree.side.leaves[i])


@functools.lru_cache(maxsize=MAX_PROGRAMS)
def _fence_program(where: Any, types: tuple[str, ...]) -> Any:
    def jax_xhost_fence(arrays: list[jax.Array]) -> list[jax.Array]:
        return arrays

    return jax.jit(jax_xhost_fence, donate_argnums=0, out_shardings=where)


@functools.lru_cache(maxsize=MAX_PROGRAMS)
def _copy_program(where: Any, types: tuple[str, ...]) -> Any:
    def jax_xhost_copy(arrays: list[jax.Array]) -> list[jax.Array]:
        return list(map(jnp.copy, arrays))

    return jax.jit(jax_xhost_copy, out_shardings=where)


def copies(tree: Tree, leaves: list[Any]) -> list[Any]:
    """Plain copies of the leaves that are held, laid out as they are. It waits for nothing."""
    arrays: list[Any] = [None] * len(leaves)
    for program, members in _copy_programs(tree):
        originals = [tree.plain(leaves, i) for i in members]
        made = _compat.call_plainly(program, tree.side.wide, originals)
        for i, array in zip(members, made, strict=True):
            arrays[i] = array
    return arrays


class _Batch(NamedTuple):
    """Leaves that go through one program together."""

    program: Any
    members: list[int]


@functools.lru_cache(maxsize=MAX_PROGRAMS)
def _copy_programs(tree: Tree) -> list[_Batch]:
    return _programs_for(tree, tree.side.held, _copy_program)


def _programs_for(
    tree: Tree, members: Iterable[int], make: Callable[[Any, tuple[str, ...]], Any]
) -> list[_Batch]:
    def type_of(i: int) -> str:
        return tree.side.leaves[i].type_text

    groups: dict[Any, list[int]] = {}
    for i in members:
        groups.setdefault(_placement_of(tree, i), []).append(i)
    return [
        _Batch(make(where, tuple(map(type_of, batch))), batch)
        for where, alike in groups.items()
        for batch in in_batches(alike, type_of)
    ]


class Fence:
    """Turns the leaves of one tree into plain arrays that are safe to write, and back again."""

    def __init__(self, tree: Tree, ties: Ties = (), commits: bool = True) -> None:
        """Unless it `commits`, an array that was uncommitted is handed back so."""
        tied, held = {i for i, _ in ties}, tree.side.held
        self._tree, self._ties = tree, ties
        fenced = [i for i in held if tree.kinds[i] is ARRAY and i not in tied]
        self._batches = _programs_for(tree, fenced, _fence_program)
        self._slots = [i for i, kind in enumerate(tree.kinds) if kind is SLOT]
        self._allocators = allocators(tree)
        self._held_keys = [i for i in held if i in tree.key_dtypes and i not in tied]
        self._on_cpu = tree.side.platform == "cpu"
        # Once these leaves are ready, all are: the results of one program are ready together.
        self.awaited = [batch.members[0] for batch in self._batches]
        others = self._slots + [allocator.members[0] for allocator in self._allocators]
        self.awaited += [i for i in others if tree.side.leaves[i].devices]
        # Our programs give committed arrays, and may lose a weak type.
        self._labels = {
            i: (own.weak_type, own.committed or commits)
            for i, own in tree.types.items()
            if (own.weak_type or not own.committed) and i not in tied
        }

    def consume(self, held: Held) -> tuple[list[Any], list[int] | None]:
        """Fences the leaves, and waits for nothing.

        Returns:
            An array for each leaf, a plain one where it is held; and their shards' addresses, or
            None if asking for those might wait. Then call `addresses` when the arrays are ready.
        """
        if not self._on_cpu:
            arrays = self._launch(held.leaves)
            return arrays, self.addresses(held, arrays)
        arrays = _compat.call_out_of_turn(self._launch, held.leaves)
        if all(map(_compat.is_ready, map(arrays.__getitem__, self.awaited))):
            return arrays, self.addresses(held, arrays)
        self._delete_originals(held)
        return arrays, None

    def addresses(self, held: Held, arrays: list[Any]) -> list[int]:
        """Of the shards of what `consume` returned. It counts those that have moved."""
        tree = self._tree
        own = arrays if tree.all_held else list(map(arrays.__getitem__, tree.side.held))
        addresses = list(map(tree.address, tree.shards_of(own)))
        if addresses != held.addresses and self._batches:
            self._count_moves(held, arrays)
        return addresses

    def _delete_originals(self, held: Held) -> None:
        """Some versions of JAX leave an array alive when they copy it instead of donating it."""
        for batch in self._batches:
            for leaf in map(held.leaves.__getitem__, batch.members):
                if not leaf.is_deleted():
                    leaf.delete()

    def _launch(self, leaves: list[Any]) -> list[Any]:
        tree, arrays = self._tree, leaves.copy()
        # Allocating can fail, so it comes before anything is consumed.
        for allocate, members in self._allocators:
            for i, array in zip(members, allocate(), strict=False):
                arrays[i] = array
        for i in self._slots:
            arrays[i] = leaves[i]._array
        for i in self._held_keys:
            arrays[i] = _compat.key_data(arrays[i])
        for program, members in self._batches:
            operands = list(map(arrays.__getitem__, members))
            fenced = _compat.call_plainly(program, tree.side.wide, operands)
            for i, array in zip(members, fenced, strict=False):
                arrays[i] = array
        for i in self._slots:
            leaves[i]._array = None
        for i, first in self._ties:
            arrays[i] = arrays[first]
        return arrays

    def restore(self, arrays: list[Any]) -> list[Any]:
        """Turns what `consume` returned back into leaves."""
        if self._labels or self._held_keys:
            arrays = arrays.copy()
            for i, (weak_type, committed) in self._labels.items():
                arrays[i] = _compat.relabelled(arrays[i], weak_type, committed)
            with _compat.plain_context():
                for i in self._held_keys:
                    arrays[i] = _compat.wrap_keys(arrays[i], self._tree.key_dtypes[i])
        for i, first in self._ties:
            arrays[i] = arrays[first]
        return arrays

    def compile(self, leaves: list[Any]) -> None:
        """Compiles its programs for these leaves, and consumes nothing."""
        tree = self._tree
        with _compat.plain_context(tree.side.wide):
            for program, members in self._batches:
                program.lower([tree.plain(leaves, i) for i in members]).compile()

    def _count_moves(self, held: Held, arrays: list[Any]) -> None:
        """Counts the destinations that XLA copied instead of donating."""
        global reallocated
        tree, tied, at = self._tree, {i for i, _ in self._ties}, 0
        for i in tree.side.held:
            if tree.kinds[i] is SPEC:
                continue
            leaf = tree.side.leaves[i]
            before, at = held.addresses[at : at + len(leaf.devices)], at + len(leaf.devices)
            # Nothing else can see an array that is still being computed, so XLA does donate that.
            known = tree.kinds[i] is ARRAY and held.unknown.isdisjoint(before)
            if known and tree.memory_of(arrays[i]) != before:
                reallocated += i not in tied and not leaf.empty
        self._delete_originals(held)
