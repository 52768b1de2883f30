"""Boxes of a shard, and how an XLA program reads or writes one.

These operations do what NCCL and the core cannot: gather pages, add, reorder a layout, and address
parts of bytes. `_packing` makes programs of them. Page counts are padded to a power of two, so that
few programs are ever compiled.

A GPU's compiler can only slice and update a shard that is in host memory. It would run any other
operation on the host, or refuse it. So such a shard is visited row by row.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_xhost._tree._tiling import Ints


class Form(NamedTuple):
    """What a program must know of a box when it is compiled."""

    extents: tuple[int, ...]
    axis: int
    pages: int  # With their padding. 0 if the box has none.
    whole: bool  # Whether the box is all of its shard.


class Position(NamedTuple):
    """What a program is told of a box when it runs."""

    start: Any
    pages: Any = None  # With their padding.
    count: Any = None  # Without it.


class Box(NamedTuple):
    """Part of a shard. With pages, its extent along their axis is 1."""

    start: tuple[int, ...]
    extents: tuple[int, ...]
    axis: int = 0
    pages: Ints | None = None

    def size(self) -> int:
        return math.prod(self.extents) * (1 if self.pages is None else len(self.pages))

    def packed_size(self) -> int:
        """The length of its flat array, in which padding follows the elements."""
        return math.prod(self.extents) * (1 if self.pages is None else _padded(len(self.pages)))

    def is_all_of(self, shape: tuple[int, ...]) -> bool:
        return self.pages is None and self.extents == shape

    def form(self, shape: tuple[int, ...]) -> Form:
        if self.pages is None:
            return Form(self.extents, 0, 0, self.is_all_of(shape))
        return Form(self.extents, self.axis, _padded(len(self.pages)), False)

    def position(self, shape: tuple[int, ...], index_type: type) -> Position | None:
        if self.is_all_of(shape):
            return None
        start: Any = np.array(self.start, index_type)
        if self.pages is None:
            return Position(start)
        pages: Any = np.zeros(_padded(len(self.pages)), index_type)
        pages[: len(self.pages)] = self.pages
        return Position(start, pages, index_type(len(self.pages)))


def _padded(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def read(shard: Any, form: Form, at: Any, on_host: bool) -> Any:
    """The box's elements in row-major order, as a flat array in the device's own memory."""
    work, on_host = _to_work(shard, False, on_host)
    if form.whole:
        box = _to_device(work)
    elif not form.pages:
        box = _slice(work, at.start, form.extents)
    elif on_host:
        corners = _corners(work, form, at)
        box = lax.map(lambda corner: _slice(work, corner, _row_shape(form)), corners)
    else:
        numbers = lax.GatherDimensionNumbers(*_row_dimensions(form))
        box = lax.gather(work, _corners(work, form, at), numbers, _row_shape(form), mode="clip")
    return narrowed(box.reshape(-1), shard.dtype, False)


def write(shard: Any, form: Form, at: Any, packed: Any, add: bool, on_host: bool) -> Any:
    """The shard after `packed`, an array like those of `read`, is put or added into the box."""
    values = widened(packed, add)
    if form.whole and not add:
        return narrowed(values.reshape(form.extents), shard.dtype, add)
    work, on_host = _to_work(shard, add, on_host)
    if form.whole:
        work = _to_device(work) + values.reshape(form.extents)
    elif not form.pages:
        work = _update(work, at.start, values.reshape(form.extents), add)
    elif on_host or (add and shard.dtype == jnp.complex128):
        # On a GPU, JAX adds scattered complex128 by splitting the whole shard into its two parts.
        corners, rows = _corners(work, form, at), values.reshape(-1, *_row_shape(form))
        count = at.count * math.prod(form.extents[: form.axis])
        work = lax.fori_loop(0, count, lambda i, x: _update(x, corners[i], rows[i], add), work)
    else:
        numbers = lax.ScatterDimensionNumbers(*_row_dimensions(form))
        rows = values.reshape(-1, *form.extents[form.axis + 1 :])
        scatter = lax.scatter_add if add else lax.scatter
        work = scatter(work, _corners(work, form, at), rows, numbers, mode="drop")
    return narrowed(work, shard.dtype, add)


def copy(shard: Any, form: Form, at: Any, on_host: bool) -> Any:
    """All of the shard, or some of its pages and their padding, with the shard's dimensions."""
    if form.whole:
        return jnp.copy(shard)
    work, on_host = _to_work(shard, False, on_host)
    if on_host:

        def page(number: Any) -> Any:
            corner = at.start.at[form.axis].set(number)
            return _slice(work, corner, form.extents).squeeze(form.axis)

        pages = jnp.moveaxis(lax.map(page, at.pages), 0, form.axis)
    else:
        pages = jnp.take(work, at.pages, form.axis, mode="clip")
    return narrowed(pages, shard.dtype, False)


def _is_narrow(dtype: Any) -> bool:
    """Whether several elements share a byte."""
    return bool(dtype != jnp.bool_ and jax.dtypes.itemsize_bits(dtype) <= 4)


def _to_work(shard: Any, add: bool, on_host: bool) -> tuple[Any, bool]:
    """The shard in a type that XLA can index, and whether that is still in host memory."""
    if _is_narrow(shard.dtype):
        return widened(_to_device(shard), add), False
    return shard, on_host


def widened(x: Any, add: bool) -> Any:
    """With a byte or more for each element. Unless it is to be added to, the bits stay the same."""
    if not _is_narrow(x.dtype):
        return x
    if add:
        return x.astype(jnp.float32 if jnp.issubdtype(x.dtype, jnp.floating) else jnp.int8)
    bits = jax.dtypes.itemsize_bits(x.dtype)
    return lax.bitcast_convert_type(x, jnp.dtype(f"uint{bits}")).astype(jnp.uint8)


def narrowed(x: Any, dtype: Any, add: bool) -> Any:
    if x.dtype == dtype or add:
        return x.astype(dtype)
    return lax.bitcast_convert_type(x.astype(f"uint{jax.dtypes.itemsize_bits(dtype)}"), dtype)


def _to_device(x: Any) -> Any:
    return jax.device_put(x, jax.memory.Space.Device)


def _indices(corner: Any) -> list[Any]:
    return [lax.index_in_dim(corner, dim, keepdims=False) for dim in range(len(corner))]


def _slice(shard: Any, corner: Any, extents: tuple[int, ...]) -> Any:
    box = lax.dynamic_slice(shard, _indices(corner), extents, allow_negative_indices=False)
    return _to_device(box)


def _update(shard: Any, corner: Any, box: Any, add: bool) -> Any:
    if add:
        box += _slice(shard, corner, box.shape)
    return lax.dynamic_update_slice(shard, box, _indices(corner), allow_negative_indices=False)


# A row is the part of a page that lies after the pages' axis.


def _row_shape(form: Form) -> tuple[int, ...]:
    return (1,) * (form.axis + 1) + form.extents[form.axis + 1 :]


def _row_dimensions(form: Form) -> tuple[tuple[int, ...], ...]:
    """The dimension numbers of a gather or scatter of rows."""
    rank, axis = len(form.extents), form.axis
    return tuple(range(1, rank - axis)), tuple(range(axis + 1)), tuple(range(rank))


def _corners(shard: Any, form: Form, at: Position) -> Any:
    """Where each packed row begins in the shard. The padding's rows come last, and lie outside."""
    outer_shape = form.extents[: form.axis]
    rows = jnp.arange(math.prod(outer_shape) * form.pages, dtype=at.count.dtype)
    outer, page = jnp.divmod(rows, at.count)
    page = jnp.where(outer < math.prod(outer_shape), at.pages[page], shard.shape[form.axis])
    columns = [*jnp.unravel_index(outer, outer_shape), page]
    columns += [jnp.zeros_like(page)] * (len(form.extents) - len(columns))
    return at.start[None] + jnp.stack([x.astype(rows.dtype) for x in columns], axis=1)
