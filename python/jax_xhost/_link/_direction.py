"""The scope of calls on a link, where each job describes one side."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax

from jax_xhost._memory import _backends
from jax_xhost._plan._halves import Planned, plan_halves
from jax_xhost._plan._plan import check_addable
from jax_xhost._runtime._call import Call, Channels, Described, Options, parse_accumulate
from jax_xhost._runtime._convert import converted
from jax_xhost._runtime._session import Session
from jax_xhost._tree import _description, _host
from jax_xhost._tree._description import Description
from jax_xhost._tree._flatten import flatten
from jax_xhost._tree._rows import axis_of, parse_axes, parse_rows


class Direction:
    def __init__(self, sends: bool, session: Session, first_rank: int, peers: range) -> None:
        self._sends, self._first_rank, self._peers = sends, first_rank, peers
        self._here, self._encrypted = session.here, session.encrypted
        # What is sent in the background is a snapshot already, which outlives the transfer.
        self._gathers = sends and not session.listener
        self._channels = [(peer, sends) for peer in peers]
        own = range(first_rank, first_rank + jax.process_count())
        self._receivers = frozenset(peers if sends else own)

    def describe(self, arrays: Any, dsts: Any, options: Options) -> Described:
        src_index, dst_index, axis, accumulate, convert, budget = options
        sends, accumulate = self._sends, parse_accumulate(accumulate)
        tree, leaves = flatten(arrays, "arrays") if sends else flatten(dsts, "dsts")
        stream, order, manifest = None, tuple[int, ...](), b""
        if tree.places:
            raise TypeError(
                f"{tree.side.name(tree.places[0])} of dsts is a sharding or a device, but a link "
                f"does not know the shapes; pass jax.ShapeDtypeStruct(shape, dtype, sharding=...)"
            )
        if convert is not None:
            tree, leaves, stream, order = converted(convert, budget, tree, leaves)
        if accumulate:
            check_addable(tree.side)
        axes = parse_axes(axis, tree)
        rows = parse_rows(
            src_index if sends else dst_index, "index", tree, axes, sends or accumulate
        )
        if sends and tree.side.host:
            tree, leaves, manifest = _host.load(tree, leaves, 0)
        side = _description.shifted(tree.side, self._first_rank)
        ours = Description(
            side,
            rows,
            axes,
            accumulate,
            order,
            manifest,
            _backends.takes_nccl(self._here, self._encrypted, tree.side),
        )
        call = Call(
            tree if sends else None,
            None if sends else tree,
            self._channels,
            _backends.choose(ours.nccl, tree.side),
            (0, 0),
            self._gathers and bool(rows.owners) and not stream,
            ours,
            None,
            _description.encode(ours, self._here.rank == self._first_rank),
            functools.partial(self._hear, ours),
            _local_bytes(ours),
        )
        return (call, leaves, [], stream) if sends else (call, [], leaves, None)

    def _hear(self, ours: Description, text: bytes) -> Callable[[bool], Planned]:
        theirs = _description.decode(text, self._peers)
        src, dst = (ours, theirs) if self._sends else (theirs, ours)
        entries = _host.read_manifest(src.manifest) if src.side.host else []
        if src.side.host and not self._sends:
            src = src._replace(side=_host.with_types(src.side, entries, self._peers[0], False))
        return lambda gathers: plan_halves(src, dst, self._here, gathers, entries, self._receivers)

    def channels(self, arrays: Any, dsts: Any) -> Channels:
        return self._channels

    def voters(self, call: Call) -> frozenset[int]:
        return frozenset(range(jax.process_count()))


def _local_bytes(ours: Description) -> int:
    """An estimate, for `progress()` before there is a plan."""
    if not ours.rows.owners:
        return ours.side.local_bytes
    total = 0
    for i, leaf in enumerate(ours.side.leaves):
        size, rows = (
            math.prod(leaf.shard_shape) * len(leaf.devices) * leaf.bits // 8,
            ours.rows.of(i),
        )
        if size and rows is not None:
            size = size * len(rows) // leaf.shape[axis_of(ours.axes, i) % leaf.ndim]
        total += size
    return total
