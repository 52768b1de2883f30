"""Lets the threads that a publisher or a subscriber has in each process of a job talk at once.

The job's key-value store would have to be polled, and would not tell of a process's death.
"""

import collections
import itertools
import threading
import time

import jax

from jax_xhost._base import _store
from jax_xhost._base._errors import PeerError
from jax_xhost._link._consensus import Consensus
from jax_xhost._runtime._session import Session

_numbers: dict[str, "itertools.count[int]"] = collections.defaultdict(itertools.count)


class Crew:
    """A store for `Consensus`. What process 0 puts reaches all others, and the reverse."""

    def __init__(self, kind: str) -> None:
        """All processes make the crews of one kind in the same order. It waits for nobody."""
        self.name = f"{kind} {next(_numbers[kind])}"
        self.leads, size = jax.process_index() == 0, jax.process_count()
        self.ended = ""  # Why it can no longer be used.
        self._others = range(1, size) if self.leads else range(1)
        self._values: dict[str, str] = {}
        self._changed = threading.Condition()
        self._session = None
        if size > 1:
            names = [f"process {rank}" for rank in range(size)]
            store, route_to = _store.JobStore(), _store.coordinator_host()
            self._session = Session(
                self.name, jax.process_index(), names, store, route_to, listener=self._hear
            )

    def consensus(self, topic: str) -> Consensus:
        return Consensus(self, topic)

    def _hear(self, peer: int, note: bytes | None) -> None:
        with self._changed:
            if note is None:
                self.ended = self.ended or f"process {peer} of this job has closed or died"
            else:
                key, _, value = note.decode().partition("\n")
                self._values[key] = value
            self._changed.notify_all()

    def put(self, key: str, value: str) -> None:
        assert self._session
        for peer in self._others:
            try:
                self._session.native.send_note(peer, f"{key}\n{value}".encode())
            except ValueError as error:
                raise PeerError(self.ended or str(error)) from None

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
        with self._changed:
            self.ended = "it has been closed"
            self._changed.notify_all()
        if self._session:
            self._session.close(flush=False)
