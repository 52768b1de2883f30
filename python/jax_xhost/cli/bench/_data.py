"""Where a case's arrays live, what they hold, and how many elements arrived wrong."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jax_xhost.cli.bench._cases import DTYPE, Case, Shape

Leaves = list[jax.Array]
Side = Literal["source", "destination"]
# `sources`, or a cache of it.
Sources = Callable[[Case, int], Leaves]

TIMED_SEED, CHECKED_SEED = 1, 2


def on_device(process: int, slot: int = 0) -> Sharding:
    device = jax.local_devices(process_index=process)[slot]
    sharding: Sharding = jax.sharding.make_single_device_sharding(device)
    return sharding


def placement(case: Case, process: int, side: Side) -> Sharding:
    if case.kind != "reshard":
        return on_device(process)
    mesh = Mesh(np.array(jax.local_devices(process_index=process)[:2]), ("x",))
    return NamedSharding(mesh, PartitionSpec("x") if side == "source" else PartitionSpec(None, "x"))


def elsewhere(shapes: Sequence[Shape], sharding: Sharding, dtype: Any = DTYPE) -> Leaves:
    """This process's handles on arrays that another process holds."""
    return [
        jax.make_array_from_single_device_arrays(shape, sharding, [], dtype=dtype)
        for shape in shapes
    ]


def sources(case: Case, seed: int) -> Leaves:
    """Arrays in memory of XLA's own, which differ from element to element and from seed to seed."""
    fill = _filler(placement(case, jax.process_index(), "source"))
    return ready([fill(shape, _offset(seed, i)) for i, shape in enumerate(case.shapes)])


def destinations(case: Case) -> Leaves:
    return blank(case.shapes, placement(case, jax.process_index(), "destination"))


def blank(shapes: Sequence[Shape], sharding: Sharding) -> Leaves:
    """Arrays of zeros. The value is an argument, so every page has really been written."""
    full = _full(sharding)
    return ready([full(shape, np.uint32(0)) for shape in shapes])


def wrong_elements(case: Case, received: Leaves, seed: int) -> int:
    """Compares what arrived in `destinations(case)` with `sources(case, seed)`."""
    if case.kind in ("pages", "page"):
        return int(_wrong_in_pool(received[0], _offset(seed, 0), *case.page_indices()))
    wrong = 0
    for i, (shape, leaf) in enumerate(zip(case.shapes, received, strict=True)):
        if leaf.shape != shape:
            wrong += math.prod(shape)
            continue
        for shard in leaf.addressable_shards:
            corner = [np.uint32(part.start or 0) for part in shard.index]
            wrong += int(_wrong_in_shard(shard.data, shape, corner, _offset(seed, i)))
    return wrong


def ready(leaves: Leaves) -> Leaves:
    for leaf in leaves:
        leaf.block_until_ready()
    return leaves


def _offset(seed: int, leaf: int) -> np.uint32:
    return np.uint32(seed * 1_000_003 + leaf)


def _pattern(shape: Shape, offset: Any, block: Shape, corner: Sequence[Any]) -> jax.Array:
    """The `block` that starts at `corner`, of an array of `shape`."""
    position = jnp.zeros(block, DTYPE)
    for axis, (length, start) in enumerate(zip(shape, corner, strict=True)):
        position *= np.uint32(length % 2**32)
        position += jax.lax.broadcasted_iota(DTYPE, block, axis) + start
    values: jax.Array = position * np.uint32(2654435761) + offset
    return values


def _whole_pattern(shape: Shape, offset: Any) -> jax.Array:
    return _pattern(shape, offset, shape, [0] * len(shape))


@functools.cache
def _filler(sharding: Sharding) -> Any:
    return jax.jit(_whole_pattern, static_argnums=0, out_shardings=sharding)


@functools.cache
def _full(sharding: Sharding) -> Any:
    return jax.jit(jnp.full, static_argnums=0, out_shardings=sharding)


@functools.partial(jax.jit, static_argnums=1)
def _wrong_in_shard(shard: jax.Array, shape: Shape, corner: list[Any], offset: Any) -> jax.Array:
    return jnp.sum(shard != _pattern(shape, offset, shard.shape, corner), dtype=DTYPE)


@jax.jit
def _wrong_in_pool(pool: jax.Array, offset: Any, read: Any, written: Any) -> jax.Array:
    expected = jnp.zeros_like(pool).at[written].set(_whole_pattern(pool.shape, offset)[read])
    return jnp.sum(pool != expected, dtype=DTYPE)
