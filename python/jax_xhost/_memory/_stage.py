"""Lends the core host buffers for a staged call, a few at a time for each peer.

The session's workers read the sources and write the destinations, while the core moves the chunks
between. Each peer has buffers of its own, so a late one holds up no other.
"""

import collections
import dataclasses
import enum
import functools
import threading
import time
from collections.abc import Callable, Sequence

from jax_xhost import _native
from jax_xhost._base import _abi, _workers
from jax_xhost._base._errors import reason_of
from jax_xhost._memory import _chunks, _staged
from jax_xhost._memory._chunks import Chunk
from jax_xhost._memory._destinations import Destinations
from jax_xhost._memory._shards import DeviceSources
from jax_xhost._memory._staged import Bytes
from jax_xhost._plan._halves import Planned
from jax_xhost._tree._leaf import Side

counted: collections.Counter[str] = collections.Counter()
_counting = threading.Lock()


@dataclasses.dataclass
class _Lent:
    """A host buffer that the core has."""

    chunk: Chunk
    data: Bytes
    end: int  # The bytes of its flow, up to and including this chunk.


@dataclasses.dataclass
class _Flow:
    """The chunks that go to one peer, or come from one."""

    peer: int
    lent: collections.deque[_Lent]
    end: int = 0
    emptied: int = 0
    next: int = 0  # As in JaxXhost_Staging.


class _Step(enum.Enum):
    """What came of trying to move one chunk."""

    MOVED = enum.auto()
    DEVICE_BUSY = enum.auto()  # Nothing will say when that changes, so the step must be retried.
    IDLE = enum.auto()  # The core, or the next batch of sources, will poke the stage again.


class _Pump:
    """Moves the chunks of one direction, on one worker at a time."""

    def __init__(self, event: _native.Event, workers: _workers.Workers, peers: list[int]) -> None:
        self.flows = [_Flow(peer, collections.deque()) for peer in peers]
        self._event, self._workers = event, workers
        self._owned = threading.Lock()  # By the task that is running, or paused.
        self._poked = False

    def poke(self, step: Callable[[_Flow], _Step]) -> None:
        self._poked = True
        if self.flows and not self._owned.locked():
            self._workers.submit(functools.partial(self._begin, step))

    def _begin(self, step: Callable[[_Flow], _Step]) -> None:
        if self._poked and self._owned.acquire(blocking=False):
            self._workers.submit(functools.partial(self._run, step, time.monotonic()))

    def _run(self, step: Callable[[_Flow], _Step], began: float) -> float | None:
        """Takes one step for each peer, and then lets the tasks of other calls have a turn."""
        self._poked, steps = False, []
        try:
            if self._event.wait(_abi.RELEASED, 0) is False:
                steps = list(map(step, self.flows))
        except Exception as error:
            self._event.fail(_abi.SYSTEM, f"staging failed: {reason_of(error)}")
        if _Step.MOVED in steps:
            return 0
        if _Step.DEVICE_BUSY in steps:
            return _workers.pause_after(time.monotonic() - began)
        self._owned.release()
        self._begin(step)  # In case it was poked meanwhile.
        return None


class Stage:
    """Its buffers must outlive the call's turn."""

    def __init__(
        self,
        event: _native.Event,
        workers: _workers.Workers,
        planned: Planned,
        src: Side | None,
        parts: list[tuple[Sequence[int], Destinations]],
        budget: float,
    ) -> None:
        self._event, self._src, self._dst = event, src, planned.dst
        self._chunks, routes, size, self.program = _chunks.cut(planned, src, budget)
        self.numbers = range(1, len(self._chunks) + 1)
        self._window = (_chunks.AHEAD - 1) * size  # Up to which one more chunk is lent.
        self._reading = _Pump(event, workers, [peer for peer, reads in routes if reads])
        self._writing = _Pump(event, workers, [peer for peer, reads in routes if not reads])
        self._sources: dict[int, tuple[DeviceSources, int]] = {}
        self._writer = _staged.Writer(planned.dst, parts, planned.plan.accumulate)
        self._spare: Bytes | None = None

    def give(self, members: Sequence[int], sources: DeviceSources) -> None:
        """These are the call's leaves `members`."""
        self._sources.update({leaf: (sources, at) for at, leaf in enumerate(members)})

    def drain(self) -> bool:
        """Drops the sources given so far, if they have all been read."""
        wanted = (flow.next for flow in self._reading.flows if flow.next >= 0)
        if any(not number or self._chunks[number].leaf in self._sources for number in wanted):
            return False
        self._sources.clear()
        return True

    def poke(self) -> None:
        if self._event.bound:
            self._reading.poke(self._read)
            self._writing.poke(self._write)

    def _lend(self, flow: _Flow, chunk: Chunk, data: Bytes, reads: bool) -> None:
        flow.end += chunk.size
        flow.lent.append(_Lent(chunk, data, flow.end))
        with _counting:
            counted["staged"] += chunk.size
        self._event.lend(flow.peer, reads, data.ctypes.data, 0)

    def _read(self, flow: _Flow) -> _Step:
        flow.next, through = self._event.lend(flow.peer, True, 0, 0)
        while flow.lent and flow.lent[0].end <= through:
            flow.lent.popleft()
        chunk = self._chunks.get(flow.next)
        given = chunk and self._sources.get(chunk.leaf)
        if not (chunk and given and self._src) or flow.end - through > self._window:
            return _Step.IDLE
        if not _staged.can_read(*given, chunk):
            return _Step.DEVICE_BUSY
        self._lend(flow, chunk, _staged.read(*given, self._src.leaves[chunk.leaf], chunk), True)
        return _Step.MOVED

    def _write(self, flow: _Flow) -> _Step:
        flow.next, through = self._event.lend(flow.peer, False, 0, flow.emptied)
        if (chunk := self._chunks.get(flow.next)) and flow.end - flow.emptied <= self._window:
            size = _staged.buffer_size(self._dst.leaves[chunk.leaf], chunk)
            buffer, self._spare = self._spare, None
            if buffer is None or len(buffer) != size:
                buffer = _staged.new_buffer(size)
            self._lend(flow, chunk, buffer, False)
            return _Step.MOVED
        if not flow.lent or flow.lent[0].end > through:
            return _Step.IDLE
        if not self._writer.can_write(flow.lent[0].chunk):
            return _Step.DEVICE_BUSY
        filled = flow.lent.popleft()
        self._writer.write(filled.chunk, filled.data)
        flow.emptied, self._spare = filled.end, filled.data
        return _Step.MOVED
