"""Binds a call that cannot be bound while its caller is there.

Every call on a link, and a call with host leaves inside a job, cannot be planned until its peers
have described their side. A receive on CPU may have to wait for earlier computations to finish with
its destinations. The caller takes the turn and returns. Whichever thread first sees that nothing is
missing any more then plans and binds.
"""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from jax_xhost._base import _abi, _workers
from jax_xhost._base._errors import printable
from jax_xhost._memory._backend import CallMemory
from jax_xhost._plan._halves import Planned
from jax_xhost._runtime._turn import UNBOUND, Turn


class Heard(NamedTuple):
    """What the peers announced for a call, and the plan that came of it."""

    text: bytes
    planned: Planned


class LateBinding:
    __slots__ = ("_abandoned", "_event", "_lock", "_memory", "_plan", "_remember", "_timeout")

    def __init__(
        self,
        turn: Turn,
        memory: CallMemory,
        plan: Planned | Callable[[bytes], Callable[[bool], Planned]],
        timeout: float,
        remember: Callable[[Heard], None],
    ) -> None:
        """Unless the `plan` is known, it is a function as from `PreparedCall.planner`."""
        self._event, self._memory, self._timeout = turn.event, memory, timeout
        self._plan, self._remember = plan, remember
        # It is reentrant, since a signal handler may wait for the transfer that it has interrupted.
        self._lock = threading.RLock()
        self._abandoned = False

    def begin(self, turn: Turn, take_turn: Callable[[], None], guess: Heard | None) -> None:
        """The caller's part. No other thread binds meanwhile, since the sources are safe to read
        only while the caller is here, or once they are detached."""
        event = self._event
        with self._lock:
            try:
                turn.bind_later(self.bind_if_possible)
                take_turn()
                if guess:
                    self._memory.bind(guess.planned, self._timeout, guess.text)
                self.bind_if_possible()
                if self._memory.batches and not event.bound and event.wait(_abi.ENDED, 0) is False:
                    self._memory.detach()
            except BaseException:
                self._abandoned = True
                raise

    def watch_device(self, turn: Turn) -> None:
        """Has a worker look at the destinations until they are ready, which nothing announces."""
        began = time.monotonic()

        def look() -> float | None:
            if turn.state is UNBOUND and not self._memory.is_ready():
                return _workers.pause_after(time.monotonic() - began)
            turn.advance()
            return None

        turn.session.workers.submit(look)

    def bind_if_possible(self) -> None:
        """Whatever goes wrong here becomes the transfer's error, and the peers hear of it."""
        event, memory, plan = self._event, self._memory, self._plan
        with self._lock:
            if event.bound or self._abandoned:
                return
            if (callable(plan) and event.wait(_abi.MET, 0) is not True) or not memory.is_ready():
                return
            text = event.peer_side()
            if event.bound:  # The core has used the guess.
                return
            code, why = _abi.PEER_FAILED, "the peer broke the protocol"
            try:
                if callable(plan):
                    plan_with = plan(text)
                    code, why = _abi.MISMATCH, "the two ends disagree"
                    plan = plan_with(memory.gathers)
                code, why = _abi.SYSTEM, "the transfer could not be started"
                memory.wait_until_ready()
                memory.bind(plan, self._timeout)
                if text:
                    self._remember(Heard(text, plan))
                memory.supply()
            except Exception as error:
                # It may be a signal handler's, and have come too late to stop the call.
                if event.bound and not memory.streamed:
                    raise
                event.fail(code, printable(f"{why}: {error}"))
