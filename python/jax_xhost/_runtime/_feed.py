"""Gives the core a call's sources batch by batch, and drops each once it has left."""

import collections
import contextlib
import threading
from typing import Any

import jax

from jax_xhost import _native
from jax_xhost._base import _abi
from jax_xhost._base._errors import reason_of
from jax_xhost._memory import _aliasing, _backends
from jax_xhost._memory._backend import Sources
from jax_xhost._memory._shards import DeviceSources
from jax_xhost._plan._halves import Planned
from jax_xhost._runtime._call import Batch, Call, Stream
from jax_xhost._runtime._stage import Stage
from jax_xhost._runtime._turn import Turn
from jax_xhost._tree._description import Description
from jax_xhost._tree._leaf import subset
from jax_xhost._tree._trees import plain_part

_DRAIN_POLL = 0.002  # Seconds between looks at whether a stage has read its sources.


class Feed:
    """One thread makes the batches. Any may supply them, once the call is bound."""

    def __init__(self, turn: Turn, call: Call, stream: Stream, leaves: list[Any]) -> None:
        assert call.src is not None
        self._call, self._tree, self._stream = call, call.src, stream
        self._session, self._event, self._id = turn._session, turn._event, turn._id
        ties = () if stream.unattended else _aliasing.source_ties(call.src, leaves)
        self.ties = _aliasing.with_equal_indices(ties, call.ours)
        self.planned: Planned | None = None
        self.stage: Stage | None = None
        self._lock = threading.RLock()
        self._waiting: collections.deque[tuple[tuple[int, ...], Sources]] = collections.deque()
        self._count = 0  # Of the addresses supplied.
        self._made: list[_native.Loans] = []  # Of the batches that have not been seen to leave.
        turn._loans.add(self._made, ())
        self._add(stream.ready, [call.src.plain(leaves, i) for i in stream.ready], turn._loans)

    def _add(self, members: tuple[int, ...], arrays: list[Any], loans: _native.Loans) -> None:
        if _backends.blocks(self._tree.side):
            jax.block_until_ready(arrays)
        held = _backends.find_memory(plain_part(self._tree, members), arrays, None, [])[0]
        if held:
            backend = self._call.backend
            loans.add(arrays, ())
            copies = members is self._stream.ready and backend.copies(held, self._stream.budget)
            self._waiting.append((members, backend.borrow(self._session, held, copies, loans)))

    def detach(self, description: Description) -> None:
        for members, sources in self._waiting:
            sources.detach(Description(subset(description.side, members)))

    def supply(self) -> None:
        with self._lock:
            while self.planned and self._event.bound and self._waiting:
                count, (members, sources) = self._count, self._waiting[0]
                if self.stage and isinstance(sources, DeviceSources):
                    sources.detach(Description(subset(self._tree.side, members)))
                    self.stage.give(members, sources)
                    self.stage.poke()
                    with contextlib.suppress(ValueError):  # A signal handler may have done this.
                        self._waiting.remove((members, sources))
                    continue
                addresses, streams = sources.expose(
                    self.planned.plan.part(members), self.planned.pages
                )
                self._event.supply(count, addresses, streams)
                if self._count == count:  # Or a signal handler has done this meanwhile.
                    self._count += len(addresses)
                    self._waiting.popleft()

    def run(self, turn: Turn) -> None:
        """If it raises, the caller must fail the call."""
        self.supply()
        size = 0
        for batch in self._stream.batches:
            if self._made and self._drain(turn, size + batch.size > self._stream.budget):
                size = 0
            # Once the call has failed, only the other processes' collectives still need batches.
            if not self._stream.collective and self._event.wait(_abi.RELEASED, 0) is not False:
                return
            self._make(batch)
            size += batch.size

    def _make(self, batch: Batch) -> None:
        self._made.append(loans := _native.Loans(self._id))
        self._add(batch.members, batch.make(), loans)
        self.supply()

    def _drain(self, turn: Turn, waits: bool) -> bool:
        """Drops the batches made so far if they have left, or never will."""
        if waits and not self._event.bound:
            turn._wait(_abi.MET)
            turn._advance()
        if not (waits or self._event.bound):
            return False
        self.supply()
        if self.stage:
            while (
                not self.stage.drain() and turn._wait(_abi.RELEASED, waits * _DRAIN_POLL) is False
            ):
                if not waits:
                    return False
        elif (turn._wait(_abi.DRAINED) if waits else self._event.wait(_abi.DRAINED, 0)) is False:
            return False
        with self._lock:
            self._waiting.clear()
            self._made.clear()
        return True

    def run_unattended(self, turn: Turn) -> None:
        def run() -> None:
            try:
                self.run(turn)
            except Exception as error:
                self.fail(error)

        threading.Thread(target=run, name="jax_xhost source", daemon=True).start()

    def fail(self, error: BaseException) -> None:
        self._event.fail(_abi.SYSTEM, f"making its sources failed: {reason_of(error)}")
