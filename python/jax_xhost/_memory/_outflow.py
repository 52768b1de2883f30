"""The sending half of staging: reads chunks from devices, and lends them to the core.

On a busy device, all the groups that fit the window are launched together, so they wait in its
queue once and not one after another. A chunk that is a whole shard needs no program at all.
"""

import collections
import dataclasses
import heapq
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from jax_xhost import _native
from jax_xhost._base import _compat
from jax_xhost._memory import _packing
from jax_xhost._memory._chunks import MOST_PROGRAMS_AT_ONCE, Chunk, Flow, Schedule
from jax_xhost._memory._pump import Step, count_staged
from jax_xhost._memory._shards import DeviceSources
from jax_xhost._tree._leaf import Side

_DELETED = "a source was deleted or donated while it was being staged; call wait() before that"
# A device counts as busy while our programs take longer than this from launch to end. Otherwise
# only a few groups are read ahead, since more would only take fresh memory, which is slow to touch.
_BUSY_SECONDS = 0.03
_GROUPS_AHEAD_WHEN_IDLE = 4


@dataclasses.dataclass(frozen=True)
class Given:
    """Where a leaf of the call is among the batches of sources."""

    sources: DeviceSources
    index: int

    def locate(self, chunk: Chunk) -> _packing.Source:
        return self.sources.locate(self.index, chunk.places[0], chunk.box)


@dataclasses.dataclass
class _Lent:
    """A chunk that the core has."""

    data: NDArray[np.uint8]
    footprint: int
    end: int  # The bytes of its flow, up to and including this chunk.


class _Running(NamedTuple):
    """A program that has not been seen to end."""

    result: Any
    launched_at: float


def pack_launches(sources: list[_packing.Source]) -> Iterator[tuple[list[int], _packing.Launch]]:
    """The programs that cut these boxes, each with the positions of its boxes in the list."""
    by_memory = collections.defaultdict(list)
    for at, (shard, box) in enumerate(sources):
        if not box.is_all_of(shard.shape):
            by_memory[shard.sharding].append(at)
    for members in by_memory.values():
        yield members, _packing.pack([sources[at] for at in members])


class Outflow:
    """The chunks that go to one peer. Only `close` may be called while a `step` runs."""

    def __init__(
        self,
        event: _native.Event,
        schedule: Schedule,
        flow: Flow,
        side: Side,
        given: dict[int, Given],
    ) -> None:
        """`given` is by leaf, and gains entries as the sources are made."""
        self._event, self._peer, self._side = event, flow.peer, side
        self._schedule, self._given = schedule, given
        # A heap, by the number of each group's first chunk.
        self._unread = [(_first_number(group), group) for group in schedule.groups[flow]]
        self._reads: dict[int, Any] = {}  # By number, the arrays that are on their way to the host.
        self._running: collections.deque[_Running] = collections.deque()
        self._is_device_busy = False
        self._lent: collections.deque[_Lent] = collections.deque()
        self._lending = threading.RLock()  # Guards `_lent`.
        self._footprint = 0  # Of `_reads` and `_lent`.
        self._end = 0
        self.wanted = 0  # The next chunk that lacks memory: JaxXhost_Staging's `next`.

    def step(self) -> Step:
        self._exchange(0)
        self._watch_device()
        self._drop_unneeded()
        if self.wanted <= 0:  # The two ends have yet to agree, or there is nothing more to do.
            return Step.IDLE
        with jax.transfer_guard("allow"):
            moved = self._launch()
            while self.wanted in self._reads and _is_ready(self._reads[self.wanted]):
                self._exchange(self._fetch())
                moved = True
        if moved:
            return Step.MOVED
        return Step.DEVICE_BUSY if self.wanted in self._reads or self._running else Step.IDLE

    def close(self) -> None:
        """Lets go of the sources' memory, which on CPU could otherwise not be donated in place."""
        with self._lending:
            self._lent.clear()

    def _exchange(self, address: int) -> None:
        """Lends the wanted chunk, if there is an address, and drops those that have left."""
        self.wanted, through = self._event.lend(self._peer, True, address, 0)
        with self._lending:
            while self._lent and self._lent[0].end <= through:
                self._footprint -= self._lent.popleft().footprint

    def _watch_device(self) -> None:
        """Forgets the programs that have ended, and judges the device by how long they take."""
        long_ago = time.monotonic() - _BUSY_SECONDS
        while self._running and _is_ready(self._running[0].result):
            self._is_device_busy &= self._running.popleft().launched_at < long_ago
        if self._running and self._running[0].launched_at < long_ago:
            self._is_device_busy = True

    def _window(self) -> int:
        few = _GROUPS_AHEAD_WHEN_IDLE * self._schedule.group_size
        return self._schedule.window if self._is_device_busy else min(few, self._schedule.window)

    def _drop_unneeded(self) -> None:
        # The core skips tied leaves, but they may have been read ahead.
        for number in [n for n in self._reads if not 0 < self.wanted <= n]:
            del self._reads[number]
            self._footprint -= self._schedule.chunks[number].footprint
        # What is left of their groups moves back, or it could keep the wanted chunk waiting.
        while self._unread and self._unread[0][0] < self.wanted:
            _, group = heapq.heappop(self._unread)
            if rest := [chunk for chunk in group if chunk.number >= self.wanted]:
                heapq.heappush(self._unread, (_first_number(rest), rest))

    def _launch(self) -> bool:
        """Starts to read the next group, if it has sources and there is room for it."""
        if not self._unread or len(self._running) >= MOST_PROGRAMS_AT_ONCE:
            return False
        chunks, later = self._split_at_batch(self._unread[0][1])
        footprint = sum(chunk.footprint for chunk in chunks)
        is_stalled = not self._lent and self.wanted not in self._reads
        fits = self._footprint + footprint <= self._window() or is_stalled
        if not (chunks and fits):
            return False
        heapq.heappop(self._unread)
        if later:
            heapq.heappush(self._unread, (_first_number(later), later))
        sources = [self._given[chunk.leaf].locate(chunk) for chunk in chunks]
        arrays = self._start_reading(sources)
        self._reads.update(zip((chunk.number for chunk in chunks), arrays, strict=True))
        self._footprint += footprint
        return True

    def _split_at_batch(self, group: list[Chunk]) -> tuple[list[Chunk], list[Chunk]]:
        """The chunks of the group's first batch of sources, if that is here, and the others.

        A group cannot wait for all its batches, as one may not be made until another has left.
        """
        first = self._given.get(self._schedule.chunks[_first_number(group)].leaf)
        now: list[Chunk] = []
        later: list[Chunk] = []
        for chunk in group:
            given = self._given.get(chunk.leaf)
            (now if first and given and given.sources is first.sources else later).append(chunk)
        return now, later

    def _start_reading(self, sources: list[_packing.Source]) -> list[Any]:
        """An array for each box, whose copy to the host is under way."""
        if any(source.shard.is_deleted() for source in sources):
            raise ValueError(_DELETED)
        packed: dict[int, Any] = {}
        for members, launch in pack_launches(sources):
            packed |= dict(zip(members, launch.run(), strict=True))
            self._running.append(_Running(packed[members[0]], time.monotonic()))
        # An array keeps its host copy for as long as it lives, so a shard gets a new handle.
        arrays = [
            packed[at] if at in packed else _compat.new_handle(source.shard)
            for at, source in enumerate(sources)
        ]
        for array in arrays:
            array.copy_to_host_async()
        return arrays

    def _fetch(self) -> int:
        """Counts the wanted chunk as lent, and returns its address. Only `_lent` keeps its view."""
        chunk, array = self._schedule.chunks[self.wanted], self._reads.pop(self.wanted)
        bits = self._side.leaves[chunk.leaf].bits
        if array.is_deleted():
            raise ValueError(_DELETED)
        # The host copy of a whole shard has the order of dimensions that the device chose.
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        if bits < 8:
            spread = np.resize(data, (chunk.size, 8 // bits)) & (1 << bits) - 1
            data = np.bitwise_or.reduce(spread << np.arange(0, 8, bits, dtype=np.uint8), axis=1)
        self._end += chunk.size
        with self._lending:
            self._lent.append(_Lent(data, chunk.footprint, self._end))
        count_staged(chunk.size)
        return int(data.ctypes.data)


def _first_number(group: list[Chunk]) -> int:
    return min(chunk.number for chunk in group)


def _is_ready(array: Any) -> bool:
    return bool(array.is_deleted() or array.is_ready())
