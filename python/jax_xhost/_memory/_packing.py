"""XLA programs that move one piece between a GPU shard and a flat temporary array.

They do what NCCL and plain copies cannot: gather at the call, add, reorder a layout, and address
parts of bytes. Page counts are padded to a power of two, so few programs are ever compiled.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_xhost._memory import _fence
from jax_xhost._tree._leaf import Leaf
from jax_xhost._tree._tiling import Ints


class Box(NamedTuple):
    """Part of a shard. With pages, it spans the shard along their axis."""

    start: tuple[int, ...]
    extents: tuple[int, ...]
    axis: int = 0
    pages: Ints | None = None

    def arguments(self) -> tuple[Any, Any, Any]:
        start = np.array(self.start, np.int64 if max(self.start, default=0) >> 31 else np.int32)
        if self.pages is None:
            return start, None, None
        pages = np.zeros(padded(len(self.pages)), np.int32)
        pages[: len(self.pages)] = self.pages
        return start, pages, np.int32(len(self.pages))

    def packed_size(self) -> int:
        if self.pages is None:
            return math.prod(self.extents)
        return math.prod(self.extents) // self.extents[self.axis] * padded(len(self.pages))


def padded(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def _to_work(x: jax.Array, add: bool) -> jax.Array:
    """The array in a type that XLA can index, and moves bit for bit."""
    bits = jax.dtypes.itemsize_bits(x.dtype)
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    if x.dtype == jnp.bool_ or (bits >= 8 and (add or not is_float)):
        return x
    if add:
        return x.astype(jnp.float32 if is_float else jnp.int8)
    raw = lax.bitcast_convert_type(x, jnp.dtype(f"uint{bits}"))
    return raw.astype(jnp.uint8) if bits < 8 else raw


def _from_work(x: jax.Array, dtype: Any, add: bool) -> jax.Array:
    if x.dtype == dtype or add:
        return x.astype(dtype)
    return lax.bitcast_convert_type(x.astype(f"uint{jax.dtypes.itemsize_bits(dtype)}"), dtype)


def _rows(extents: tuple[int, ...], axis: int, pages: jax.Array, count: jax.Array) -> jax.Array:
    """Where each packed row lies in the box. The padding's rows come last, and lie outside it."""
    packed = jnp.arange(math.prod(extents[:axis]) * len(pages), dtype=jnp.int32)
    outer = jnp.minimum(lax.div(packed, count), math.prod(extents[:axis]))
    return outer * extents[axis] + pages[lax.rem(packed, count)]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _pack(
    shard: Any, extents: tuple[int, ...], axis: int, start: Any, pages: Any, count: Any
) -> Any:
    box = lax.dynamic_slice(_to_work(shard, False), list(start), extents)
    if pages is not None:
        rows = box.reshape(-1, math.prod(extents[axis + 1 :]))
        box = rows.at[_rows(extents, axis, pages, count)].get(mode="clip")
    return _from_work(box.reshape(-1), shard.dtype, False)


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
    box = lax.dynamic_slice(work, list(start), extents)
    if pages is None:
        box = box + values.reshape(extents) if add else values.reshape(extents)
    else:
        inner = math.prod(extents[axis + 1 :])
        rows = box.reshape(-1, inner).at[_rows(extents, axis, pages, count)]
        box = (rows.add if add else rows.set)(values.reshape(-1, inner), mode="drop").reshape(
            extents
        )
    return _from_work(lax.dynamic_update_slice(work, box, list(start)), shard.dtype, add)


@functools.lru_cache(maxsize=256)
def _unpacker(where: Any) -> Any:
    return jax.jit(_unpack, static_argnums=(2, 3, 4), donate_argnums=0, out_shardings=where)


def pack(shard: Any, box: Box) -> Any:
    return _pack(shard, box.extents, box.axis, *box.arguments())


def unpack(shard: Any, leaf: Leaf, packed: Any, box: Box, add: bool) -> Any:
    """Consumes the shard; the result has its memory."""
    program = _unpacker(_fence.placement(shard.sharding, leaf))
    return program(shard, packed, box.extents, box.axis, add, *box.arguments())


@functools.partial(jax.jit, static_argnums=2)
def _take(shard: Any, pages: Any, axis: int) -> Any:
    return _from_work(
        jnp.take(_to_work(shard, False), pages, axis, mode="clip"), shard.dtype, False
    )


def take(shard: Any, pages: Ints, axis: int) -> Any:
    """A copy of these pages of the shard, followed by padding."""
    return _take(shard, Box((), (), axis, pages).arguments()[1], axis)
