"""The jobs that have connected to a listener, and wait for its `accept`.

A job may be stopped while it waits, and joining with it would then hold up `accept`. So the
listener first calls it up, and takes only a job whose processes have all just answered:

    listener: CALL      connector: ANSWER      listener: ENTER, or later CALL again
"""

import contextlib
import dataclasses
import functools
import math
import selectors
import threading
import time

from jax_xhost._base import _workers
from jax_xhost._link._acceptor import Acceptor
from jax_xhost._link._handshake import Credentials
from jax_xhost._link._reactor import Reactor
from jax_xhost._link._wire import Wire

CALL, ANSWER, ENTER = b"?", b"!", b">"

_MAX_WAITING = 512  # A job that is dropped connects again.
# The first job has this long to answer before those behind it are called too.
_HEAD_START_SECONDS = 0.05
# How long a job's answer is waited for, even past the timeout. It must cover a round trip.
_ANSWER_SECONDS = 1.0
_JOIN_SECONDS = 5.0


@dataclasses.dataclass
class _Waiting:
    called_at: float | None = None  # While it owes an answer.
    answered_at: float = -math.inf


class WaitingRoom:
    """Jobs are authenticated on a thread of its own, whether or not anybody is accepting."""

    def __init__(self, address: str, credentials: Credentials) -> None:
        self._changed = threading.Condition()  # Guards what follows.
        self._waiting: dict[Wire, _Waiting] = {}  # Oldest first.
        self._closed = False
        self._owner = threading.Lock()  # Taken for good by whoever is to close the sockets.
        self._threads: list[threading.Thread] = []
        self._reactor = Reactor()
        try:
            self.acceptor = Acceptor(address, credentials, self._reactor.selector, self._add)
        except BaseException:
            self._reactor.close()
            raise

    def start(self) -> None:
        self._threads.append(_workers.start_thread("jax_xhost listener", self._run))

    def take(self, deadline: float) -> Wire | None:
        """The job that has waited longest and answers. None at the deadline, or when closed."""
        began = time.monotonic()
        with self._changed:
            while not self._closed:
                now = time.monotonic()
                for wire, state in self._waiting.items():
                    if state.answered_at >= began:
                        self._remove(wire)
                        return wire
                wake = self._call_up(began, now)
                called = any((s.called_at or -math.inf) >= began for s in self._waiting.values())
                limit = max(deadline, began + _ANSWER_SECONDS) if called else deadline
                if now >= limit:
                    break
                self._changed.wait(min(wake, limit, now + 3600) - now)
        return None

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._reactor.wake()
        if self._owner.acquire(blocking=False):  # The thread has not started, and now will not.
            self._close_sockets()
        # A signal handler may have come here from under the lock for which the thread waits.
        _workers.join(self._threads, _JOIN_SECONDS)

    def _call_up(self, began: float, now: float) -> float:
        """Calls the jobs whose turn it is, and returns when it is the next one's."""
        head_start = began + _HEAD_START_SECONDS
        for wire, state in self._waiting.items():
            if state.called_at is None:
                state.called_at = now
                with contextlib.suppress(OSError):  # The thread will find it closed.
                    wire.write(CALL)
            if state.called_at >= began and now < head_start:
                return head_start
        return math.inf

    def _run(self) -> None:
        if not self._owner.acquire(blocking=False):
            return
        try:
            while not self._closed:
                self._reactor.poll(self.acceptor.tick())
        finally:
            self._close_sockets()

    def _close_sockets(self) -> None:
        self.acceptor.close()
        with self._changed:
            for wire in self._waiting:
                wire.close()
            self._waiting.clear()
            self._reactor.close()

    def _add(self, wire: Wire) -> None:
        with self._changed:
            if len(self._waiting) == _MAX_WAITING:
                self._remove(oldest := next(iter(self._waiting)))
                oldest.close()
            self._waiting[wire] = _Waiting()
            hear = functools.partial(self._hear, wire)
            self._reactor.selector.register(wire.socket, selectors.EVENT_READ, hear)
            self._changed.notify_all()

    def _hear(self, wire: Wire) -> None:
        with self._changed:
            if wire not in self._waiting:
                return
            try:
                answered = wire.socket.recv(1) == ANSWER
            except BlockingIOError:
                return
            except OSError:
                answered = False
            if answered:
                self._waiting[wire] = _Waiting(answered_at=time.monotonic())
            else:
                self._remove(wire)
                wire.close()
            self._changed.notify_all()

    def _remove(self, wire: Wire) -> None:
        self._reactor.selector.unregister(wire.socket)
        del self._waiting[wire]
