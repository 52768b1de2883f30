"""A call's turn in the core, and the memory that must outlive it."""

import contextlib
import enum
import functools
import math
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from jax_xhost import _native
from jax_xhost._base import _abi
from jax_xhost._base._errors import TransferError, reason_of
from jax_xhost._base._settings import logger
from jax_xhost._memory._backend import CallMemory
from jax_xhost._native import Failure
from jax_xhost._runtime import _futures
from jax_xhost._runtime._call import Channels
from jax_xhost._runtime._session import Session, numbers


class State(enum.Enum):
    """What a turn still needs from Python. It begins in the first state and ends in the last.

    `keep` makes it MOVING. `bind_later` makes it UNBOUND instead, until the core has its memory.
    """

    STARTING = enum.auto()  # The caller is still gathering its memory.
    UNBOUND = enum.auto()  # It must be bound once it has a plan, and its destinations are free.
    MOVING = enum.auto()  # The core may use its memory, until it has ended the call.
    RELEASED = enum.auto()  # Its sources are the user's again, and any failure is recorded.


STARTING, UNBOUND, MOVING, RELEASED = State


class Turn:
    """It exists before the core knows of the call, so Ctrl-C can never lose track of one.

    From before the core has its memory until the core lets go, it is in its session's `pending`.
    That keeps the memory alive, even if the user drops the `Transfer`.
    """

    __slots__ = (
        "__weakref__",
        "_advice",
        "_bind_if_possible",
        "_recorded",
        "event",
        "futures",
        "handed_back",
        "loans",
        "memory",
        "number",
        "returns_dsts",
        "session",
        "state",
        "tag",
        "waiters",
    )

    def __init__(
        self, session: Session, tag: bytes, caller: FrameType | None = None, counted: bool = False
    ) -> None:
        """`caller` is the user's frame. Only a call that is `counted` shows in `stats()`."""
        self.session, self.tag, self.state = session, tag, STARTING
        self.number = number = next(numbers)
        self.event = _native.Event(session.native, number, tag, caller, counted)
        self.loans = _native.Loans(number)
        self.memory: CallMemory | None = None
        self.waiters = 0  # While somebody waits, a failure is raised there and not logged.
        self.futures: _futures.Waiting = {}  # These count as waiting too.
        self.handed_back = False  # Whether `result()` has given the user the destinations.
        self.returns_dsts = True  # Not if the user gave none, and we have allocated them.
        self._recorded = False  # Whether the session has been told of its failure.
        self._bind_if_possible: Callable[[], None] | None = None
        self._advice = ""

    def keep(self, memory: CallMemory | None, advice: str = "") -> None:
        """Call this before the core is given any memory."""
        self.memory, self._advice, self.state = memory, advice, MOVING
        self.session.pending[self.number] = self

    def bind_later(self, bind_if_possible: Callable[[], None]) -> None:
        self._bind_if_possible, self.state = bind_if_possible, UNBOUND

    def wait(self, stage: int, seconds: float = math.inf) -> bool | Failure:
        """Whether the milestone `stage` came in time, or else the call's failure.

        Meanwhile it advances any call of the session that needs Python, which spares a thread hop.
        """
        deadline = time.monotonic() + seconds
        while (outcome := self.event.wait(stage | _abi.UNLESS_MET, seconds)) is False:
            self.session.reap()
            if (seconds := deadline - time.monotonic()) <= 0:
                break
        return outcome

    def reach(self, stage: int, seconds: float = math.inf) -> bool:
        """Whether the stage came in time. Raises the call's error."""
        self.waiters += 1
        try:
            if self.state is UNBOUND and seconds == math.inf:
                self._wait_for_device()
            if isinstance(outcome := self.wait(stage, seconds), Failure):
                raise self.error(outcome)
            return outcome
        finally:
            self.waiters -= 1

    def _wait_for_device(self) -> None:
        """This notices sooner than a worker's looks do that the destinations are free."""
        if (memory := self.memory) and not memory.is_ready():
            with contextlib.suppress(RuntimeError):  # Binding meets the same error, and reports it.
                memory.wait_until_ready()
            self.advance()

    def is_matched_receive(self) -> bool:
        """Whether it has destinations, or is to allocate them, and its peers have called."""
        receives = not self.returns_dsts or bool(self.memory and self.memory.destinations)
        return receives and self.event.wait(_abi.MET, 0) is True

    def bind_when_free(self) -> None:
        """Waits for the computations that use its destinations, and binds it if it then can."""
        if self.state is UNBOUND:
            self._wait_for_device()
            self.advance()

    def wait_until_released(self) -> None:
        """Waits until the core has let go of the memory, and leaves any error to the session."""
        self.waiters += 1
        try:
            if self.event.started:
                self.wait(_abi.RELEASED)
                self.advance()
        finally:
            self.waiters -= 1

    def error(self, failure: Failure) -> TransferError:
        """The error to raise, which then counts as reported."""
        self._recorded = True
        self.advance()
        dsts = None if self.handed_back else self.dsts_as_they_are(None)
        return self.session.report(failure, dsts, self._advice)

    def dsts_as_they_are(self, if_none: Any) -> Any:
        """The user's destinations, with whatever has been written to them so far."""
        destinations = self.memory.destinations if self.memory and self.returns_dsts else None
        return destinations.as_they_are() if destinations else if_none

    def advance(self) -> None:
        """Binds it if it can, and releases it if it has ended. Any thread may, at any time.

        Several may at once. Each waits for the one that is ahead, or its caller could go on to
        donate a source that is still lent, or to miss an error.
        """
        if self.state is RELEASED:
            return
        event = self.event
        if (bind_if_possible := self._bind_if_possible) is not None:
            bind_if_possible()
            if event.bound:
                self._bind_if_possible, self.state = None, MOVING
        if self.memory:
            self.memory.advance()
        outcome = event.wait(_abi.ENDED, 0)
        if outcome is False:
            return
        if outcome is not True:
            self._record(outcome)
        if outcome is True or event.wait(_abi.RELEASED, 0) is not False:
            self._release()
        if self.futures:
            # On a worker, since this thread may be in the middle of another call of the user's.
            self.session.workers.run_surely(functools.partial(_futures.complete, self.futures))

    def refuse(self, channels: Channels, error: BaseException) -> None:
        """Takes its turn with no memory, so that no later call matches the wrong partner.

        If the error came after its memory was bound, it goes on instead.
        """
        with contextlib.suppress(ValueError):  # The session has closed.
            self.event.refuse(channels, reason_of(error))
        if self.event.started:
            self.advance()
        else:
            self._release()

    def _record(self, failure: Failure) -> None:
        with self.session.ending:
            is_news = not self._recorded and self.session.failures.add(self, failure)
            self._recorded = True
            # Once the lock is free, another thread may deliver the error, and then nobody waits.
            is_awaited = bool(self.waiters or self.futures)
        # Under no lock of ours, for which a thread that holds a log handler's may be waiting.
        if is_news and failure.cancelled:
            logger.debug("%s", failure.message)
        elif is_news and not is_awaited:
            logger.error("a transfer failed: %s", failure.message)

    def _release(self) -> None:
        self._bind_if_possible = None
        with self.session.ending:
            if self.memory:
                self.memory.release()
            self.loans.clear()
        self.session.pending.pop(self.number, None)
        self.state = RELEASED
