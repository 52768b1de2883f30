"""The plan of a whole call: this process's channels and pieces. Pure and cached."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from jax_xhost import _native
from jax_xhost._base import _abi
from jax_xhost._plan import _agreement
from jax_xhost._plan._pages import Pager, Pages, Paging
from jax_xhost._plan._pieces import (
    DST_BUFFER,
    EXTENTS,
    ORIGIN,
    SRC_BUFFER,
    Pieces,
    Selector,
    cut,
    overlaps_of,
    strides_of,
)
from jax_xhost._tree._leaf import Leaf, Side
from jax_xhost._tree._rows import Axes, axis_of
from jax_xhost._tree._tiling import Place


@dataclasses.dataclass(frozen=True, eq=False)
class LeafPlan:
    pieces: Pieces
    axis: int | None
    # On GPU, what plain copies cannot do is left to XLA, through one temporary array per piece.
    src_packed: bool
    dst_packed: bool
    src_buffers: int
    dst_buffers: int
    program: _native.LeafProgram


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    leaves: list[LeafPlan]
    first_selectors: list[int]  # By leaf: where its own are among the pages' selections.
    first_sources: dict[int, int]  # By leaf: how many source buffers travel before its own.
    order: Sequence[int]  # In which the leaves travel.
    channels: list[tuple[int, bool]]
    pager: Pager
    plain_pages: Pages | None  # If the call has no index here.
    accumulate: bool
    cuda: bool
    description: str
    program: _native.Program

    def part(self, members: tuple[int, ...]) -> "Plan":
        """For a backend that is given only these leaves."""
        return dataclasses.replace(
            self,
            leaves=[self.leaves[i] for i in members],
            first_selectors=[self.first_selectors[i] for i in members],
        )


def channels_of(
    senders: frozenset[int], receivers: frozenset[int], rank: int
) -> list[tuple[int, bool]]:
    sends = [(peer, True) for peer in receivers if peer != rank] if rank in senders else []
    receives = [(peer, False) for peer in senders if peer != rank] if rank in receivers else []
    return sends + receives


@functools.cache
def _addition(name: str, bits: int) -> tuple[int, bytes]:
    """The core's mode for adding this dtype, and its table if it needs one."""
    dtype = jnp.dtype(name)
    if dtype.kind in "iu":
        return _abi.ADD_INTEGER, b""
    if bits > 8:
        special = {
            "bfloat16": _abi.ADD_BFLOAT16,
            "complex64": _abi.ADD_COMPLEX,
            "complex128": _abi.ADD_COMPLEX,
        }
        return special.get(name, _abi.ADD_FLOAT), b""
    values = (np.arange(256) % (1 << bits)).astype(np.uint8).view(dtype)
    with np.errstate(all="ignore"):
        return _abi.ADD_BY_TABLE, (values[:, None] + values[None, :]).astype(dtype).tobytes()


def check_addable(dst: Side) -> None:
    for i, leaf in enumerate(dst.leaves):
        if leaf.host or leaf.dtype == "bool" or leaf.dtype.startswith("key<"):
            raise TypeError(
                f"accumulate=True cannot add {dst.name(i)} ({leaf.dtype}); it adds arrays of "
                f"integers, floats and complex numbers, so send that leaf in a call of its own"
            )


@functools.lru_cache(maxsize=4096)
def _plan_leaf(
    src: Leaf,
    dst: Leaf,
    here: Place,
    axis: int | None,
    salt: int,
    gathers: bool,
    accumulate: bool,
    cuda: bool,
) -> LeafPlan:
    pieces = cut(src, dst, here, axis, salt)
    rows = pieces.rows
    src_mode, (dst_mode, table) = _abi.COPY, (_abi.COPY, b"")
    src_packed = dst_packed = False
    src_buffers, dst_buffers = len(src.devices), len(dst.devices)
    if not cuda:
        src_mode = _abi.SNAPSHOT if gathers or not src.borrowable else _abi.COPY
        if accumulate and dst.devices:
            dst_mode, table = _addition(dst.dtype, dst.bits)
    else:
        whole = axis is None and bool((rows[:, EXTENTS:] == dst.shard_shape).all())
        src_packed = gathers or not src.borrowable or src.order is not None
        dst_packed = accumulate or dst.order is not None or (dst.bits < 8 and not whole)
        rows = rows.copy()
        onward = rows[:, ORIGIN] >= 0
        if src_packed:
            reads = (rows[:, SRC_BUFFER] >= 0) & ~onward
            src_buffers = int(reads.sum())
            rows[reads, SRC_BUFFER] = range(src_buffers)
        if dst_packed:
            writes = rows[:, DST_BUFFER] >= 0
            dst_buffers = int(writes.sum())
            rows[writes, DST_BUFFER] = range(dst_buffers)
            rows[onward, SRC_BUFFER] = rows[rows[onward, ORIGIN], DST_BUFFER]

    def side(leaf: Leaf, packed: bool, mode: int, table: bytes) -> _native.Buffers:
        return _native.Buffers(
            leaf.shard_shape, strides_of(leaf), leaf.order is None, packed, mode, table
        )

    program = _native.LeafProgram(
        rows,
        src.bits,
        axis or 0,
        side(src, src_packed, src_mode, b""),
        side(dst, dst_packed, dst_mode, table),
    )
    return LeafPlan(pieces, axis, src_packed, dst_packed, src_buffers, dst_buffers, program)


@functools.lru_cache(maxsize=256)
def plan_call(
    src: Side,
    dst: Side,
    here: Place,
    axes: Axes = 0,
    owners: tuple[tuple[int, ...], tuple[int, ...]] = ((), ()),
    gathers: bool = False,
    accumulate: bool = False,
    order: tuple[int, ...] = (),
    scope: str = "job",
    cuda: bool = False,
) -> Plan:
    """Raises if the two sides do not fit.

    The sources' buffers are numbered in the order of travel. The destinations' are in the order of
    the paths, with those of host leaves last.

    Args:
        owners: Of each side's `Rows`, as far as this process was given them.
        gathers: Whether the sources are to be read during the call only.
        order: In which the leaves travel, if not in that of their paths.
        scope: "job"; "link", where both indices are known and adding is the receiver's affair; or
            "process", for copies that concern no peer.
        cuda: Whether NCCL carries it.
    """
    _agreement.check_paths(src, dst)
    held = (bool(src.held), bool(dst.held)) if scope == "job" else (True, True)
    leaves: list[LeafPlan] = []
    pagings: dict[Paging, tuple[int, int]] = {}  # Its number, and its first leaf.
    selectors: list[tuple[int, Selector]] = []
    known: dict[tuple[int, LeafPlan], int] = {}
    paging_of, first_selectors = [], []
    # Leaves of one size take their replicas in turn, and each size starts at another.
    salts: dict[tuple[int, ...], int] = collections.defaultdict(lambda: len(salts))
    src_owners, dst_owners = (each or [-1] * len(src.leaves) for each in owners)
    for i, (s, d) in enumerate(zip(src.leaves, dst.leaves, strict=True)):
        axis, indices = axis_of(axes, i), (src_owners[i], dst_owners[i])
        paging = _agreement.check_leaf(src, dst, i, axis, indices, not all(held))
        leaf_axis, number, salt = s.axis(axis) if paging.paged else None, -1, 0
        if not s.host:  # Whose shapes not every process knows, so nothing else may depend on them.
            paging_of.append(number := pagings.setdefault(paging, (len(pagings), i))[0])
            salts[s.shape] += 1
            salt = salts[s.shape] % overlaps_of(s, d, here, leaf_axis).period
        leaves.append(leaf := _plan_leaf(s, d, here, leaf_axis, salt, gathers, accumulate, cuda))
        if (number, leaf) not in known:
            known[number, leaf] = len(selectors)
            selectors += [(number, selector) for selector in leaf.pieces.selectors]
        first_selectors.append(known[number, leaf])
    if accumulate:
        check_addable(dst)

    options = f", accumulate={accumulate}" if scope == "job" else ""
    description = _agreement.describe(src, dst, axes, options, order)
    channels = [] if scope == "process" else channels_of(src.processes, dst.processes, here.rank)
    firsts = [(paging, first) for paging, (_, first) in pagings.items()]
    pager = Pager(src, held, firsts, np.array(paging_of, np.int64), selectors)
    pages = None if any(owners) else pager.select((), ())
    travel = order or range(len(leaves))
    first_sources = _first_buffers(travel, [leaf.src_buffers for leaf in leaves])
    written = sorted(range(len(leaves)), key=lambda i: dst.leaves[i].host)
    first_destinations = _first_buffers(written, [leaf.dst_buffers for leaf in leaves])
    entries = [
        (leaves[i].program, i, first_sources[i], first_destinations[i], first_selectors[i])
        for i in travel
    ]
    program = _native.Program(entries, channels, description, cuda)
    return Plan(
        leaves,
        first_selectors,
        first_sources,
        travel,
        channels,
        pager,
        pages,
        accumulate,
        cuda,
        description,
        program,
    )


def _first_buffers(order: Sequence[int], counts: list[int]) -> dict[int, int]:
    """Numbers the leaves' buffers in this order, and gives the first number of each leaf."""
    starts = itertools.accumulate((counts[i] for i in order), initial=0)
    return dict(zip(order, starts, strict=False))
