"""Turns routes into the pieces of one leaf: boxes of elements, from one shard to another."""

import dataclasses
import functools
import math
from typing import TypeAlias

import numpy as np

from jax_xhost._abi import INDEX_MASK, PROCESS_SHIFT
from jax_xhost._leaf import Leaf
from jax_xhost._routes import Ints, Place, Routes, find_routes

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


def _buffers(devices: Ints, leaf: Leaf, rank: int) -> Ints:
    buffers = np.full(len(devices), -1)
    if leaf.devices:
        places = np.full(max(leaf.devices) + 1, -1)
        places[list(leaf.devices)] = range(len(leaf.devices))
        ours = devices >> PROCESS_SHIFT == rank
        buffers[ours] = places[devices[ours] & INDEX_MASK]
    return buffers


def routes_of(src: Leaf, dst: Leaf, here: Place, axis: int | None) -> Routes:
    return find_routes(src.tiling, dst.tiling, here, axis if is_split(src, dst, axis) else None)


@functools.lru_cache(maxsize=4096)
def cut(src: Leaf, dst: Leaf, here: Place, axis: int | None, salt: int) -> Pieces:
    """This process's pieces. With an axis, their extent along it is left to the call's pages."""
    routes = routes_of(src, dst, here, axis)
    src_devices = routes.src_devices(salt)
    ours = (src_devices >> PROCESS_SHIFT == here.rank) | (
        routes.dst_devices >> PROCESS_SHIFT == here.rank
    )
    if dst.empty if axis is None else src.empty or dst.empty:
        ours[:] = False
    src_tiles, dst_tiles = routes.src_tiles[ours], routes.dst_tiles[ours]
    src_shape, dst_shape = np.array(src.shard_shape, np.int64), np.array(dst.shard_shape, np.int64)
    src_corner, dst_corner = src_tiles * src_shape, dst_tiles * dst_shape
    corner = np.maximum(src_corner, dst_corner)
    src_start, dst_start = corner - src_corner, corner - dst_corner

    rows = np.empty((len(corner), EXTENTS + len(src_shape)), np.int64)
    rows[:, EXTENTS:] = np.minimum(src_shape - src_start, dst_shape - dst_start)
    rows[:, SELECTION] = -1
    selectors: list[Selector] = []
    if axis is not None:
        src_start[:, axis] = dst_start[:, axis] = rows[:, EXTENTS + axis] = rows[:, SELECTION] = 0
        selectors = [None]
        if is_split(src, dst, axis):
            parts = dst.tiling.grid[axis]
            pairs, rows[:, SELECTION] = np.unique(
                src_tiles[:, axis] * parts + dst_tiles[:, axis], return_inverse=True
            )
            selectors = [
                (src.shard_shape[axis], pair // parts, dst.shard_shape[axis], pair % parts)
                for pair in pairs.tolist()
            ]

    origins = routes.origins[ours]
    onward = origins >= 0
    rows[:, SRC_DEVICE], rows[:, DST_DEVICE] = src_devices[ours], routes.dst_devices[ours]
    rows[:, ORIGIN] = np.where(onward, (np.cumsum(ours) - 1)[origins], -1)
    rows[~onward, SRC_BUFFER] = _buffers(rows[~onward, SRC_DEVICE], src, here.rank)
    rows[onward, SRC_BUFFER] = _buffers(rows[onward, SRC_DEVICE], dst, here.rank)
    rows[:, DST_BUFFER] = _buffers(rows[:, DST_DEVICE], dst, here.rank)
    rows[:, SRC_OFFSET] = src_start @ np.array(strides_of(src), np.int64)
    rows[:, DST_OFFSET] = dst_start @ np.array(strides_of(dst), np.int64)
    return Pieces(rows, selectors)
