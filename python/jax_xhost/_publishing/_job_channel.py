"""Lets the processes of one publisher or subscriber talk to each other at once.

The job's key-value store would have to be polled, and would not tell of a process's death.
"""

import collections
import itertools
import threading
import time
from collections.abc import Callable

import jax

from jax_xhost._base import _store
from jax_xhost._base._errors import PeerError
from jax_xhost._runtime._session import Session

_numbers: dict[str, "itertools.count[int]"] = collections.defaultdict(itertools.count)
_MESSAGE, _VALUE = b"m", b"v"  # The first byte of a note.
# Values that nobody reads are left by calls that were interrupted. The oldest are forgotten.
_MAX_VALUES_PER_PROCESS = 64


class JobChannel:
    """What process 0 sends reaches all others, and what they send reaches it.

    It carries the messages of the protocol, and is also the store of the user's calls' `Consensus`.

    Attributes:
        inbox: The messages that have come.
        ended: Why it can no longer be used, or "".
    """

    def __init__(self, kind: str, wake: Callable[[], None]) -> None:
        """All processes make the channels of one kind in the same order. It waits for nobody."""
        self.name = f"{kind} {next(_numbers[kind])}"
        self.rank, self.size = jax.process_index(), jax.process_count()
        self.inbox: collections.deque[bytes] = collections.deque()
        self.ended = ""
        self._wake = wake
        self._others = range(1) if self.rank else range(1, self.size)
        self._values: dict[str, str] = {}
        self._changed = threading.Condition()
        self._session: Session | None = None

    def open(self) -> None:
        if self.size > 1:
            names = [f"process {rank}" for rank in range(self.size)]
            store, route_to = _store.JobStore(), _store.coordinator_host()
            self._session = Session(
                self.name, self.rank, names, store, route_to, listener=self._hear
            )

    def send(self, message: bytes) -> None:
        self._send_note(_MESSAGE + message)

    def put(self, key: str, value: str) -> None:
        self._send_note(_VALUE + f"{key}\n{value}".encode())

    def get(self, key: str, deadline: float) -> str | None:
        with self._changed:
            while key not in self._values and (left := deadline - time.monotonic()) > 0:
                if self.ended:
                    raise PeerError(self.ended)
                self._changed.wait(min(left, 3600))
            return self._values.pop(key, None)

    def delete(self, key: str) -> None:
        """Each value is read once, and is then gone."""

    def close(self) -> None:
        self._end("it has been closed")
        session, self._session = self._session, None  # It refers back to this object.
        if session:
            session.close(flush=False)

    def _send_note(self, note: bytes) -> None:
        if not (session := self._session):
            return
        try:
            for peer in self._others:
                session.native.send_note(peer, note)
        except ValueError as error:  # The session has closed.
            self._end(str(error))

    def _hear(self, peer: int, note: bytes | None) -> None:
        if note is None:
            self._end(f"process {peer} of this job has closed or died")
        elif note.startswith(_MESSAGE):
            self.inbox.append(note[1:])
            self._wake()
        else:
            key, _, value = note[1:].decode().partition("\n")
            with self._changed:
                self._values.setdefault(key, value)
                if len(self._values) > _MAX_VALUES_PER_PROCESS * self.size:
                    del self._values[next(iter(self._values))]
                self._changed.notify_all()

    def _end(self, why: str) -> None:
        with self._changed:
            self.ended = self.ended or why
            self._changed.notify_all()
        self._wake()
