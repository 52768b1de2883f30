"""The plan of a whole call: this process's channels and pieces. Pure and cached."""

import collections
import dataclasses
import functools

import jax.numpy as jnp
import numpy as np

from jax_xhost import _native
from jax_xhost._base import _abi
from jax_xhost._plan import _agreement
from jax_xhost._plan._pages import Axis, Pages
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
    channels: list[tuple[int, bool]]
    selectors: list[Selector]  # Those of each distinct leaf plan, one after the other.
    first_selectors: dict[LeafPlan, int]
    axis: Axis
    plain_pages: Pages | None  # If the call has no index here.
    accumulate: bool
    cuda: bool
    program: _native.Program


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
        if leaf.dtype == "bool" or leaf.dtype.startswith("key<"):
            raise TypeError(
                f"accumulate=True cannot add {dst.name(i)}, of dtype {leaf.dtype}; it adds "
                f"integers, floats and complex numbers, so send that leaf in a call of its own"
            )


@functools.lru_cache(maxsize=4096)
def _plan_leaf(
    src: Leaf, dst: Leaf, here: Place, axis: int | None, salt: int, gathers: bool, accumulate: bool
) -> LeafPlan:
    pieces = cut(src, dst, here, axis, salt)
    rows = pieces.rows
    src_mode, (dst_mode, table) = _abi.COPY, (_abi.COPY, b"")
    src_packed = dst_packed = False
    src_buffers, dst_buffers = len(src.devices), len(dst.devices)
    if src.platform == "cpu":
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
    axis: int,
    indexed: bool,
    gathers: bool,
    accumulate: bool,
    scope: str = "job",
) -> Plan:
    """Raises if the two sides do not fit.

    Args:
        indexed: Whether this process was given any index.
        gathers: Whether the sources are to be read during the call only.
        scope: "job"; "link", where both indices are known and adding is the receiver's affair; or
            "process", for copies that concern no peer.
    """
    _agreement.check_paths(src, dst)
    paged = _agreement.check_leaves(src, dst, axis, indexed, peer_may_index=scope == "job")
    if accumulate:
        check_addable(dst)
    options = f"axis={axis}" + (f", accumulate={accumulate}" if scope == "job" else "")
    description = _agreement.describe(src, dst, options)

    leaves: list[LeafPlan] = []
    entries = []
    selectors: list[Selector] = []
    first_selectors: dict[LeafPlan, int] = {}
    first_src = first_dst = 0
    # Leaves of one size take their replicas in turn, and each size starts at another.
    salts: dict[tuple[int, ...], int] = collections.defaultdict(lambda: len(salts))
    for s, d in zip(src.leaves, dst.leaves, strict=True):
        leaf_axis = s.axis(axis) if paged else None
        salts[s.shape] += 1
        salt = salts[s.shape] % overlaps_of(s, d, here, leaf_axis).period
        leaf = _plan_leaf(s, d, here, leaf_axis, salt, gathers, accumulate)
        if leaf not in first_selectors:
            first_selectors[leaf] = len(selectors)
            selectors += leaf.pieces.selectors
        leaves.append(leaf)
        entries.append((leaf.program, first_src, first_dst, first_selectors[leaf]))
        first_src += leaf.src_buffers
        first_dst += leaf.dst_buffers

    channels = [] if scope == "process" else channels_of(src.processes, dst.processes, here.rank)
    cuda = src.platform == "cuda"
    along = Axis(
        src, dst, axis, _agreement.axis_is_split(src, dst, axis), both_known=scope != "job"
    )
    pages = None
    if not indexed:
        pages = along.select(None, None, accumulate, selectors) if paged else along.whole()
    program = _native.Program(entries, channels, description, cuda)
    return Plan(
        leaves, channels, selectors, first_selectors, along, pages, accumulate, cuda, program
    )
