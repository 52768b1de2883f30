"""The receiving half of staging: lends the core host buffers, and writes them to devices.

A group's program is launched as soon as the group has arrived, and nothing waits for it. So while a
device is busy, groups gather in its queue until the window is full, and then run in one turn. On an
idle device only a few buffers are ever in use.
"""

import collections
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jax_xhost import _native
from jax_xhost._memory._chunks import MOST_PROGRAMS_AT_ONCE, Chunk, Flow, Schedule
from jax_xhost._memory._pump import Step, count_staged
from jax_xhost._memory._writer import Writer

_GROUPS_ON_THE_WIRE = 2  # With one, the sender would have to pause whenever a program is launched.
_ALIGNMENT = 64  # At which a CPU client reads a host buffer where it lies.


class _Lent(NamedTuple):
    chunk: Chunk
    buffer: NDArray[np.uint8]
    end: int  # The bytes of its flow, up to and including this chunk.


class _Write(NamedTuple):
    """A group whose programs have been launched."""

    members: list[_Lent]
    receipts: list[Any]


class _Buffers:
    """Host memory up to a limit. It is used again, since fresh pages cost as much as a copy."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._spares = collections.defaultdict[int, list[NDArray[np.uint8]]](list)  # By size.
        self._in_use = self._allocated = 0

    def has_room(self, size: int) -> bool:
        return self._in_use + size <= self._limit

    def take(self, size: int) -> NDArray[np.uint8]:
        self._in_use += size
        if self._spares[size]:
            return self._spares[size].pop()  # The latest is likeliest to be in the caches.
        self._allocated += size
        for spares in self._spares.values():
            while spares and self._allocated > self._limit:
                self._allocated -= len(spares.pop())
        raw = np.empty(size + _ALIGNMENT, np.uint8)
        return raw[-raw.ctypes.data % _ALIGNMENT :][:size]

    def give_back(self, buffer: NDArray[np.uint8]) -> None:
        self._in_use -= len(buffer)
        self._spares[len(buffer)].append(buffer)


class Inflow:
    """The chunks that come from one peer."""

    def __init__(
        self, event: _native.Event, schedule: Schedule, flow: Flow, writer: Writer
    ) -> None:
        self._event, self._schedule, self._peer, self._writer = event, schedule, flow.peer, writer
        self._buffers = _Buffers(schedule.window)
        self._unwritten = collections.deque(schedule.groups[flow])
        self._lent: dict[int, _Lent] = {}  # By number, until their group is launched.
        self._writes: collections.deque[_Write] = collections.deque()
        self._end = 0
        self._wanted = self._through = self._emptied = 0  # As in JaxXhost_Staging.

    def step(self) -> Step:
        self._retire()
        self._exchange(0)
        moved = False
        while self._wanted > 0 and self._has_room():
            self._lend()
            moved = True
        if self._write_arrived() or moved:
            return Step.MOVED
        # While bytes are on their way, their arrival brings the next step soon enough.
        return Step.DEVICE_BUSY if self._writes and self._through == self._end else Step.IDLE

    def _exchange(self, address: int) -> None:
        """Lends the wanted chunk, if there is an address, and trades news with the core."""
        self._wanted, self._through = self._event.lend(self._peer, False, address, self._emptied)

    def _retire(self) -> None:
        """Takes back the buffers whose programs have ended. Raises if one of those has failed."""
        while self._writes and all(receipt.is_ready() for receipt in self._writes[0].receipts):
            members, receipts = self._writes.popleft()
            for receipt in receipts:
                receipt.block_until_ready()
            for chunk, buffer, _ in members:
                self._emptied += chunk.size
                self._buffers.give_back(buffer)

    def _has_room(self) -> bool:
        """Whether the wanted chunk may have a buffer now."""
        on_the_wire = self._end - self._through
        if on_the_wire >= _GROUPS_ON_THE_WIRE * self._schedule.group_size:
            return False
        if self._buffers.has_room(self._schedule.chunks[self._wanted].footprint):
            return True
        # Padding can make a group too large for the smallest window, and then it exceeds that.
        return not self._writes and not self._is_past(self._unwritten[0])

    def _lend(self) -> None:
        chunk = self._schedule.chunks[self._wanted]
        buffer = self._buffers.take(chunk.footprint)
        self._end += chunk.size
        self._lent[chunk.number] = _Lent(chunk, buffer, self._end)
        count_staged(chunk.size)
        self._exchange(buffer.ctypes.data)

    def _is_past(self, group: list[Chunk]) -> bool:
        """Whether the core wants no more of the group. It never asks for tied leaves."""
        return self._wanted < 0 or all(chunk.number < self._wanted for chunk in group)

    def _write_arrived(self) -> bool:
        """Launches the next group's programs, if all of it has arrived."""
        if len(self._writes) == MOST_PROGRAMS_AT_ONCE:
            return False
        if not (self._unwritten and self._is_past(group := self._unwritten[0])):
            return False
        numbers = [chunk.number for chunk in group if chunk.number in self._lent]
        if any(self._lent[number].end > self._through for number in numbers):
            return False
        self._unwritten.popleft()
        members = [self._lent.pop(number) for number in numbers]
        receipts = self._writer.write([(member.chunk, member.buffer) for member in members])
        self._writes.append(_Write(members, receipts))
        return True
