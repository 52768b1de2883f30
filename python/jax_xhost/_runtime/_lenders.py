"""Waits for a destination that is still being sent, as in `b = transfer(a, b); transfer(b, a)`.

If that send ends first, the destination keeps its memory. But the send's peer may be waiting for
this very call, as in a swap. So the wait is bounded, and then gives way to a copy.
"""

import time
from collections.abc import Callable

from jax_xhost._base import _abi
from jax_xhost._runtime._session import reap_all, sessions
from jax_xhost._runtime._turn import Turn

# A wait lasts about as long as the copy that it spares, plus one of these.
_COPY_RATE = 1e9
_PATIENCE_FOR_A_CALL = 0.01  # The lender's peer has not called yet.
_PATIENCE_FOR_BYTES = 0.1  # It has, and may have lost its core for a while.


def outwait(
    numbers: list[int],
    turn: Turn,
    take_turn: Callable[[], None],
    only_receives: bool,
    can_copy: bool,
) -> None:
    """Waits for the transfers with these numbers to end, as long as that does no harm."""
    # Until a sender has come, a call that only receives, and will be waited for, holds up nobody.
    idles = bool(turn.waiters) and only_receives
    for number in numbers:
        lender = next(filter(None, (s.pending.get(number) for s in sessions.copy())), None)
        if lender and not _outwait(lender, turn, take_turn, idles, can_copy):
            return


def _outwait(
    lender: Turn, turn: Turn, take_turn: Callable[[], None], idles: bool, can_copy: bool
) -> bool:
    theirs, ours = lender.event, turn.event
    since, pause = time.monotonic(), 0.0002
    while theirs.wait(_abi.RELEASED | _abi.UNLESS_MET, pause) is False:
        take_turn()  # Which lets it hear of its peers' calls.
        reap_all()
        copy_time = theirs.progress()[1] / _COPY_RATE
        awaited = not ours.started or ours.wait(_abi.AWAITED, 0) is not False
        met = theirs.wait(_abi.MET, 0) is not False
        if (idles and not awaited) or (not can_copy and theirs.wait(_abi.AGREED, 0) is not False):
            since = time.monotonic()
        elif (awaited and not met) or time.monotonic() - since > copy_time + (
            _PATIENCE_FOR_BYTES if met else _PATIENCE_FOR_A_CALL
        ):
            return False
        pause = min(2 * pause, 0.01)
    lender.advance()
    return True
