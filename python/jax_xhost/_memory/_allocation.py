"""Allocates arrays of zeros: the destinations that are given as specs, and temporaries.

One program makes many arrays, since XLA blocks a thread that queues a device's 33rd program.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_xhost._base import _compat
from jax_xhost._memory._programs import MAX_PROGRAMS, in_batches, placement
from jax_xhost._tree import _placement
from jax_xhost._tree._leaf import Leaf
from jax_xhost._tree._trees import SPEC, ArrayType, Tree

# What one program allocates on a device. `warm_up` runs each, and so needs this much free memory.
_MAX_BYTES = 1 << 30


class Allocator(NamedTuple):
    make: Callable[[], list[Any]]  # Gives an array for each member. Their types are never weak.
    members: list[int]


class _Zeros(NamedTuple):
    """One array that a program makes."""

    shape: tuple[int, ...]  # As stored, so with the trailing dimensions of PRNG keys.
    dtype: Any
    where: Any  # For `out_shardings`.


def allocators(tree: Tree) -> list[Allocator]:
    """For all of the tree's specs."""
    leaves, found = tree.side.leaves, []
    by_sharding: dict[Any, list[int]] = {}
    for i, kind in enumerate(tree.kinds):
        if kind is SPEC:
            by_sharding.setdefault(tree.types[i].sharding, []).append(i)
    for members in by_sharding.values():
        if leaves[members[0]].devices:
            for batch in in_batches(members, lambda i: leaves[i].type_text):
                found += [Allocator(_here(tree, part), part) for part in _split(batch, leaves)]
        else:
            found.append(Allocator(_elsewhere(tree, members), members))
    return found


def _split(members: list[int], leaves: Sequence[Leaf]) -> list[list[int]]:
    """Into parts that take at most `_MAX_BYTES` on a device, or have one leaf."""
    parts: list[list[int]] = []
    room = -1
    for i in members:
        size = math.prod(leaves[i].shard_shape) * leaves[i].bits // 8
        if size > room:
            parts.append([])
            room = _MAX_BYTES
        parts[-1].append(i)
        room -= size
    return parts


def run_allocators(tree: Tree) -> None:
    """Runs the tree's programs and drops what they make, which compiles and loads them."""
    for allocator in allocators(tree):
        jax.block_until_ready(allocator.make())  # So that each is freed before the next is made.


def allocate_like(shard: Any, size: int) -> Any:
    """A flat array of the shard's dtype, on its device."""
    program = _zeros_program((_Zeros((size,), shard.dtype, shard.sharding),))
    return _compat.call_plainly(program, shard.dtype.itemsize >= 8)[0]


def _here(tree: Tree, members: list[int]) -> Callable[[], list[Any]]:
    """For leaves with one sharding, of which this process holds shards."""
    specs = [(tree.side.leaves[i], tree.types[i]) for i in members]
    sharding = tree.types[members[0]].sharding
    program: Callable[[], list[Any]]
    if tree.side.leaves[members[0]].platform != "cpu" and not sharding.is_fully_addressable:
        program = functools.partial(_shard_by_shard, specs, sharding)
    else:
        wanted = (_Zeros(x.shape, spec.dtype, placement(sharding, x)) for x, spec in specs)
        program = _zeros_program(tuple(wanted))
    return functools.partial(_compat.call_plainly, program, tree.side.wide)


def _shard_by_shard(specs: list[tuple[Leaf, ArrayType]], sharding: Any) -> list[Any]:
    """A TPU slice halts unless its processes launch the programs that span them in one order. The
    worker that allocates for a receive without a template keeps no such order."""
    by_device = []
    for device in _compat.local_devices(sharding):
        own = jax.sharding.make_single_device_sharding(device, memory_kind=sharding.memory_kind)
        wanted = (_Zeros(x.shard_shape, spec.dtype, placement(own, x)) for x, spec in specs)
        by_device.append(_zeros_program(tuple(wanted))())
    return [
        jax.make_array_from_single_device_arrays(leaf.shape[: leaf.ndim], sharding, shards)
        for (leaf, _), *shards in zip(specs, *by_device, strict=True)
    ]


@functools.lru_cache(maxsize=MAX_PROGRAMS)
def _zeros_program(wanted: tuple[_Zeros, ...]) -> Callable[[], list[Any]]:
    def zeros(shape: tuple[int, ...], dtype: Any) -> Any:
        if _placement.is_key_dtype(dtype):
            return _compat.wrap_keys(jnp.zeros(shape, jnp.uint32), dtype)
        return jnp.zeros(shape, dtype)

    def jax_xhost_reserve() -> list[Any]:
        return [zeros(each.shape, each.dtype) for each in wanted]

    return jax.jit(jax_xhost_reserve, out_shardings=[each.where for each in wanted])


def _elsewhere(tree: Tree, members: list[int]) -> Callable[[], list[Any]]:
    """For leaves with one sharding, of which this process holds no shard.

    Each must be an object of its own, or they would count as tied when they are passed again.
    """
    specs = {tree.side.leaves[i]: tree.types[i] for i in members}
    makers = {leaf: _maker_without_shards(leaf, spec) for leaf, spec in specs.items()}
    in_order = [makers[tree.side.leaves[i]] for i in members]
    return lambda: [make() for make in in_order]


def _maker_without_shards(leaf: Leaf, spec: ArrayType) -> Callable[[], Any]:
    shape, assemble = leaf.shape[: leaf.ndim], jax.make_array_from_single_device_arrays
    make = functools.partial(assemble, shape, spec.sharding, [], dtype=spec.dtype)
    if _placement.is_key_dtype(spec.dtype):
        return make
    first = _compat.call_plainly(make, leaf.bits >= 64)
    return functools.partial(_compat.another_without_shards, first)
