"""Turns overlaps into the pieces of one leaf: boxes of elements, from one shard to another."""

import dataclasses
import functools
import math
from typing import NamedTuple, TypeAlias

import numpy as np

from jax_xhost._base._abi import INDEX_MASK, PROCESS_SHIFT
from jax_xhost._plan._overlaps import Overlaps, find_overlaps
from jax_xhost._tree._leaf import Leaf
from jax_xhost._tree._tiling import Ints, Place

# The columns of a piece, as in plugin/bindings/program.h. Its extents follow. A buffer is a place
# among the leaf's local shards, or -1. A piece with an origin copies on what that piece receives,
# so its source buffer is a destination shard.
SRC_DEVICE, DST_DEVICE, SRC_BUFFER, DST_BUFFER, ORIGIN, SRC_OFFSET, DST_OFFSET, SELECTION = range(8)
EXTENTS = 8

# Which of a call's pages a piece carries: None for all, else those that go from one shard along
# the axis to another, as (length of a source shard, its number, the same for the destination).
Selector: TypeAlias = tuple[int, int, int, int] | None


@dataclasses.dataclass(frozen=True, eq=False)
class Pieces:
    rows: Ints
    selectors: list[Selector]


def strides_of(leaf: Leaf) -> list[int]:
    """Of a shard, in elements."""
    order = leaf.order or range(len(leaf.shape))
    strides = [0] * len(order)
    for place, dim in enumerate(order):
        strides[dim] = math.prod(leaf.shard_shape[minor] for minor in order[place + 1 :])
    return strides


def is_split(src: Leaf, dst: Leaf, axis: int | None) -> bool:
    return axis is not None and (src.tiling.grid[axis] > 1 or dst.tiling.grid[axis] > 1)


def _buffers(devices: Ints, local: tuple[int, ...], rank: int) -> Ints:
    buffers = np.full(len(devices), -1)
    if local:
        places = np.full(max(local) + 1, -1)
        places[list(local)] = range(len(local))
        ours = devices >> PROCESS_SHIFT == rank
        buffers[ours] = places[devices[ours] & INDEX_MASK]
    return buffers


def overlaps_of(src: Leaf, dst: Leaf, here: Place, axis: int | None) -> Overlaps:
    return find_overlaps(src.tiling, dst.tiling, here, axis if is_split(src, dst, axis) else None)


class _Outline(NamedTuple):
    """Pieces of any shape: lengths count cells of the coarsest grid that refines both tilings."""

    cells: Ints
    rows: Ints
    src_start: Ints
    dst_start: Ints
    shard_pairs: list[list[int]]  # Along the paged axis, for each value of SELECTION.


@functools.lru_cache(maxsize=1024)
def _outline(
    overlaps: Overlaps,
    rank: int,
    salt: int,
    axis: int | None,
    src_local: tuple[int, ...],
    dst_local: tuple[int, ...],
) -> _Outline:
    src_devices = overlaps.src_devices(salt)
    ours = (src_devices >> PROCESS_SHIFT == rank) | (overlaps.dst_devices >> PROCESS_SHIFT == rank)
    src_tiles, dst_tiles = overlaps.src_tiles[ours], overlaps.dst_tiles[ours]
    cells = np.lcm(overlaps.src_grid, overlaps.dst_grid)
    src_size, dst_size = cells // overlaps.src_grid, cells // overlaps.dst_grid
    src_corner, dst_corner = src_tiles * src_size, dst_tiles * dst_size
    corner = np.maximum(src_corner, dst_corner)
    src_start, dst_start = corner - src_corner, corner - dst_corner

    rows = np.zeros((len(corner), EXTENTS + len(cells)), np.int64)
    rows[:, EXTENTS:] = np.minimum(src_size - src_start, dst_size - dst_start)
    rows[:, SELECTION] = -1
    shard_pairs = []
    if axis is not None:
        src_start[:, axis] = dst_start[:, axis] = rows[:, EXTENTS + axis] = 0
        pairs = np.stack([src_tiles[:, axis], dst_tiles[:, axis]], axis=1)
        pairs, selections = np.unique(pairs, axis=0, return_inverse=True)
        rows[:, SELECTION], shard_pairs = selections.ravel(), pairs.tolist()

    origins = overlaps.origins[ours]
    onward = origins >= 0
    rows[:, SRC_DEVICE], rows[:, DST_DEVICE] = src_devices[ours], overlaps.dst_devices[ours]
    rows[:, ORIGIN] = np.where(onward, (np.cumsum(ours) - 1)[origins], -1)
    rows[~onward, SRC_BUFFER] = _buffers(rows[~onward, SRC_DEVICE], src_local, rank)
    rows[onward, SRC_BUFFER] = _buffers(rows[onward, SRC_DEVICE], dst_local, rank)
    rows[:, DST_BUFFER] = _buffers(rows[:, DST_DEVICE], dst_local, rank)
    return _Outline(cells, rows, src_start, dst_start, shard_pairs)


def cut(src: Leaf, dst: Leaf, here: Place, axis: int | None, salt: int) -> Pieces:
    """This process's pieces. With an axis, their extent along it is left to the call's pages."""
    if src.empty or dst.empty:
        return Pieces(np.empty((0, EXTENTS + len(src.shape)), np.int64), [])
    outline = _outline(
        overlaps_of(src, dst, here, axis), here.rank, salt, axis, src.devices, dst.devices
    )
    cell = np.array(src.shape, np.int64) // outline.cells
    rows = outline.rows.copy()
    rows[:, EXTENTS:] *= cell
    rows[:, SRC_OFFSET] = outline.src_start @ (cell * np.array(strides_of(src), np.int64))
    rows[:, DST_OFFSET] = outline.dst_start @ (cell * np.array(strides_of(dst), np.int64))
    if axis is None or not is_split(src, dst, axis):
        return Pieces(rows, [] if axis is None else [None])
    src_length, dst_length = src.shard_shape[axis], dst.shard_shape[axis]
    return Pieces(rows, [(src_length, s, dst_length, d) for s, d in outline.shard_pairs])
