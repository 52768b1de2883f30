"""A caller that drives a link's I/O still returns when its own time is up."""

import itertools
import types

from jax_xhost._base import _abi
from jax_xhost._link._notes import CALL, Note
from jax_xhost._link._pairing import Call, Pairing


def test_a_bounded_wait_ends_while_another_transfer_keeps_moving():
    # A progress bar is redrawn between such waits.
    looks = itertools.count()

    def progress():
        moved = next(looks)
        assert moved < 200_000, "the wait has outlasted its limit"
        return moved, 1 << 40

    native = types.SimpleNamespace(await_notice=lambda seconds, drive: False)
    session = types.SimpleNamespace(native=native, write_log=lambda: None)
    pairing = Pairing(session, range(1, 2), ["us", "them"])
    call = Call(Note(CALL, False, ""), size=1)
    call.pairing, pairing.waiting_calls = pairing, 1
    pairing._latest = types.SimpleNamespace(progress=progress)
    try:
        assert call.wait(_abi.ENDED, 0.01) is False
    finally:
        pairing.on_notice(_abi.CLOSED, -1, b"")
