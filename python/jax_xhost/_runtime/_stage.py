"""Lends the core host buffers for a staged call, a few at a time for each peer.

Sources are read on one thread and destinations written on another, while the core moves the chunks
between. Each peer has buffers of its own, so a late one holds up no other.
"""

import collections
import dataclasses
import threading
from collections.abc import Callable, Sequence

from jax_xhost import _native
from jax_xhost._base import _abi
from jax_xhost._base._errors import reason_of
from jax_xhost._memory import _chunks, _staged
from jax_xhost._memory._backend import Destinations
from jax_xhost._memory._chunks import Chunk
from jax_xhost._memory._shards import DeviceSources
from jax_xhost._memory._staged import Bytes
from jax_xhost._plan._halves import Planned
from jax_xhost._tree._leaf import Side

counted: collections.Counter[str] = collections.Counter()
_counting = threading.Lock()


@dataclasses.dataclass
class _Flow:
    peer: int
    lent: collections.deque[tuple[int, Chunk, Bytes]]  # Each with the count of bytes at its end.
    end: int = 0
    emptied: int = 0
    next: int = 0  # As in JaxXhost_Staging.


class _Pump:
    """Takes steps while any of them does something. It has a thread only meanwhile."""

    def __init__(self, event: _native.Event, peers: list[int]) -> None:
        self.flows = [_Flow(peer, collections.deque()) for peer in peers]
        self.running = threading.Lock()
        self._event, self._wanted = event, False

    def poke(self, step: Callable[[_Flow], bool]) -> None:
        self._wanted = True
        if self.flows and not self.running.locked():
            threading.Thread(
                target=self._run, args=(step,), name="jax_xhost stage", daemon=True
            ).start()

    def _run(self, step: Callable[[_Flow], bool]) -> None:
        while self._wanted and self.running.acquire(blocking=False):
            try:
                self._wanted = False
                while sum(map(step, self.flows)):
                    pass
            except Exception as error:
                self._event.fail(_abi.SYSTEM, f"staging failed: {reason_of(error)}")
            finally:
                self.running.release()


class Stage:
    """Its buffers must outlive the call's turn."""

    def __init__(
        self,
        event: _native.Event,
        planned: Planned,
        src: Side | None,
        parts: list[tuple[Sequence[int], Destinations]],
        budget: float,
    ) -> None:
        self._event, self._src, self._dst = event, src, planned.dst
        self._chunks, routes, size, self.program = _chunks.cut(planned, src, budget)
        self.numbers = range(1, len(self._chunks) + 1)
        self._window = (_chunks.AHEAD - 1) * size  # Up to which one more chunk is lent.
        self._reading = _Pump(event, [peer for peer, reads in routes if reads])
        self._writing = _Pump(event, [peer for peer, reads in routes if not reads])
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

    def join(self, seconds: float) -> None:
        """A thread that is inside JAX when the interpreter exits would abort the process."""
        for pump in (self._reading, self._writing):
            if pump.running.acquire(timeout=seconds):
                pump.running.release()

    def _lend(self, flow: _Flow, chunk: Chunk, data: Bytes, reads: bool) -> None:
        flow.end += chunk.size
        flow.lent.append((flow.end, chunk, data))
        with _counting:
            counted["staged"] += chunk.size
        self._event.lend(flow.peer, reads, data.ctypes.data, 0)

    def _read(self, flow: _Flow) -> bool:
        flow.next, through = self._event.lend(flow.peer, True, 0, 0)
        while flow.lent and flow.lent[0][0] <= through:
            flow.lent.popleft()
        chunk = self._chunks.get(flow.next)
        given = chunk and self._sources.get(chunk.leaf)
        if not (chunk and given and self._src) or flow.end - through > self._window:
            return False
        self._lend(flow, chunk, _staged.read(*given, self._src.leaves[chunk.leaf], chunk), True)
        return True

    def _write(self, flow: _Flow) -> bool:
        flow.next, through = self._event.lend(flow.peer, False, 0, flow.emptied)
        if (chunk := self._chunks.get(flow.next)) and flow.end - flow.emptied <= self._window:
            size, spare = _staged.buffer_size(self._dst.leaves[chunk.leaf], chunk), self._spare
            self._spare = None
            fits = spare is not None and len(spare) == size
            self._lend(
                flow,
                chunk,
                spare if fits and spare is not None else _staged.new_buffer(size),
                False,
            )
        elif flow.lent and flow.lent[0][0] <= through:
            end, chunk, data = flow.lent.popleft()
            self._writer.write(chunk, data)
            flow.emptied, self._spare = end, data
        else:
            return False
        return True
