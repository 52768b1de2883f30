"""A call's turn in the core, and the memory that must outlive it."""

import contextlib
import math
import time
from collections.abc import Callable
from types import FrameType

from jax_xhost import _native
from jax_xhost._base import _abi
from jax_xhost._base._errors import Failure, TransferError, reason_of
from jax_xhost._base._settings import logger
from jax_xhost._memory._arrivals import Arrivals
from jax_xhost._memory._backend import Destinations
from jax_xhost._runtime._call import Channels
from jax_xhost._runtime._session import Session, numbers
from jax_xhost._runtime._stage import Stage


class Turn:
    """It is in its session's `pending` from before the core has its memory until the core lets go.

    Its methods are private because users see them on a `Transfer`.
    """

    __slots__ = (
        "_binder",
        "_destinations",
        "_event",
        "_id",
        "_loans",
        "_recorded",
        "_returned",
        "_session",
        "_stage",
        "_tag",
        "_waiters",
    )

    def __init__(
        self, session: Session, tag: bytes, caller: FrameType | None, counted: bool
    ) -> None:
        self._session, self._tag = session, tag
        self._id = number = next(numbers)
        self._event = _native.Event(session.native, number, tag, caller, counted)
        self._loans = _native.Loans(number)
        self._destinations: Destinations | Arrivals | _native.Taken | None = None
        self._binder: Callable[[], None] | None = None  # While it waits for its peers' side.
        self._stage: Stage | None = None
        self._returned = self._recorded = False  # Its destinations; its failure.
        self._waiters = 0

    def _wait(self, stage: int, seconds: float = math.inf) -> bool | Failure:
        """Meanwhile it binds the calls that are ready for it, which spares them a thread hop."""
        deadline = time.monotonic() + seconds
        while (outcome := self._event.wait(stage | _abi.UNLESS_MET, seconds)) is False:
            self._session.reap()
            if (seconds := deadline - time.monotonic()) <= 0:
                break
        return outcome

    def _await(self, stage: int, seconds: float = math.inf) -> bool:
        """Whether the stage came in time. Raises the call's error."""
        self._waiters += 1
        try:
            if isinstance(outcome := self._wait(stage, seconds), tuple):
                raise self._error(outcome)
            return outcome
        finally:
            self._waiters -= 1

    def _outwait(self) -> None:
        """Waits until the core has let go, and leaves any error to the session."""
        self._waiters += 1
        try:
            if self._event.started:
                self._wait(_abi.RELEASED)
                self._advance()
        finally:
            self._waiters -= 1

    def _error(self, failure: Failure) -> TransferError:
        """The error to raise, which then counts as reported."""
        self._recorded = True
        self._advance()
        kept = None if self._returned else self._destinations
        return self._session.report(failure, kept and kept.as_they_are())

    def _advance(self) -> None:
        """Binds it if it can, and releases it if it has ended. Any thread may, at any time.

        Several may at once. Each waits for the one that is ahead, or its caller could go on to
        donate a source that is still lent, or to miss an error.
        """
        if (binder := self._binder) is not None:
            binder()
            if self._event.bound:
                self._binder = None
        if (stage := self._stage) and self._event.wait(_abi.RELEASED, 0) is False:
            stage.poke()
        outcome = self._event.wait(_abi.ENDED, 0)
        if outcome is False:
            return
        if outcome is not True:
            self._record(outcome)
            if self._event.wait(_abi.RELEASED, 0) is False:
                return
        self._release()

    def _record(self, failure: Failure) -> None:
        with self._session.ending:
            is_news = not self._recorded and self._session.record(self, failure)
            self._recorded = True
        # Under no lock of ours, for which a thread that holds a log handler's may be waiting.
        if is_news and failure[4]:
            logger.debug("%s", failure[1])
        elif is_news and not self._waiters:
            logger.error("a transfer failed: %s", failure[1])

    def _release(self) -> None:
        if (stage := self._stage) and self._session.closed:
            stage.join(1)
        self._binder = self._stage = None
        with self._session.ending:
            self._loans.clear()
        self._session.pending.pop(self._id, None)

    def _refuse(self, channels: Channels, error: BaseException) -> None:
        """Takes its turn with no memory, so that no later call matches the wrong partner.

        If the error came after its memory was bound, it goes on instead.
        """
        with contextlib.suppress(ValueError):  # The session has closed.
            self._event.refuse(channels, reason_of(error))
        self._advance() if self._event.started else self._release()
