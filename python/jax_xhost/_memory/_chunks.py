"""Cuts a plan's pieces into chunks. The bytes keep their order, so the peers need not know."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jax_xhost import _native
from jax_xhost._base import _abi
from jax_xhost._memory._packing import Box
from jax_xhost._memory._shards import box_of
from jax_xhost._plan._halves import Planned
from jax_xhost._plan._pieces import DST_BUFFER, DST_DEVICE, EXTENTS, ORIGIN, SRC_BUFFER, SRC_DEVICE
from jax_xhost._tree._leaf import Side

# Smaller chunks cost more programs; larger ones fall out of the caches between their copies.
_SMALLEST, _LARGEST = 64 << 10, 4 << 20
AHEAD = 3  # Chunks that are lent at once for each peer and direction. One more is in the making.


class Chunk(NamedTuple):
    leaf: int
    places: list[int]  # Of the shard that is read, or of all that get these bytes.
    box: Box
    size: int  # In bytes.


class Chunks(NamedTuple):
    by_number: dict[int, Chunk]
    routes: set[tuple[int, bool]]  # A peer, and whether sources go to it.
    size: int  # That none exceeds, unless its type is narrower than a byte.
    program: _native.Program


def _cut(box: Box, bits: int, size: int) -> Iterator[Box]:
    """In row-major order. All but the last end on a whole byte."""
    shape = list(box.extents)
    if box.pages is not None:
        shape[box.axis] = len(box.pages)
    if math.prod(shape) * bits <= 8 * size:
        yield box
        return
    dim, inner = 0, math.prod(shape[1:])
    while inner * bits > 8 * size and (inner * bits % 8 == 0 or math.prod(shape[: dim + 1]) == 1):
        dim += 1
        inner //= shape[dim]
    step = 1 << max(8 * size // (inner * bits), 8 // math.gcd(inner * bits, 8)).bit_length() - 1
    for *outer, at in itertools.product(*map(range, shape[:dim]), range(0, shape[dim], step)):
        start = [*outer, at] + [0] * (len(shape) - dim - 1)
        extents = [1] * dim + [min(step, shape[dim] - at)] + shape[dim + 1 :]
        if (pages := box.pages) is not None:
            pages = pages[start[box.axis] :][: extents[box.axis]]
            start[box.axis], extents[box.axis] = 0, 1
        yield Box(
            tuple(map(sum, zip(box.start, start, strict=True))), tuple(extents), box.axis, pages
        )


def cut(planned: Planned, src: Side | None, budget: float) -> Chunks:
    plan, pages, dst, _ = planned
    size = int(max(_SMALLEST, min(budget / 2 / (AHEAD + 1) / (len(plan.channels) + 2), _LARGEST)))
    chunks = Chunks({}, set(), size, plan.program)
    entries = []
    for i in plan.order:
        pieces, rows = plan.leaves[i].pieces.rows.tolist(), []
        for number, piece in enumerate(pieces):
            if piece[ORIGIN] >= 0:
                continue
            ends: dict[int, list[Chunk]] = {}
            for buffer, side, other in (SRC_BUFFER, src, DST_DEVICE), (DST_BUFFER, dst, SRC_DEVICE):
                if side is None or piece[buffer] < 0:
                    continue
                leaf, reads = side.leaves[i], buffer == SRC_BUFFER
                places = [piece[buffer], *(p[DST_BUFFER] for p in pieces if p[ORIGIN] == number)]
                if whole := box_of(plan, i, leaf, pages, piece, reads):
                    chunks.routes.add((piece[other] >> _abi.PROCESS_SHIFT, reads))
                    ends[buffer] = [
                        Chunk(i, places, box, -(-box.size() * leaf.bits // 8))
                        for box in _cut(whole, leaf.bits, size)
                    ]
            for both in zip(*ends.values(), strict=True):
                row = [*piece[:SRC_BUFFER], -1, -1, -1, 0, 0, -1, both[0].size]
                for buffer, chunk in zip(ends, both, strict=True):
                    row[buffer] = len(chunks.by_number)
                    chunks.by_number[row[buffer] + 1] = chunk
                rows.append(row)
        table = np.array(rows, np.int64).reshape(-1, EXTENTS + 1)
        entries.append((_native.LeafProgram(table, 8, 0, _BYTES, _BYTES), i, 0, 0, 0))
    return chunks._replace(program=_native.Program(entries, plan.channels, plan.description, False))


_BYTES = _native.Buffers((0,), (1,), True, True, _abi.STAGED, b"")
