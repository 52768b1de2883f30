"""The sampler's end: it fetches one whole version at a time, the newest."""

import contextlib
import itertools
import threading
import time
import weakref
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.profiler import TraceAnnotation

from jax_xhost._base import _compat, _settings
from jax_xhost._base._errors import TransferError, TransferTimeout, reason_of
from jax_xhost._base._settings import logger
from jax_xhost._link import _line
from jax_xhost._link._attempts import Attempts
from jax_xhost._link._consensus import Cancelled, deadline_after
from jax_xhost._link._server import MAX_FETCHES, in_background
from jax_xhost._link._subscription import Subscription
from jax_xhost._link._wanted import Wanted
from jax_xhost._runtime import _lifecycle
from jax_xhost._runtime._call import DEFAULT_BUDGET, parse_budget
from jax_xhost._runtime._transfer import Transfer
from jax_xhost._runtime._vote import unanimous
from jax_xhost._tree import _trees
from jax_xhost._tree._rows import Axis, Index


class Fetch(Transfer):
    """It ends when all of the job's processes have one whole version, or fails in all of them.

    Attributes:
        version: The one that `result()` holds; None until then.
    """

    def __init__(self, attempts: Attempts, wanted: Wanted, home: Subscription, name: str) -> None:
        self.version: int | None = None
        self._attempts, self._wanted, self._peer = attempts, wanted, home.address
        self._tag, self._ended, self._ending = name.encode(), threading.Event(), threading.Lock()
        self._failure: TransferError | None = None
        self._done_everywhere, self._waiters = False, 0
        _lifecycle.waits.append(self.wait)
        self._thread = in_background("fetch", self._run)

    def _run(self) -> None:
        try:
            self._end(self._attempts.run(), None)
        except Cancelled as error:
            self._end(None, _cancellation(str(error)))
        except TransferError as error:
            self._end(None, error.with_traceback(None))
        except Exception as error:
            self._end(None, TransferError(f"the fetch failed: {reason_of(error)}"))

    def _end(self, version: int | None, failure: TransferError | None) -> None:
        with self._ending:
            if self._ended.is_set():
                return
            self.version, self._failure = version, failure
            if failure:
                failure.dsts, failure.peer = self._wanted.tree(whole=False), self._peer
            else:
                self._forget()
            self._ended.set()
        if failure and not failure.cancelled and not self._waiters:
            logger.error("a fetch failed: %s", failure)

    def _forget(self) -> None:
        with contextlib.suppress(ValueError):
            _lifecycle.waits.remove(self.wait)

    def _wait_until_ended(self, seconds: float) -> bool:
        self._waiters += 1
        try:
            ended = self._ended.wait(min(seconds, threading.TIMEOUT_MAX))
        finally:
            self._waiters -= 1
        if ended and self._failure:
            self._forget()
            raise self._failure
        return ended

    def result(self, *, timeout: float | None = None) -> Any:
        self.wait(timeout=timeout)
        return self._wanted.tree(whole=True)

    def _has_ended(self) -> bool:
        return self._ended.is_set()

    def _has_ended_everywhere(self, ended_here: bool) -> bool:
        if not self._done_everywhere:
            voters = frozenset(range(jax.process_count()))
            self._done_everywhere = unanimous(ended_here, voters, self._tag)
        return self._done_everywhere

    def progress(self) -> tuple[int, int]:
        """Of the latest attempt, so it goes back when the fetch starts again."""
        each = [transfer.progress() for transfer in list(self._attempts.transfers)]
        return sum(done for done, _ in each), sum(total for _, total in each)

    def cancel(self) -> Any:
        if self._ended.is_set() or not self._attempts.cancel():
            return None
        self._end(None, _cancellation("the fetch was cancelled"))
        self._forget()
        return self._wanted.tree(whole=False)

    def __repr__(self) -> str:
        done, total = self.progress()
        return f"<Fetch from {self._peer}, version {self.version}, {done} of {total} bytes>"


def _cancellation(message: str) -> TransferError:
    error = TransferError(message)
    error.cancelled = True
    return error


class Subscriber:
    """Fetches from the `Publisher` at `address`. Every process of the job makes one, and makes
    the same calls of it. It connects in the background, and again whenever it has to.

    With `relay`, other subscribers may read what it has fetched, until its next fetch or `close()`.
    """

    def __init__(self, address: str, *, secret: str | bytes, relay: bool = False) -> None:
        key = _line.key_from(secret)
        _lifecycle.refuse_if_forked()
        self.closed = False
        self._home = Subscription(address, key, bool(relay))
        self._consensus = self._home.crew.consensus("asking")
        self._numbers = itertools.count()
        self._fetches: weakref.WeakSet[Fetch] = weakref.WeakSet()
        _lifecycle.closers.append(self.close)

    def fetch(
        self,
        dsts: Any,
        *,
        at_least: int | None = None,
        index: Index | None = None,
        axis: Axis = 0,
        budget: float = DEFAULT_BUDGET,
        timeout: float | None = None,
    ) -> Fetch:
        """Starts to receive the newest version into `dsts`, which it consumes.

        Args:
            dsts: As for `Link.receive`, with some or all of the published paths.
            at_least: The lowest version that will do. The fetch waits for it, under its timeout.
            index: The published entries along `axis` that `dsts` are to hold. By default, all.
            budget: The most bytes that staging keeps in host buffers for it, at each end.
            timeout: Seconds without progress after which it fails.
        """
        if not _compat.not_tracing():
            raise _trees.refuse_tracing("Subscriber.fetch")
        self._check_open()
        number = next(self._numbers)  # Even if the call is wrong, so that no later one is shifted.
        if at_least is not None:
            at_least = _settings.parse_integer(
                at_least, "at_least must be a version, which is an integer"
            )
        seconds, budget = _settings.timeout_or_default(timeout), parse_budget(budget)
        running = [fetch for fetch in self._fetches if not fetch.done()]
        if len(running) >= MAX_FETCHES:
            raise ValueError(
                f"{MAX_FETCHES} fetches are running, which is the limit; wait for some"
            )
        with TraceAnnotation("jax_xhost.fetch"):
            if self._home.relay:
                for earlier in running:
                    earlier._attempts.lends = False
                self._home.relay.shelf.clear()
            wanted = Wanted(dsts, index, axis)
            attempts = Attempts(self._home, number, wanted, at_least, budget, seconds)
            fetch = Fetch(attempts, wanted, self._home, f"{self._home.crew.name} fetch {number}")
        self._fetches.add(fetch)
        return fetch

    def newest(self) -> int | None:
        """The newest version that this job has heard of. It waits for the job's other processes."""
        self._check_open()
        deadline = deadline_after(_settings.current().timeout)
        version: int | None = self._consensus.decide(None, lambda _: self._home.newest, deadline)
        return version

    def specs(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The newest version's arrays by path. It waits for a first version to be published."""
        self._check_open()
        home, seconds = self._home, _settings.current().timeout
        deadline = deadline_after(seconds)

        def await_specs(_: list[Any]) -> list[Any]:
            with home.changed:
                while home.specs is None:
                    why = "nothing is published" if home.live_line() else home.obstacle
                    if time.monotonic() > deadline:
                        raise TransferTimeout(
                            f"no version came from {home.address} within {seconds:g} s ({why})"
                        )
                    home.changed.wait(0.1)
                return home.specs

        return {
            path: jax.ShapeDtypeStruct(
                tuple(shape), (jax.random.key_dtype if is_key else jnp.dtype)(name)
            )
            for path, shape, name, is_key in self._consensus.decide(None, await_specs, deadline)
        }

    def _check_open(self) -> None:
        _lifecycle.refuse_if_forked()
        if self.closed:
            raise ValueError("this subscriber is closed; make another")

    def close(self) -> None:
        """Disconnects. Running fetches fail, and hand their destinations back in their errors."""
        self.closed = True
        with contextlib.suppress(ValueError):
            _lifecycle.closers.remove(self.close)
            fetches = list(self._fetches)
            for fetch in fetches:
                fetch._waiters += 1  # Their failure is no news.
            self._home.close()
            for fetch in fetches:
                fetch._thread.join(_line.STALL_SECONDS)
                fetch._forget()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        line = self._home.line
        state = (
            "closed" if self.closed else "connected" if line and not line.ended else "connecting"
        )
        return f"<Subscriber to {self._home.address}, {state}>"
