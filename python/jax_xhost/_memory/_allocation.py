"""Allocates arrays of zeros: the destinations that are given as specs, and temporaries."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_xhost._base import _compat
from jax_xhost._memory._programs import MAX_PROGRAMS, placement
from jax_xhost._tree import _placement
from jax_xhost._tree._leaf import Leaf
from jax_xhost._tree._trees import SPEC, ArrayType, Tree

# So many leaves of one type come from one program, and the rest from one each. A larger number
# saves calls for the largest trees, and leaves more single calls for the others.
_AT_ONCE = 16


class Allocator(NamedTuple):
    make: Callable[[], list[Any]]  # Gives an array for each member. Their types are never weak.
    members: list[int]


def allocators(tree: Tree) -> list[Allocator]:
    """For all of the tree's specs."""
    alike: dict[tuple[Leaf, Any], list[int]] = {}
    for i, kind in enumerate(tree.kinds):
        if kind is SPEC:
            alike.setdefault((tree.side.leaves[i], tree.types[i].sharding), []).append(i)
    found = []
    for (leaf, _), members in alike.items():
        spec = tree.types[members[0]]
        if not leaf.devices:
            found.append(Allocator(_elsewhere(leaf, spec, len(members)), members))
            continue
        whole = len(members) - len(members) % _AT_ONCE
        groups = [members[at : at + _AT_ONCE] for at in range(0, whole, _AT_ONCE)]
        groups += [[i] for i in members[whole:]]
        makers = {size: _zeros(leaf, spec, size) for size in set(map(len, groups))}
        found += [Allocator(makers[len(group)], group) for group in groups]
    return found


def run_allocators(tree: Tree) -> None:
    """Runs each of the tree's programs once, which compiles and loads it."""
    for make in dict.fromkeys(allocator.make for allocator in allocators(tree)):
        make()


def allocate_like(shard: Any, size: int) -> Any:
    """A flat array of the shard's dtype, on its device."""
    program = _zeros_program((size,), shard.dtype, shard.sharding, 1)
    return _compat.call_plainly(program, shard.dtype.itemsize >= 8)[0]


def _zeros(leaf: Leaf, spec: ArrayType, count: int) -> Callable[[], list[Any]]:
    program: Callable[[], list[Any]]
    if leaf.platform != "cpu" and not spec.sharding.is_fully_addressable:
        program = functools.partial(_zeros_shard_by_shard, leaf, spec, count)
    else:
        program = _zeros_program(leaf.shape, spec.dtype, placement(spec.sharding, leaf), count)
    return functools.partial(_compat.call_plainly, program, leaf.bits >= 64)


def _zeros_shard_by_shard(leaf: Leaf, spec: ArrayType, count: int) -> list[Any]:
    """A TPU slice halts unless its processes launch the programs that span them in one order. The
    worker that allocates for a receive without a template keeps no such order."""
    by_device = []
    for device in _compat.local_devices(spec.sharding):
        own = jax.sharding.make_single_device_sharding(
            device, memory_kind=spec.sharding.memory_kind
        )
        by_device.append(
            _zeros_program(leaf.shard_shape, spec.dtype, placement(own, leaf), count)()
        )
    return [
        jax.make_array_from_single_device_arrays(leaf.shape[: leaf.ndim], spec.sharding, [*shards])
        for shards in zip(*by_device, strict=True)
    ]


@functools.lru_cache(maxsize=MAX_PROGRAMS)
def _zeros_program(
    shape: tuple[int, ...], dtype: Any, where: Any, count: int
) -> Callable[[], list[Any]]:
    def jax_xhost_reserve() -> list[Any]:
        if _placement.is_key_dtype(dtype):
            return [_compat.wrap_keys(jnp.zeros(shape, jnp.uint32), dtype) for _ in range(count)]
        return [jnp.zeros(shape, dtype) for _ in range(count)]

    return jax.jit(jax_xhost_reserve, out_shardings=where)


def _elsewhere(leaf: Leaf, spec: ArrayType, count: int) -> Callable[[], list[Any]]:
    """For leaves of which this process holds no shard. Each must be an object of its own."""
    make = functools.partial(
        jax.make_array_from_single_device_arrays,
        leaf.shape[: leaf.ndim],
        spec.sharding,
        [],
        dtype=spec.dtype,
    )
    if not _placement.is_key_dtype(spec.dtype):
        first = _compat.call_plainly(make, leaf.bits >= 64)
        make = functools.partial(_compat.another_without_shards, first)
    return lambda: [make() for _ in range(count)]
