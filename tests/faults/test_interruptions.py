"""Wherever Ctrl-C lands in a call, the core uses no freed memory and no later call goes astray."""

import contextlib
import itertools
import json
import pathlib
import sys
from unittest import mock

import pytest

import jax_xhost
from harness import assert_equal, eventually, over, pattern
from jax_xhost._base import _abi
from jax_xhost._runtime import _lifecycle

FIRST, SECOND = pattern(8192, seed=1), pattern(8192, seed=2)  # Large enough to be borrowed.
PACKAGE = pathlib.Path(jax_xhost.__file__).parent
FILES = {str(path) for path in [*PACKAGE.glob("_runtime/*.py"), PACKAGE / "_link/_link.py"]}


def interrupt(nth, function, *args, **options):
    """Raises KeyboardInterrupt at the call's nth chance. Returns whether there were that many.

    Python runs signal handlers where a function begins or returns.
    """
    chances = itertools.count()

    def profile(frame, event, argument):
        counts = event in ("call", "return", "c_return") and frame.f_code.co_filename in FILES
        # A generator that is being closed would swallow it.
        if counts and frame.f_code.co_name != "<genexpr>" and next(chances) == nth:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        function(*args, **options)
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def core_is_receiving(session, tag):
    pending = json.loads(session.native.stats())["pending"]
    return any(record["tag"] == tag and record["bytes"] for record in pending)


def is_kept(session, tag):
    return any(turn.tag == tag.encode() for turn in list(session.pending.values()))


@over("shm")
@pytest.mark.parametrize("prepare", [lambda dst: dst, jax_xhost.recycle], ids=["array", "slot"])
def test_memory_that_the_core_has_taken_is_kept(pair, prepare):
    @pair.run
    def _(me):
        me.transfer(me.array(FIRST, 0), prepare(me.zeros_like(FIRST, 1)))
        if me.rank == 1:
            session, taken = _lifecycle.job(), 0
            for nth in itertools.count():
                tag, dst = str(nth), prepare(me.zeros_like(FIRST, 1))
                landed = interrupt(nth, me.start, me.array(FIRST, 0), dst, tag=tag)
                assert is_kept(session, tag) == core_is_receiving(session, tag), nth
                taken += is_kept(session, tag)
                for turn in list(session.pending.values()):
                    assert turn.event.cancel()
                    turn.advance()
                if not landed:
                    break
            assert 1 < taken < nth
        me.barrier()


@over("shm")
def test_no_report_is_lost(pair):
    @pair.run
    def _(me):
        me.greet()
        session = _lifecycle.job()
        reap = session.reap
        for nth in range(24):
            if me.rank == 1:
                me.barrier()
                me.move(FIRST).wait()
                continue
            # So that the background thread leaves the report alone.
            with mock.patch.object(session, "reap"):
                transfer = me.move(FIRST)
                me.barrier()
                eventually(lambda t=transfer: t._turn.event.wait(_abi.RELEASED, 30) is True)
                interrupt(nth, reap)
                eventually(lambda: reap() or not session.pending)


@over("link")
@pytest.mark.parametrize("sender_first", [False, True])
def test_a_link_pairs_the_next_call_rightly_or_says_that_it_cannot(pair, sender_first):
    def send(me, nth):
        if not sender_first:
            me.barrier()
        transfers = []
        with contextlib.suppress(jax_xhost.PeerError):  # The second may find the channel failed.
            transfers.extend(me.move(values, tag=str(nth)) for values in (FIRST, SECOND))
        if sender_first:
            me.barrier()
        outcome = me.gather()[1]
        for transfer in transfers:
            transfer.cancel()
            with contextlib.suppress(jax_xhost.TransferError):
                transfer.wait()
        return outcome

    def receive(me, nth):
        session, tag, dst = me.link._session, str(nth), me.zeros_like(FIRST, 1)
        if sender_first:
            me.barrier()
        landed = interrupt(nth, me.link.receive, dst, tag=tag)
        if not sender_first:
            assert is_kept(session, tag) or not core_is_receiving(session, tag), nth
            me.barrier()
        try:
            result = me.move(FIRST, tag=tag).result()
            assert_equal(result, SECOND if dst.is_deleted() else FIRST)
            outcome = "second" if dst.is_deleted() else "first"
        except jax_xhost.TransferError as error:
            assert "KeyboardInterrupt" in str(error), error
            outcome = "failed"
        with contextlib.suppress(jax_xhost.TransferError):
            jax_xhost.synchronize()
        return me.gather(outcome if landed else None)[1]

    @pair.run
    def _(me):
        outcomes = set()
        for nth in itertools.count():
            outcome = (send, receive)[me.rank](me, nth)
            if outcome is None:
                break
            outcomes.add(outcome)
        assert outcomes == {"first", "second", "failed"}
