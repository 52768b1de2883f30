"""Binds a call that cannot be planned until its peers have described their side.

That is every call on a link, and a call with host leaves inside a job. The caller takes the turn
and returns. Whichever thread first sees that the peers have called then plans and binds.
"""

import threading
from collections.abc import Callable
from typing import NamedTuple

from jax_xhost._base import _abi
from jax_xhost._base._errors import printable
from jax_xhost._memory._backend import CallMemory
from jax_xhost._plan._halves import Planned
from jax_xhost._runtime._turn import Turn


class Heard(NamedTuple):
    """What the peers announced for a call, and the plan that came of it."""

    text: bytes
    planned: Planned


class LateBinding:
    __slots__ = ("_abandoned", "_event", "_hear", "_lock", "_memory", "_remember", "_timeout")

    def __init__(
        self,
        turn: Turn,
        memory: CallMemory,
        hear: Callable[[bytes], Callable[[bool], Planned]],
        timeout: float,
        remember: Callable[[Heard], None],
    ) -> None:
        self._event, self._memory, self._timeout = turn.event, memory, timeout
        self._hear, self._remember = hear, remember
        # It is reentrant, since a signal handler may wait for the transfer that it has interrupted.
        self._lock = threading.RLock()
        self._abandoned = False
        turn.await_plan(self.bind_if_met)

    def begin(self, take_turn: Callable[[], None], guess: Heard | None) -> None:
        """The caller's part. No other thread binds meanwhile, since the sources are safe to read
        only while the caller is here, or once they are detached."""
        event = self._event
        with self._lock:
            try:
                take_turn()
                if guess:
                    self._memory.bind(guess.planned, self._timeout, guess.text)
                self.bind_if_met()
                if self._memory.batches and not event.bound and event.wait(_abi.ENDED, 0) is False:
                    self._memory.detach()
            except BaseException:
                self._abandoned = True
                raise

    def bind_if_met(self) -> None:
        """Whatever goes wrong here becomes the transfer's error, and the peers hear of it."""
        event = self._event
        with self._lock:
            if event.bound or self._abandoned or event.wait(_abi.MET, 0) is not True:
                return
            text = event.peer_side()
            if event.bound:  # The core has used the guess.
                return
            code, why = _abi.PEER_FAILED, "the peer broke the protocol"
            try:
                plan = self._hear(text)
                code, why = _abi.MISMATCH, "the two ends disagree"
                planned = plan(self._memory.gathers)
                code, why = _abi.SYSTEM, "the transfer could not be started"
                self._memory.bind(planned, self._timeout)
                self._remember(Heard(text, planned))
                self._memory.supply()
            except Exception as error:
                # It may be a signal handler's, and have come too late to stop the call.
                if event.bound and not self._memory.streamed:
                    raise
                event.fail(code, printable(f"{why}: {error}"))
