"""Remembers the failures that nobody has asked about, so that `synchronize()` raises each once."""

import collections
import dataclasses
import weakref
from typing import Protocol

from jax_xhost._base import _abi
from jax_xhost._base._errors import TransferError
from jax_xhost._native import Failure

# Causes to remember. Of an older one, a late error would be raised again; and an older
# cancellation that nobody has asked about is never raised.
_MAX_CAUSES = 1024
# So many failed calls keep their destinations for `error.dsts` though the user has dropped their
# `Transfer`. More would let a program that never calls `synchronize()` run out of memory.
_MAX_KEPT = 4


class FailedCall(Protocol):
    """What is needed here of a `Turn`."""

    number: int

    def error(self, failure: Failure) -> TransferError: ...


@dataclasses.dataclass
class Unreported:
    failure: Failure
    call: weakref.ref[FailedCall]


class Failures:
    """Those of one session, by their cause. Hold the session's `ending` to change them."""

    def __init__(self, wanted: bool) -> None:
        """Unless they are `wanted`, as in a session that works in the background, it keeps none."""
        self._wanted = wanted
        self._unreported: dict[int, Unreported] = {}
        self._kept: dict[int, FailedCall] = {}  # The calls of some of those.
        self._cancellations: collections.deque[int] = collections.deque()  # Some of their causes.
        self._reported: dict[int, int] = {}  # By cause, the first call that it does not cover.

    def add(self, call: FailedCall, failure: Failure) -> bool:
        """Returns False if the failure's cause is known already."""
        cause = failure.cause
        known = cause in self._unreported or call.number < self._reported.get(cause, 0)
        if known or not self._wanted:
            return False
        if failure.code == _abi.CANCELLED:  # By this process, which needs no telling.
            return failure.cancelled
        self._unreported[cause] = Unreported(failure, weakref.ref(call))
        if len(self._kept) < _MAX_KEPT:
            self._kept[cause] = call
        if failure.cancelled:
            self._cancellations.append(cause)
            if len(self._cancellations) > _MAX_CAUSES:
                self._forget(self._cancellations.popleft())
        return True

    def mark_reported(self, cause: int, next_number: int) -> None:
        """This covers all calls before `next_number`, even those that it is yet to reach."""
        self._forget(cause)
        if cause:
            self._reported[cause] = next_number
            if len(self._reported) > _MAX_CAUSES:
                del self._reported[next(iter(self._reported))]

    def let_go(self, call: FailedCall, cause: int) -> None:
        """The user has seen this call end, so its destinations go when its `Transfer` does."""
        if self._kept.get(cause) is call:
            self._kept.pop(cause, None)

    def oldest(self) -> Unreported | None:
        return next(iter(self._unreported.copy().values()), None)

    def _forget(self, cause: int) -> None:
        self._unreported.pop(cause, None)
        self._kept.pop(cause, None)
