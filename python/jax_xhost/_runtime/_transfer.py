"""A transfer that has started."""

import math
import time
from typing import Any

from jax.profiler import TraceAnnotation

from jax_xhost._base import _abi, _settings
from jax_xhost._runtime._call import Call, Scope
from jax_xhost._runtime._turn import Turn
from jax_xhost._runtime._vote import unanimous

_BAR_INTERVAL = 0.1


class Transfer(Turn):
    """This process's part of a call. It advances by itself, and dropping it cancels nothing."""

    __slots__ = ("_call", "_done_everywhere", "_result", "_scope")

    # `start` sets these. A second constructor would cost a small call a hundredth of its time.
    _call: Call
    _scope: Scope
    _done_everywhere: bool
    _result: Any

    def result(self, *, timeout: float | None = None) -> Any:
        """The destinations, with the sources' values. It does not wait for outgoing bytes.

        On CPU it waits for the incoming bytes. On GPU it waits for the sender's call, and makes the
        compute stream wait for the bytes.

        Raises:
            TimeoutError: `timeout` seconds have passed. The transfer goes on.
        """
        seconds = math.inf if timeout is None else _settings.parse_timeout(timeout, polls=True)
        if not self._returned:
            if self._event.wait(_abi.RECEIVED, 0) is not True or TraceAnnotation.is_enabled():
                self._reach(_abi.RECEIVED, seconds, "jax_xhost.result")
            if self._destinations is not None:
                self._result = self._destinations.hand_back(self._event)
            self._returned = True
        return self._result

    def wait(self, progress: bool = False, *, timeout: float | None = None) -> None:
        """Blocks until this process's sends and receives have ended, and raises if they failed.

        Raises:
            TimeoutError: `timeout` seconds have passed. The transfer goes on.
        """
        seconds = math.inf if timeout is None else _settings.parse_timeout(timeout, polls=True)
        if progress:
            self._draw_bar(time.monotonic() + seconds)
            seconds = 0
        self._reach(_abi.ENDED, seconds, "jax_xhost.wait")
        self._advance()

    def done(self, *, everywhere: bool = False) -> bool:
        """Whether they have ended here, well or badly. It never blocks.

        With `everywhere`, whether they have ended in all of this job's processes that hold a shard
        of the same side (on a link, in the whole job). All of those call it, it waits until they
        have, and all get the same answer.
        """
        if self._binder is not None:
            self._session.reap()
        ended = self._event.wait(_abi.ENDED, 0) is not False
        if ended:
            self._advance()
        if not everywhere:
            return ended
        topic = self._session.identity.encode() + self._tag
        return self._vote(ended, self._scope.voters(self._call), topic)

    def progress(self) -> tuple[int, int]:
        """The bytes that this process has sent, received and copied, and their total."""
        return self._event.progress()

    def cancel(self) -> Any:
        """Gives back the destinations, unchanged, if no byte has moved. Otherwise returns None.

        The peer gets a `PeerError` whose `cancelled` is true. On GPU, only a tagged transfer can be
        cancelled.
        """
        dst = self._call.dst
        if (self._returned and dst and dst.side.held) or not self._event.cancel():
            return None
        self._advance()
        # A link's send has no destinations, and None would say that it was too late.
        return () if self._destinations is None else self._destinations.as_they_are()

    def __repr__(self) -> str:
        done, total = self.progress()
        return f"<Transfer tag={self._tag.decode() or None!r}, {done} of {total} bytes>"

    def _vote(self, ended: bool, voters: frozenset[int], topic: bytes) -> bool:
        if len(voters) > 1 and not self._done_everywhere:
            ended = self._done_everywhere = unanimous(ended, voters, topic)
        return ended

    def _reach(self, stage: int, seconds: float, span: str) -> None:
        if TraceAnnotation.is_enabled():
            with TraceAnnotation(span, tag=self._tag.decode()):
                in_time = self._await(stage, seconds)
        else:
            in_time = self._await(stage, seconds)
        if not in_time:
            raise TimeoutError(f"{self!r} is still under way; it goes on, so wait for it again")

    def _draw_bar(self, deadline: float) -> None:
        from tqdm.auto import tqdm

        self._waiters += 1
        try:
            with tqdm(desc="jax_xhost", unit="B", unit_scale=True, total=self.progress()[1]) as bar:
                while True:
                    left = max(deadline - time.monotonic(), 0)
                    ended = self._wait(_abi.ENDED, min(left, _BAR_INTERVAL)) is not False
                    done, bar.total = self.progress()
                    bar.update(done - bar.n)
                    if ended or left <= _BAR_INTERVAL:
                        return
        finally:
            self._waiters -= 1
