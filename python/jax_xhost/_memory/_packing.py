"""XLA programs that move a box between a shard and a flat temporary array.

They do what NCCL and the core cannot: gather at the call, add, reorder a layout, and address
parts of bytes. Page counts are padded to a power of two, so few programs are ever compiled.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_xhost._base import _compat
from jax_xhost._memory import _fence
from jax_xhost._tree._leaf import Leaf
from jax_xhost._tree._tiling import Ints

# XLA's CPU backend widens these floats even to move them, which alters NaNs, and takes a copy of
# the whole shard for each box. So programs that do no arithmetic are compiled without those passes.
_FLOAT8 = ["e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"]
_WIDENING = ["float-normalization-bf16", *(f"float-normalization-f8{name}" for name in _FLOAT8)]
_MOVES_ONLY = {"xla_disable_hlo_passes": ",".join(_WIDENING)}


class Box(NamedTuple):
    """Part of a shard. With pages, its extent along their axis is 1."""

    start: tuple[int, ...]
    extents: tuple[int, ...]
    axis: int = 0
    pages: Ints | None = None

    def arguments(self, index_type: type = np.int32) -> tuple[Any, Any, Any]:
        start: Any = np.array(self.start, index_type)
        if self.pages is None:
            return start, None, None
        pages: Any = np.zeros(padded(len(self.pages)), index_type)
        pages[: len(self.pages)] = self.pages
        return start, pages, index_type(len(self.pages))

    def size(self) -> int:
        return math.prod(self.extents) * (1 if self.pages is None else len(self.pages))

    def packed_size(self) -> int:
        return math.prod(self.extents) * (1 if self.pages is None else padded(len(self.pages)))


def padded(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


@contextlib.contextmanager
def _indexing(shard: Any, box: Box) -> Iterator[tuple[Any, Any, Any]]:
    """Yields the box's arguments, under the settings that a program on this shard needs.

    With 64-bit types off, JAX would silently narrow a position past 2**31, or the shard's values.
    """
    huge = max(shard.size, box.packed_size()) >= 2**31
    with _compat.plain_context(wide=huge or shard.dtype.itemsize >= 8):
        yield box.arguments(np.int64 if huge else np.int32)


def _to_work(x: jax.Array, add: bool) -> jax.Array:
    """The array in a type that XLA can index, and moves bit for bit."""
    bits = jax.dtypes.itemsize_bits(x.dtype)
    if x.dtype == jnp.bool_ or bits >= 8:
        return x
    if add:
        return x.astype(jnp.float32 if jnp.issubdtype(x.dtype, jnp.floating) else jnp.int8)
    return lax.bitcast_convert_type(x, jnp.dtype(f"uint{bits}")).astype(jnp.uint8)


def _from_work(x: jax.Array, dtype: Any, add: bool) -> jax.Array:
    if x.dtype == dtype or add:
        return x.astype(dtype)
    return lax.bitcast_convert_type(x.astype(f"uint{jax.dtypes.itemsize_bits(dtype)}"), dtype)


def _beside(shard: Any, x: Any) -> Any:
    """In the shard's kind of memory."""
    space = jax.typeof(shard).memory_space
    return x if space == jax.typeof(x).memory_space else jax.device_put(x, space)


def _corners(
    shard: Any, extents: tuple[int, ...], axis: int, start: Any, pages: Any, count: Any
) -> Any:
    """Where each packed row begins in the shard. The padding's rows come last, and lie outside."""
    outer, page = jnp.divmod(jnp.arange(math.prod(extents[:axis]) * len(pages)), count)
    page = jnp.where(outer < math.prod(extents[:axis]), pages[page], shard.shape[axis])
    columns = [*jnp.unravel_index(outer, extents[:axis]), page]
    columns += [jnp.zeros_like(page)] * (len(extents) - len(columns))
    return _beside(shard, start + jnp.stack(columns, axis=1).astype(start.dtype))


def _dimensions(rank: int, axis: int) -> tuple[tuple[int, ...], ...]:
    """Of a gather or scatter of rows that begin after the axis."""
    return tuple(range(1, rank - axis)), tuple(range(axis + 1)), tuple(range(rank))


@functools.partial(jax.jit, static_argnums=(1, 2), compiler_options=_MOVES_ONLY)
def _pack(
    shard: Any, extents: tuple[int, ...], axis: int, start: Any, pages: Any, count: Any
) -> Any:
    work = _to_work(shard, False)
    if pages is None:
        box = lax.dynamic_slice(work, list(start), extents)
    else:
        corners = _corners(shard, extents, axis, start, pages, count)
        numbers = lax.GatherDimensionNumbers(*_dimensions(shard.ndim, axis))
        row = (1,) * (axis + 1) + extents[axis + 1 :]
        box = lax.gather(work, corners, numbers, row, mode="clip")
    return _from_work(jax.device_put(box, jax.memory.Space.Device).reshape(-1), shard.dtype, False)


def _unpack(
    shard: Any,
    packed: Any,
    extents: tuple[int, ...],
    axis: int,
    add: bool,
    start: Any,
    pages: Any,
    count: Any,
) -> Any:
    work, values = _to_work(shard, add), _to_work(packed, add)
    if pages is None:
        box = _beside(shard, values.reshape(extents))
        if add:
            box += lax.dynamic_slice(work, list(start), extents)
        work = lax.dynamic_update_slice(work, box, list(start))
    else:
        corners = _corners(shard, extents, axis, start, pages, count)
        numbers = lax.ScatterDimensionNumbers(*_dimensions(shard.ndim, axis))
        rows = _beside(shard, values.reshape(-1, *extents[axis + 1 :]))
        work = (lax.scatter_add if add else lax.scatter)(work, corners, rows, numbers, mode="drop")
    return _from_work(work, shard.dtype, add)


@functools.lru_cache(maxsize=256)
def _unpacker(where: Any, add: bool) -> Any:
    return jax.jit(
        _unpack,
        static_argnums=(2, 3, 4),
        donate_argnums=0,
        out_shardings=where,
        compiler_options=None if add else _MOVES_ONLY,
    )


def pack(shard: Any, box: Box) -> Any:
    with _indexing(shard, box) as arguments:
        return _pack(shard, box.extents, box.axis, *arguments)


def unpack(shard: Any, leaf: Leaf, packed: Any, box: Box, add: bool) -> Any:
    """Consumes the shard; the result has its memory."""
    program = _unpacker(_fence.placement(shard.sharding, leaf), add)
    with _indexing(shard, box) as arguments:
        return program(shard, packed, box.extents, box.axis, add, *arguments)


@functools.partial(jax.jit, static_argnums=2, compiler_options=_MOVES_ONLY)
def _take(shard: Any, pages: Any, axis: int) -> Any:
    taken = jnp.take(_to_work(shard, False), _beside(shard, pages), axis, mode="clip")
    return _from_work(taken, shard.dtype, False)


def take(shard: Any, pages: Ints, axis: int) -> Any:
    """A copy of these pages of the shard, followed by padding."""
    with _indexing(shard, Box((), (), axis, pages)) as (_, padded_pages, _):
        return _take(shard, padded_pages, axis)
