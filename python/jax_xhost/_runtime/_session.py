"""A session of the core: this job's, or a link's."""

import collections
import contextlib
import dataclasses
import itertools
import json
import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from jax_xhost import _native
from jax_xhost._base import _abi, _settings
from jax_xhost._base._errors import Failure, TransferError, make_error, printable
from jax_xhost._base._settings import logger
from jax_xhost._runtime._repeats import Repeats
from jax_xhost._tree import _placement
from jax_xhost._tree._tiling import Place

COUNTERS = ("transfers", "bytes_sent", "bytes_received")
# Causes to remember. Of an older one, a late error would be raised again; and an older
# cancellation that nobody has asked about is never raised.
_MAX_CAUSES = 1024

numbers = itertools.count(1)  # Of the calls of all sessions.

# Gets each note of a peer, and None once that is lost, on the session's thread.
Listener: TypeAlias = Callable[[int, bytes | None], None]


class Pending(Protocol):
    """What a session needs of a `Turn`."""

    _id: int

    def _advance(self) -> None: ...
    def _outwait(self) -> None: ...
    def _error(self, failure: Failure) -> TransferError: ...


class Session:
    """Keeps each transfer's memory alive until the core has finished with it."""

    def __init__(
        self,
        name: str,
        rank: int,
        peer_names: Sequence[str],
        store: Any,
        route_to: str | None,
        encrypt: bool = False,
        listener: Listener | None = None,
    ) -> None:
        """With a `listener` it works in the background: no call of the user's waits for its
        transfers, or raises their errors."""
        settings = _settings.current()
        self.encrypted = encrypt or settings.encrypt  # On a link, the same in all of its processes.
        settings = dataclasses.replace(settings, encrypt=self.encrypted)
        self.native = _native.Session(
            name, rank, peer_names, store, _placement.cuda_ordinals(), settings, route_to
        )
        self.here, self.listener = Place(rank, ()), listener
        self._list = background if listener else sessions
        self.labels: Sequence[int | str] = range(len(peer_names))  # Of the peers, for users.
        self.identity = name  # The same in all of this job's processes, and in no other session.
        self.pending: dict[int, Any] = {}
        self.repeats = Repeats()
        self.closed = False
        self.ending = threading.RLock()  # Held to end a transfer's loans, or to record its error.
        self._reports: dict[int, int] = {}  # The ids of calls that need a look.
        self._unreported: dict[int, tuple[Pending, Failure]] = {}  # By cause.
        self._cancellations: collections.deque[int] = collections.deque()  # Some of those causes.
        self._reported: dict[int, int] = {}  # By cause, the first transfer that it does not cover.
        self._finishing = threading.Lock()  # Taken for good by the first thread to close it.
        self._thread = threading.Thread(target=self._serve, name="jax_xhost", daemon=True)
        self._thread.start()
        self._list.append(self)

    def _serve(self) -> None:
        """Binds calls, releases sources and logs errors while the program is busy elsewhere."""
        while (notice := self.native.next_notice())[0] != _abi.CLOSED:
            kind, peer, text = notice
            try:
                if kind == _abi.REPORTS:
                    self.reap()
                elif self.listener and kind in (_abi.NOTE, _abi.PEER_LOST):
                    self.listener(peer, text if kind == _abi.NOTE else None)
                else:
                    level = logging.WARNING if kind == _abi.WARNING else logging.DEBUG
                    logger.log(level, "%s", printable(text.decode(errors="replace")))
            except Exception:
                logger.exception("internal error while serving transfers")

    def stats(self) -> dict[str, Any]:
        return dict(json.loads(self.native.stats()))

    def reap(self) -> None:
        """Advances the calls that the core has reported.

        A report stays until it has been dealt with, so nothing waits for a thread that has taken
        one: not another thread, and not a signal handler that has interrupted it.
        """
        try:
            if self.native.collect(self._reports):
                self._advance_reported()
        except BaseException:  # After Ctrl-C, nobody may come here for a long time.
            self._advance_reported()
            raise

    def _advance_reported(self) -> None:
        for key, number in self._reports.copy().items():
            if turn := self.pending.get(number):
                turn._advance()
            self._reports.pop(key, None)

    def record(self, turn: Pending, failure: Failure) -> bool:
        """Keeps a failure for `synchronize` to raise. False if its cause is known already."""
        code, _, _, cause, cancelled = failure
        if self.listener or cause in self._unreported or turn._id < self._reported.get(cause, 0):
            return False
        if code == _abi.CANCELLED:  # By this process, which needs no telling.
            return cancelled
        self._unreported[cause] = turn, failure
        if cancelled:
            self._cancellations.append(cause)
            if len(self._cancellations) > _MAX_CAUSES:
                self._unreported.pop(self._cancellations.popleft(), None)
        return True

    def report(self, failure: Failure, dsts: Any) -> TransferError:
        """The exception for a failure. Its cause is now reported for every transfer started so far.

        That includes those which it is yet to reach.
        """
        _, _, peer, cause, _ = failure
        self.reap()
        with self.ending:
            self._unreported.pop(cause, None)
            if cause:
                self._reported[cause] = next(numbers)
                if len(self._reported) > _MAX_CAUSES:
                    del self._reported[next(iter(self._reported))]
        return make_error(failure, self.labels[peer] if peer >= 0 else None, dsts)

    def wait_for_all(self) -> None:
        for turn in list(self.pending.values()):
            turn._outwait()

    def raise_unreported(self) -> None:
        for turn, failure in list(self._unreported.values()):
            raise turn._error(failure)

    def close(self, flush: bool) -> None:
        """With `flush`, sends first end under their timeouts. Unmatched receives never do."""
        if self.closed:
            return
        try:
            while flush and not self.native.flush(0.02):
                self.reap()
        finally:
            self.closed = True
            self.native.close()
            if self._finishing.acquire(blocking=False):
                self._finish()

    def _finish(self) -> None:
        if self._thread is not threading.current_thread():
            # A signal handler may have come here from under a lock for which the thread waits.
            self._thread.join(1)
        self.repeats.forget()
        for turn in list(self.pending.values()):
            turn._advance()
        counters = self.stats()
        closed_counters.update({name: counters[name] for name in COUNTERS})
        if self._unreported:  # First, so that `synchronize` always finds it in one of the two.
            closed_with_errors.append(self)
        with contextlib.suppress(ValueError):
            self._list.remove(self)


sessions: list[Session] = []  # Those that are open,
background: list[Session] = []  # apart from these.
closed_with_errors: collections.deque[Session] = collections.deque(maxlen=16)
closed_counters: collections.Counter[str] = collections.Counter()


def reap_all() -> None:
    for session in sessions.copy():
        session.reap()
