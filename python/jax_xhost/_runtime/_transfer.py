"""The interface of everything that is under way: a transfer, a link's send or receive, a fetch."""

import abc
import asyncio
import math
import time
from collections.abc import Generator
from concurrent.futures import Future
from typing import Any

from jax.profiler import TraceAnnotation

from jax_xhost._base import _settings
from jax_xhost._runtime import _futures

_BAR_INTERVAL = 0.1


def parse_wait(timeout: float | None) -> float:
    return math.inf if timeout is None else _settings.parse_timeout(timeout, polls=True)


class Transfer(abc.ABC):
    """A transfer that is under way, from `start_transfer`, `Link.send` or `Link.receive`.

    It advances in the background, and dropping it cancels nothing. In a coroutine,
    `await transfer` waits for `future()`.
    """

    __slots__ = ("__weakref__",)

    @abc.abstractmethod
    def result(self, *, timeout: float | None = None) -> Any:
        """Returns the destinations, filled with the sources' values.

        On CPU it waits for the incoming bytes. On GPU it waits for the sender's call, and makes the
        compute stream wait for the bytes. It never waits for outgoing bytes; `wait` does.

        Args:
            timeout: The most seconds to wait in this call, which may be 0. By default it waits
                until the transfer ends or reaches its own timeout.

        Raises:
            TransferError: The transfer failed.
            TimeoutError: `timeout` seconds have passed. The transfer goes on.
        """

    def wait(self, progress: bool = False, *, timeout: float | None = None) -> None:
        """Blocks until this process's sends and receives have ended.

        Args:
            progress: Whether to draw a progress bar meanwhile.
            timeout: The most seconds to wait in this call, which may be 0. By default it waits
                until the transfer ends or reaches its own timeout.

        Raises:
            TransferError: The transfer failed.
            TimeoutError: `timeout` seconds have passed. The transfer goes on.
        """
        seconds = parse_wait(timeout)
        wait = self._wait_with_bar if progress else self._wait_until_ended
        if TraceAnnotation.is_enabled():
            with self._span("jax_xhost.wait"):
                ended = wait(seconds)
        else:
            ended = wait(seconds)
        if not ended:
            raise self._still_under_way()

    def done(self, *, everywhere: bool = False) -> bool:
        """Returns whether the transfer has ended in this process, well or badly, without blocking.

        Args:
            everywhere: Ask instead whether it has ended in all of this job's processes that hold
                a shard of the same side (on a link or in a fetch, in the whole job). All of those
                must ask. The call waits until they have, and gives all the same answer.
        """
        ended = self._has_ended()
        return self._has_ended_everywhere(ended) if everywhere else ended

    def future(self) -> Future[Any]:
        """Returns a new `concurrent.futures.Future` of `result()`.

        It is done when this process's sends and receives have ended. Cancelling the future leaves
        the transfer running; `cancel()` stops that. Its callbacks run on one of the library's
        threads, so they must not block.
        """
        waiting = self._waiting_futures()
        future = _futures.add(waiting, self)
        if self._has_ended():
            _futures.complete(waiting)
        return future

    def __await__(self) -> Generator[Any, None, Any]:
        """Waits for `future()` in any asyncio loop. A transfer can be awaited again and again."""
        return asyncio.wrap_future(self.future()).__await__()

    @abc.abstractmethod
    def progress(self) -> tuple[int, int]:
        """Returns the bytes that this process has moved so far, and their total."""

    @abc.abstractmethod
    def cancel(self) -> Any:
        """Stops the transfer if no byte has moved yet.

        The peer gets a `PeerError` whose `cancelled` is true. Later calls with the same tag fail
        too, so give a transfer that you may cancel a tag of its own. On GPU, only a tagged transfer
        can be cancelled.

        Returns:
            The destinations, unchanged, or `()` if there are none. `None` if it is too late.
        """

    @abc.abstractmethod
    def _wait_until_ended(self, seconds: float) -> bool:
        """Whether it ended in time. Raises its error."""

    @abc.abstractmethod
    def _waiting_futures(self) -> _futures.Waiting:
        """The futures that are to be completed when it ends."""

    @abc.abstractmethod
    def _has_ended(self) -> bool:
        """Whether it has ended in this process, well or badly."""

    @abc.abstractmethod
    def _has_ended_everywhere(self, ended_here: bool) -> bool:
        """Takes part in the vote among the processes that `done` names."""

    def _span(self, name: str) -> TraceAnnotation:
        return TraceAnnotation(name)

    def _still_under_way(self) -> TimeoutError:
        return TimeoutError(f"{self!r} is still under way; it goes on, so wait for it again")

    def _wait_with_bar(self, seconds: float) -> bool:
        from tqdm.auto import tqdm

        deadline = time.monotonic() + seconds
        with tqdm(desc="jax_xhost", unit="B", unit_scale=True, total=self.progress()[1]) as bar:
            while True:
                left = max(deadline - time.monotonic(), 0)
                ended = self._wait_until_ended(min(left, _BAR_INTERVAL))
                done, bar.total = self.progress()
                bar.update(done - bar.n)
                if ended or left <= _BAR_INTERVAL:
                    return ended
