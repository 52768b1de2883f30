"""The `Transfer` of one call, inside a job or on a link."""

import math
import threading
from typing import Any, Protocol

from jax.profiler import TraceAnnotation

from jax_xhost._base import _abi
from jax_xhost._native import Failure
from jax_xhost._runtime import _futures
from jax_xhost._runtime._transfer import Transfer, parse_wait
from jax_xhost._runtime._turn import UNBOUND, Turn
from jax_xhost._runtime._vote import unanimous


class Prepared(Protocol):
    """What is needed here of a `PreparedCall`."""

    holds_destinations: bool
    voters: frozenset[int]


class CallTransfer(Transfer):
    """The user's handle on a `Turn`. The session keeps the turn going if this is dropped."""

    __slots__ = ("_ended_everywhere", "_handing_back", "_prepared", "_result", "_turn")

    def __init__(self, turn: Turn, prepared: Prepared) -> None:
        self._turn, self._prepared = turn, prepared
        self._result: Any = None
        self._handing_back = threading.RLock()  # A future's worker and the user may both try.
        self._ended_everywhere = False

    def result(self, *, timeout: float | None = None) -> Any:
        turn, seconds = self._turn, math.inf if timeout is None else parse_wait(timeout)
        if turn.handed_back:
            return self._result
        if TraceAnnotation.is_enabled():
            with self._span("jax_xhost.result"):
                received = turn.reach(_abi.RECEIVED, seconds)
        else:
            received = turn.event.wait(_abi.RECEIVED, 0) is True or turn.reach(
                _abi.RECEIVED, seconds
            )
        if not received:
            raise self._still_under_way()
        with self._handing_back:
            if not turn.handed_back and turn.memory and (destinations := turn.memory.destinations):
                self._result = destinations.hand_back(turn.event)
            turn.handed_back = True
        return self._result

    def progress(self) -> tuple[int, int]:
        return self._turn.event.progress()

    def cancel(self) -> Any:
        turn = self._turn
        if (turn.handed_back and self._prepared.holds_destinations) or not turn.event.cancel():
            return None
        turn.advance()
        return turn.dsts_as_they_are(if_none=())  # None would say that it was too late.

    def __repr__(self) -> str:
        done, total = self.progress()
        return f"<Transfer tag={self._turn.tag.decode() or None!r}, {done} of {total} bytes>"

    def _wait_until_ended(self, seconds: float) -> bool:
        if ended := self._turn.reach(_abi.ENDED, seconds):
            self._turn.advance()
        return ended

    def _waiting_futures(self) -> _futures.Waiting:
        return self._turn.futures

    def _has_ended(self) -> bool:
        turn = self._turn
        if turn.state is UNBOUND:
            turn.session.reap()
        outcome = turn.event.wait(_abi.ENDED, 0)
        if outcome is False:
            return False
        turn.advance()
        if isinstance(outcome, Failure):
            turn.session.failures.let_go(turn, outcome.cause)
        return True

    def _has_ended_everywhere(self, ended_here: bool) -> bool:
        if not self._ended_everywhere:
            topic = self._turn.session.identity.encode() + self._turn.tag
            self._ended_everywhere = unanimous(ended_here, self._prepared.voters, topic)
        return self._ended_everywhere

    def _span(self, name: str) -> TraceAnnotation:
        return TraceAnnotation(name, tag=self._turn.tag.decode())


def turn_of(transfer: Transfer) -> Turn:
    """For the library's own callers, which need more of a call than users do."""
    assert isinstance(transfer, CallTransfer)
    return transfer._turn
