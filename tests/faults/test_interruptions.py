"""Wherever Ctrl-C lands in a call, the core uses no freed memory and no later call goes astray."""

import contextlib
import itertools
import json
import sys

import pytest

import jax_xhost
from harness import assert_equal, eventually, over, pattern
from jax_xhost._base import _abi
from jax_xhost._link import _link, _pairing
from jax_xhost._runtime import _calls, _session, _transfer

FIRST, SECOND = pattern(8, seed=1), pattern(8, seed=2)
FILES = {module.__file__ for module in (_calls, _link, _pairing, _session, _transfer)}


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
    return any(transfer._tag == tag for transfer in list(session.pending.values()))


@over("shm")
@pytest.mark.parametrize("prepare", [lambda dst: dst, jax_xhost.recycle], ids=["routine", "slot"])
def test_memory_that_the_core_has_taken_is_kept(pair, prepare):
    @pair.run
    def _(me):
        me.move(FIRST).wait()
        if me.rank == 1:
            session, taken = _session.running, 0
            for nth in itertools.count():
                tag, dst = str(nth), prepare(me.zeros_like(FIRST, 1))
                landed = interrupt(nth, me.start, me.array(FIRST, 0), dst, tag=tag)
                assert is_kept(session, tag) == core_is_receiving(session, tag), nth
                taken += is_kept(session, tag)
                for transfer in list(session.pending.values()):
                    assert transfer.cancel() is not None
                if not landed:
                    break
            assert 1 < taken < nth
        me.barrier()


@over("shm")
def test_no_report_is_lost(pair):
    @pair.run
    def _(me):
        me.greet()
        session = _session.running
        for nth in range(12):
            if me.rank == 1:
                me.barrier()
                me.move(FIRST).wait()
                continue
            with session._taking:  # So that the background thread leaves the report alone.
                transfer = me.move(FIRST)
                me.barrier()
                assert transfer._event.wait(_abi.RELEASED, 30) is True
                interrupt(nth, session.reap)
                eventually(lambda: session.reap() or not session.pending)


@over("link")
def test_a_link_pairs_the_next_call_rightly_or_says_that_it_cannot(pair):
    def send(me, nth):
        transfers = [me.move(values, tag=str(nth)) for values in (FIRST, SECOND)]
        with me.link._pairing._lock:  # So that a receive which reaches the core stays there.
            me.barrier()
            me.barrier()
        outcome = me.gather()[1]
        for transfer in transfers:
            transfer.cancel()
            with contextlib.suppress(jax_xhost.TransferError):
                transfer.wait()
        return outcome

    def receive(me, nth):
        session, pairing, tag = me.link._session, me.link._pairing, str(nth)
        me.barrier()
        eventually(lambda: pairing.is_awaited(False, tag))
        landed = interrupt(nth, me.link.receive, me.zeros_like(FIRST, 1), tag=tag)
        kept = is_kept(session, tag)
        assert kept or not core_is_receiving(session, tag), nth
        me.barrier()
        try:
            assert_equal(me.move(FIRST, tag=tag).result(), SECOND if kept else FIRST)
            outcome = "second" if kept else "first"
        except jax_xhost.TransferError as error:
            assert "interrupted" in str(error) or "KeyboardInterrupt" in str(error), error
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
            if outcome == "failed":
                me.start_afresh()
        assert outcomes == {"first", "second", "failed"}
