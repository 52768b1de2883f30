"""Calls on a link, where each job describes one side and plans once it has heard of the other."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax

from jax_xhost._memory import _backends
from jax_xhost._plan import _halves
from jax_xhost._plan._halves import Planned
from jax_xhost._plan._plan import check_addable
from jax_xhost._runtime._call import Call, Channels, Signature
from jax_xhost._runtime._prepared import PreparedCall
from jax_xhost._runtime._session import Session
from jax_xhost._tree import _description, _host
from jax_xhost._tree._description import Description
from jax_xhost._tree._rows import Rows, axis_of


class Direction:
    """The scope of a link's sends, or of its receives. Ranks are those of the link's session."""

    def __init__(self, sends: bool, session: Session, first_rank: int, peers: range) -> None:
        self.session, self.sends, self.receives = session, sends, not sends
        self.own_ranks, self.peers = range(first_rank, first_rank + jax.process_count()), peers

    def prepare(self, signature: Signature) -> PreparedCall:
        return _LinkCall(self, signature)

    def channels(self, arrays: Any = None, dsts: Any = None) -> Channels:
        return [(peer, self.sends) for peer in self.peers]

    def read_sender(self, text: bytes) -> tuple[Description, list[Any]]:
        """The sending job's description, with its host leaves' types, and their entries."""
        theirs = _description.decode(text, self.peers)
        if not theirs.side.host:
            return theirs, []
        entries = _host.read_manifest(theirs.manifest)
        side = _host.with_types(theirs.side, entries, self.peers[0], False)
        return theirs._replace(side=side), entries

    def hear(self, ours: Description, text: bytes) -> Callable[[bool], Planned]:
        """Reads the other job's description, and returns the function that plans with it."""
        if self.sends:
            src, dst = ours, _description.decode(text, self.peers)
            entries = _host.read_manifest(src.manifest) if src.side.host else []
        else:
            (src, entries), dst = self.read_sender(text), ours
        receivers = frozenset(self.peers if self.sends else self.own_ranks)

        def plan(gathers: bool) -> Planned:
            outline = _halves.outline(src, dst, self.session.here, gathers, receivers)
            return outline.fill(src.rows, dst.rows, entries)

        return plan


class _LinkCall(PreparedCall):
    def __init__(self, direction: Direction, signature: Signature) -> None:
        session, sends, tree = direction.session, direction.sends, signature.src or signature.dst
        assert tree is not None
        if signature.accumulate:
            check_addable(tree.side)
        self._ours = ours = Description(
            side=_description.on_link(tree, direction.own_ranks, sends),
            rows=Rows(signature.src_owners or signature.dst_owners),
            axes=signature.axes,
            accumulate=signature.accumulate,
            order=signature.order,
            nccl=_backends.takes_nccl(
                signature.staging, session.here, session.encrypted, tree.side
            ),
            containers=b"" if session.listener else tree.containers,
        )
        # What is sent in the background is a snapshot already, which outlives the transfer.
        gathers = bool(signature.src_owners) and not signature.streamed and not session.listener
        src, dst = (ours, None) if sends else (None, ours)
        super().__init__(session, signature, src, dst, gathers)

        self._direction = direction
        self.channels = direction.channels()
        self.voters = frozenset(range(len(direction.own_ranks)))
        self._speaks = session.here.rank == direction.own_ranks[0]  # For the host leaves.
        self._announcement = _description.encode(ours, self._speaks)
        self._hear = functools.partial(direction.hear, ours)

    def plan(self, call: Call) -> None:
        return None

    def announce(self, call: Call) -> bytes:
        ours = self._described(call)
        return self._announcement if ours is self._ours else _description.encode(ours, self._speaks)

    def planner(self, call: Call) -> Callable[[bytes], Callable[[bool], Planned]]:
        ours = self._described(call)
        return self._hear if ours is self._ours else functools.partial(self._direction.hear, ours)

    def estimate(self, call: Call) -> int:
        side, rows = self._ours.side, call.src_rows if self._direction.sends else call.dst_rows
        if not rows.owners:
            return side.local_bytes
        total = 0
        for i, leaf in enumerate(side.leaves):
            size = math.prod(leaf.shard_shape) * len(leaf.devices) * leaf.bits // 8
            if size and (chosen := rows.of(i)) is not None:
                size = size * len(chosen) // leaf.shape[axis_of(self._ours.axes, i) % leaf.ndim]
            total += size
        return total

    def _described(self, call: Call) -> Description:
        return self.sent(call) or self.received(call) or self._ours
