"""A session of the core: this job's, or a link's. It owns the threads, and the calls under way."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import json
import logging
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from jax_xhost import _native
from jax_xhost._base import _abi, _settings, _workers
from jax_xhost._base._errors import TransferError, make_error, printable
from jax_xhost._base._settings import logger
from jax_xhost._native import Failure
from jax_xhost._runtime import _tallies
from jax_xhost._runtime._failures import Failures
from jax_xhost._tree import _placement
from jax_xhost._tree._tiling import Place

COUNTERS = ("transfers", "bytes_sent", "bytes_received")
# A program that makes more kinds of call in turn prepares and compiles again. Each that is kept
# holds its plan and its compiled programs, about 300 KiB for a single array.
_MAX_PREPARED = 256
# A signal handler may close a session from under a lock for which one of its threads is waiting.
# So closing waits only this long for them. At exit, any that are left are joined.
_JOIN_SECONDS = 1
# A sender that has called agrees within moments, unless it is stopped or waits for another process
# that has not called. Closing gives it this long, since a receive's own timeout may be infinite.
_AGREEMENT_SECONDS = 5

numbers = itertools.count(1)  # Of the calls of all sessions.

# Gets each note of a peer, and None once that is lost, on the session's thread.
Listener: TypeAlias = Callable[[int, bytes | None], None]


class PeerInfo(NamedTuple):
    label: int | str  # Its process index or, if it belongs to another job, its address.
    job_name: str | None  # None inside this job.


def preparer() -> "functools._lru_cache_wrapper[Any]":
    """A function that gives the `PreparedCall` for a `Signature`, with a cache of its own."""
    return functools.lru_cache(maxsize=_MAX_PREPARED)(lambda each: each.scope.prepare(each))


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
        self.peer_name: str | None = None  # On a link, what the other job is called.
        self.identity = name  # The same in all of this job's processes, and in no other session.
        self.pending: dict[int, Any] = {}  # By number, the `Turn`s whose memory the core may use.
        self.prepare = preparer()
        self.failures = Failures(wanted=listener is None)
        self.closed = False
        self.tallied = False  # Whether its tallies have been added to the settled ones.
        self.ending = threading.RLock()  # Held to end a transfer's loans, or to record its error.
        self._reports: dict[int, int] = {}  # The ids of calls that need a look.
        self._finishing = threading.Lock()  # Taken for good by the first thread to close it.
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.native.close)
            self.workers = _workers.Workers()
            on_failure.callback(self.workers.stop)
            self._thread = _workers.start_thread("jax_xhost", self._serve)
            on_failure.pop_all()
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

    def describe_peer(self, peer: int) -> PeerInfo | None:
        """Of a peer as the core numbers them. None if it has left."""
        return PeerInfo(self.labels[peer], self.peer_name)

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
                turn.advance()
            self._reports.pop(key, None)

    def report(self, failure: Failure, dsts: Any, advice: str = "") -> TransferError:
        """The exception for a failure, whose cause now counts as reported for all calls so far."""
        self.reap()
        with self.ending:
            self.failures.mark_reported(failure.cause, next(numbers))
        peer = self.describe_peer(failure.peer) if failure.peer >= 0 else None
        return make_error(failure, peer.label if peer else None, dsts, advice)

    def wait_for_all(self) -> None:
        for turn in list(self.pending.values()):
            turn.wait_until_released()

    def raise_unreported(self) -> None:
        if unreported := self.failures.oldest():
            turn, failure = unreported.call(), unreported.failure
            raise turn.error(failure) if turn else self.report(failure, None)

    def close(self, flush: bool) -> None:
        """With `flush`, it first waits for the sends and for the receives that are matched."""
        if self.closed:
            return
        try:
            if flush:
                self._let_matched_receives_agree()
            while flush and not self.native.flush(0.02):
                self.reap()
        finally:
            self.closed = True
            self.native.close()
            if self._finishing.acquire(blocking=False):
                self._finish()

    def _let_matched_receives_agree(self) -> None:
        """The core's flush cancels every receive on which the two ends have not agreed yet."""
        matched = []
        for turn in list(self.pending.values()):
            if turn.is_matched_receive():  # It may have been matched during an earlier one's wait.
                turn.bind_when_free()
                matched.append(turn)
        deadline = time.monotonic() + _AGREEMENT_SECONDS
        for turn in matched:
            turn.wait(_abi.AGREED, max(deadline - time.monotonic(), 0))

    def _finish(self) -> None:
        self.workers.stop()
        _workers.join([self._thread, *self.workers.threads], _JOIN_SECONDS)
        self.prepare.cache_clear()
        for turn in list(self.pending.values()):
            turn.advance()
        counters = self.stats()
        closed_counters.update({name: counters[name] for name in COUNTERS})
        with _tallies.lock:
            _tallies.add_rows(_tallies.settled, counters["tallies"])
            self.tallied = True
        # It joins one list before it leaves the other, so that `synchronize` always finds it.
        if self.failures.oldest():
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
