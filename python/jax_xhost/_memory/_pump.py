"""Runs one direction of a staged call on the session's workers, without ever blocking them."""

import enum
import threading
import time
from collections.abc import Callable, Sequence

from jax_xhost import _native
from jax_xhost._base import _abi, _workers
from jax_xhost._base._errors import reason_of

_staged_bytes = 0
_counting = threading.Lock()


def count_staged(size: int) -> None:
    global _staged_bytes
    with _counting:
        _staged_bytes += size


def staged_bytes() -> int:
    """What this process has passed through host buffers since `reset_count`."""
    return _staged_bytes


def reset_count() -> None:
    global _staged_bytes
    _staged_bytes = 0


class Step(enum.Enum):
    """What came of trying to move one flow along."""

    MOVED = enum.auto()
    DEVICE_BUSY = enum.auto()  # Nothing will say when that changes, so the step must be retried.
    IDLE = enum.auto()  # The core, or the next batch of sources, will poke the pump again.


class Pump:
    """Takes the steps of its flows in turn for as long as any moves, on one worker at a time."""

    def __init__(
        self, event: _native.Event, workers: _workers.Workers, steps: Sequence[Callable[[], Step]]
    ) -> None:
        self._event, self._workers, self._steps = event, workers, steps
        self._owned = threading.Lock()  # By the task that is running, or paused.
        self._poked = False
        self._moved_at = 0.0

    def poke(self) -> None:
        self._poked = True
        if self._steps and not self._owned.locked():
            self._workers.submit(self._begin)

    def _begin(self) -> None:
        if self._poked and self._owned.acquire(blocking=False):
            self._moved_at = time.monotonic()
            self._workers.submit(self._run)

    def _run(self) -> float | None:
        """Takes one step for each flow, and then lets the tasks of other calls have a turn."""
        self._poked, outcomes = False, []
        try:
            if self._event.wait(_abi.RELEASED, 0) is False:
                outcomes = [step() for step in self._steps]
        except Exception as error:
            self._event.fail(_abi.SYSTEM, f"staging failed: {reason_of(error)}")
        if Step.MOVED in outcomes:
            self._moved_at = time.monotonic()
            return 0
        if Step.DEVICE_BUSY in outcomes:
            return _workers.pause_after(time.monotonic() - self._moved_at)
        self._owned.release()
        self._begin()  # In case it was poked meanwhile.
        return None
