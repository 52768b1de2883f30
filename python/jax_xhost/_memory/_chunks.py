"""Cuts a plan's pieces into chunks, and gathers the chunks into groups.

A chunk is what the core moves through one host buffer. A group is what one program reads or writes
on each device. The bytes keep their order, so the peers need to know of neither.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from jax_xhost import _native
from jax_xhost._base import _abi
from jax_xhost._memory import _grouping
from jax_xhost._memory._boxes import Box
from jax_xhost._memory._shards import box_of
from jax_xhost._plan._halves import Planned
from jax_xhost._plan._pages import Pages
from jax_xhost._plan._pieces import DST_BUFFER, DST_DEVICE, EXTENTS, ORIGIN, SRC_BUFFER, SRC_DEVICE
from jax_xhost._plan._plan import Plan
from jax_xhost._tree._leaf import Leaf, Side

# No loan can keep a staged source from being deleted or donated. So sources that take up to this
# share of the budget are copied during the call.
_COPIED_SHARE = 0.5
# The most that host buffers take. On a busy device, that much moves in each turn of its queue. The
# rest is left for what JAX and the allocator hold on to meanwhile.
_BUFFERED_SHARE = 0.75
_LARGEST_BUDGET = 2 << 30  # More would only make the groups so large that their steps overlap less.
# More groups let reading, sending and writing overlap better, but JAX lets only 32 programs wait
# for a device. Each flow has at least one group for each of those three steps.
_GROUPS_IN_ALL, _GROUPS_IN_A_FLOW = 12, 3
MOST_PROGRAMS_AT_ONCE = 16  # Of one flow, however small its groups are.
_SMALLEST_GROUP = 64 << 10


class Chunk(NamedTuple):
    number: int  # By which the core asks for its memory. They rise along a flow, from 1.
    leaf: int
    places: list[int]  # Of the shard that is read, or of all that get these bytes.
    box: Box
    size: int  # The bytes that travel.
    footprint: int  # The bytes that it takes in host memory, where no type is narrower than one.


class Flow(NamedTuple):
    """The chunks that go to one peer, or come from one. For copies, the peer is this process."""

    peer: int
    reads: bool  # Whether they are of sources.


@dataclasses.dataclass(frozen=True)
class Schedule:
    program: _native.Program
    chunks: dict[int, Chunk]  # By number.
    groups: dict[Flow, list[list[Chunk]]]
    group_size: int  # The footprint of a full group.
    window: int  # The footprint that each flow may have at once.


def is_copied(src: Side, budget: float) -> bool:
    return src.local_bytes <= _COPIED_SHARE * budget


def schedule(planned: Planned, src: Side | None, budget: float) -> Schedule:
    if planned.plan.plain_pages:
        return _plain_schedule(planned.plan, src, planned.dst, budget)
    return _schedule(planned.plan, planned.pages, src, planned.dst, budget)


@functools.lru_cache(maxsize=16)
def _plain_schedule(plan: Plan, src: Side | None, dst: Side, budget: float) -> Schedule:
    assert plan.plain_pages
    return _schedule(plan, plan.plain_pages, src, dst, budget)


class _End(NamedTuple):
    """Where this process reads a piece, or writes it."""

    flow: Flow
    leaf: Leaf
    places: list[int]
    box: Box


def _schedule(plan: Plan, pages: Pages, src: Side | None, dst: Side, budget: float) -> Schedule:
    pieces = {i: list(_pieces_of(plan, pages, src, dst, i)) for i in plan.order}
    flows = {end.flow for own in pieces.values() for _, ends in own for end in ends}
    group_size, window = _sizes(budget, src, len(flows))

    chunks: dict[int, Chunk] = {}
    by_flow: dict[Flow, list[Chunk]] = {flow: [] for flow in flows}
    entries = []
    for i, own in pieces.items():
        rows = []
        for piece, ends in own:
            bits = ends[0].leaf.bits
            cuts = [_cut(end.box, bits, group_size * min(bits, 8) // 8) for end in ends]
            for boxes in zip(*cuts, strict=True):
                size = -(-boxes[0].size() * bits // 8)
                row = [*piece[:SRC_BUFFER], -1, -1, -1, 0, 0, -1, size]
                for end, box in zip(ends, boxes, strict=True):
                    row[SRC_BUFFER if end.flow.reads else DST_BUFFER] = len(chunks)
                    footprint = box.packed_size() * max(bits // 8, 1)
                    chunk = Chunk(len(chunks) + 1, i, end.places, box, size, footprint)
                    chunks[chunk.number] = chunk
                    by_flow[end.flow].append(chunk)
                rows.append(row)
        table = np.array(rows, np.int64).reshape(-1, EXTENTS + 1)
        entries.append((_native.LeafProgram(table, 8, 0, _BYTES, _BYTES), i, 0, 0, 0))
    program = _native.Program(entries, plan.channels, plan.description, False)
    groups = {}
    for flow, members in by_flow.items():
        side = src if src and flow.reads else dst
        groups[flow] = _grouped(members, side, flow.reads, plan.accumulate, group_size)
    return Schedule(program, chunks, groups, group_size, window)


def _sizes(budget: float, src: Side | None, flows: int) -> tuple[int, int]:
    """The footprint of a group, and of a flow's window."""
    copied = src.local_bytes if src and is_copied(src, budget) else 0
    buffered = min(_BUFFERED_SHARE * min(budget, _LARGEST_BUDGET), budget - copied)
    window = max(int(buffered / max(flows, 1)), _GROUPS_IN_A_FLOW * _SMALLEST_GROUP)
    group = min(int(buffered / _GROUPS_IN_ALL), window // _GROUPS_IN_A_FLOW)
    # A power of two, so that calls with nearly the same budget and sources share their programs.
    return _power_of_two_below(max(group, _SMALLEST_GROUP)), window


def _power_of_two_below(limit: int) -> int:
    """The largest that does not exceed the limit."""
    return 1 << limit.bit_length() - 1


def _pieces_of(
    plan: Plan, pages: Pages, src: Side | None, dst: Side, i: int
) -> Iterator[tuple[list[int], list[_End]]]:
    """Each piece of leaf `i` that is not empty, with its one or two ends in this process."""
    pieces = plan.leaves[i].pieces.rows.tolist()
    for number, piece in enumerate(pieces):
        if piece[ORIGIN] >= 0:  # A replica, which is written from the same chunks as its origin.
            continue
        ends = []
        for buffer, side, other in (SRC_BUFFER, src, DST_DEVICE), (DST_BUFFER, dst, SRC_DEVICE):
            if side is None or piece[buffer] < 0:
                continue
            flow = Flow(piece[other] >> _abi.PROCESS_SHIFT, reads=buffer == SRC_BUFFER)
            places = [piece[buffer], *(p[DST_BUFFER] for p in pieces if p[ORIGIN] == number)]
            if box := box_of(plan, i, side.leaves[i], pages, piece, flow.reads):
                ends.append(_End(flow, side.leaves[i], places, box))
        if ends:
            yield piece, ends


def _cut(box: Box, bits: int, size: int) -> Iterator[Box]:
    """Parts of at most `size` bytes, in row-major order. All but the last end on a whole byte."""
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
    step = _power_of_two_below(max(8 * size // (inner * bits), 8 // math.gcd(inner * bits, 8)))
    for *outer, at in itertools.product(*map(range, shape[:dim]), range(0, shape[dim], step)):
        start = [*outer, at] + [0] * (len(shape) - dim - 1)
        extents = [1] * dim + [min(step, shape[dim] - at)] + shape[dim + 1 :]
        if (pages := box.pages) is not None:
            pages = pages[start[box.axis] :][: extents[box.axis]]
            start[box.axis], extents[box.axis] = 0, 1
        yield Box(
            tuple(map(sum, zip(box.start, start, strict=True))), tuple(extents), box.axis, pages
        )


def _grouped(
    chunks: list[Chunk], side: Side, reads: bool, add: bool, size: int
) -> list[list[Chunk]]:
    """In the order in which they are launched."""

    def kind(chunk: Chunk) -> Hashable:
        if add and chunk.box.pages is not None:
            return chunk.number  # Sums into the same page must keep their order.
        leaf = side.leaves[chunk.leaf]
        return leaf, *chunk.places, chunk.box.form(leaf.shard_shape)

    # A chunk that is written waits for later ones. One that is read is read early, with earlier
    # ones. That is the same problem with time reversed.
    direction = -1 if reads else 1
    chunks = chunks[::direction]
    found = _grouping.find_groups([*map(kind, chunks)], [c.footprint for c in chunks], size)
    groups = [[chunks[position] for position in group[::direction]] for group in found]
    due = min if reads else max
    return sorted(groups, key=lambda group: due(chunk.number for chunk in group))


_BYTES = _native.Buffers((0,), (1,), True, True, _abi.STAGED, b"")
