"""A fetch, as its caller sees it."""

import functools
import threading
import time
import weakref
from typing import Any

from jax_xhost._base._errors import (
    MismatchError,
    PeerError,
    TransferError,
    TransferTimeout,
    printable,
)
from jax_xhost._base._settings import logger
from jax_xhost._publishing._fetch_request import FetchRequest
from jax_xhost._publishing._open_request import OpenRequest
from jax_xhost._publishing._protocol import _messages as m
from jax_xhost._publishing._protocol._receiver import LocalFetch
from jax_xhost._publishing._subscriber_loop import SubscriberLoop
from jax_xhost._runtime import _futures, _lifecycle, _tallies
from jax_xhost._runtime._transfer import Transfer
from jax_xhost._runtime._vote import unanimous

_ERRORS = {"mismatch": MismatchError, "refused": PeerError, "timeout": TransferTimeout}
_TALLIED_AS = {"refused": "peer_failed", "broken": "peer_failed"}  # The names that the core uses.
# Of the failed fetches that nobody has asked about, `synchronize` raises at most this many.
_MAX_UNREPORTED = 1024
_MAX_TEXT = 10_000


class Outcome:
    """How a fetch has ended. It holds no array, so a fetch that is dropped frees its own."""

    def __init__(self, request: FetchRequest | OpenRequest) -> None:
        self.began = time.monotonic()
        self.ended = threading.Event()
        self.version: int | None = None
        self.failure: m.Failure | None = None
        self.waiters = 0  # While somebody waits, a failure is raised there and not logged.
        self.futures: _futures.Waiting = {}  # These count as waiting too.
        self.request = weakref.ref(request)


class Outcomes:
    """Those of one subscriber's fetches that are running, or whose failure nobody has seen.

    Attributes:
        quiet: Set when the subscriber closes, since failures are then no news.
    """

    def __init__(self, loop: SubscriberLoop) -> None:
        self.quiet = False
        self._loop = loop
        self._open: dict[Outcome, None] = {}  # Oldest first.

    def add(self, outcome: Outcome) -> None:
        self._open[outcome] = None
        if len(self._open) > _MAX_UNREPORTED:
            self.forget(next(each for each in self._open.copy() if each.ended.is_set()))

    def forget(self, outcome: Outcome) -> None:
        self._open.pop(outcome, None)

    def end(self, outcome: Outcome, version: int | None, failure: m.Failure | None) -> None:
        outcome.version, outcome.failure = version, failure
        how = _TALLIED_AS.get(failure.kind, failure.kind) if failure else "ok"
        key = _tallies.Key(self._loop.source_name, "fetch", how)
        _tallies.record(key, time.monotonic() - outcome.began)
        if not failure:
            self.forget(outcome)
        elif failure.kind != "cancelled" and not (outcome.waiters or outcome.futures or self.quiet):
            logger.error("a fetch failed: %s", printable(failure.text, _MAX_TEXT))
        outcome.ended.set()
        if outcome.futures:
            self._loop.after_step.append(functools.partial(_futures.complete, outcome.futures))

    def wait(self, outcome: Outcome, seconds: float) -> bool:
        """Whether it ended in time. Raises its error."""
        if not outcome.ended.is_set():
            _lifecycle.refuse_if_forked()
            outcome.waiters += 1
            try:
                if not outcome.ended.wait(min(seconds, threading.TIMEOUT_MAX)):
                    return False
            finally:
                outcome.waiters -= 1
        if outcome.failure:
            self.forget(outcome)
            raise self._error(outcome, outcome.failure)
        return True

    def wait_for_all(self) -> None:
        for outcome in self._open.copy():
            self.wait(outcome, threading.TIMEOUT_MAX)

    def _error(self, outcome: Outcome, failure: m.Failure) -> TransferError:
        """A new one each time. One that was kept would keep its traceback, and so the fetch."""
        error = _ERRORS.get(failure.kind, TransferError)(printable(failure.text, _MAX_TEXT))
        error.peer, error.cancelled = self._loop.address, failure.kind == "cancelled"
        if request := outcome.request():
            error.dsts = request.tree(whole=False)
        return error


class Fetch(Transfer):
    """A `Transfer` of one published version, from `Subscriber.fetch`.

    It ends when all of the job's processes have the same whole version, or fails in all of them.
    """

    def __init__(
        self,
        loop: SubscriberLoop,
        outcomes: Outcomes,
        number: int,
        request: FetchRequest | OpenRequest,
        wish: m.Wish,
    ) -> None:
        self._loop, self._outcomes, self._request = loop, outcomes, request
        self._outcome = Outcome(request)
        self._ended_everywhere = False
        on_end = functools.partial(outcomes.end, self._outcome)
        self._local = LocalFetch(number, wish, request, on_end, self._outcome.began, request.bases)
        loop.between_steps(self._begin)

    def _begin(self) -> None:
        if failure := self._loop.failure():
            self._local.on_end(None, failure)
        else:
            self._loop.member.receiver.begin(self._local)
            self._outcomes.add(self._outcome)

    @property
    def version(self) -> int | None:
        """The version that `result()` holds, or `None` until the fetch has succeeded."""
        return self._outcome.version

    def result(self, *, timeout: float | None = None) -> Any:
        """Waits as `wait` does, and returns the destinations with the values of one version.

        Args:
            timeout: The most seconds to wait in this call. The fetch goes on afterwards.
        """
        self.wait(timeout=timeout)
        return self._request.tree(whole=True)

    def progress(self) -> tuple[int, int]:
        """Returns the bytes received and their total. It goes back if the fetch starts again."""
        each = [transfer.progress() for transfer in list(self._local.transfers)]
        return sum(done for done, _ in each), sum(total for _, total in each)

    def cancel(self) -> Any:
        """Stops the fetch if no byte has arrived yet. Later fetches are not affected.

        This job's other processes get a `TransferError` whose `cancelled` is true.

        Returns:
            The destinations, unchanged, or `()` if there are none. `None` if it is too late.
        """
        _lifecycle.refuse_if_forked()
        if not self._loop.between_steps(lambda: self._loop.member.receiver.cancel(self._local)):
            return None
        self._outcomes.forget(self._outcome)
        return () if isinstance(self._request, OpenRequest) else self._request.tree(whole=False)

    def __repr__(self) -> str:
        done, total = self.progress()
        return f"<Fetch from {self._loop.address}, version {self.version}, {done} of {total} bytes>"

    def _wait_until_ended(self, seconds: float) -> bool:
        return self._outcomes.wait(self._outcome, seconds)

    def _waiting_futures(self) -> _futures.Waiting:
        return self._outcome.futures

    def _has_ended(self) -> bool:
        if not (ended := self._outcome.ended.is_set()):
            _lifecycle.refuse_if_forked()
        return ended

    def _has_ended_everywhere(self, ended_here: bool) -> bool:
        if not self._ended_everywhere:
            channel = self._loop.channel
            topic = f"{channel.name} fetch {self._local.number}".encode()
            self._ended_everywhere = unanimous(ended_here, frozenset(range(channel.size)), topic)
        return self._ended_everywhere
