"""A caller never overtakes the background thread that is dealing with the end of its transfer."""

import logging
import threading
import time

import pytest

import jax_xhost
from harness import DEFAULT, MIB, in_background, increment, over, pattern, pointers

pytestmark = over(*DEFAULT, "link-nccl")


class Stall:
    """Holds up the first thread that calls it, for much longer than a caller needs to overtake."""

    def __init__(self):
        self.begun, self.over = threading.Event(), threading.Event()

    def __call__(self):
        if not self.begun.is_set():
            self.begun.set()
            time.sleep(0.1)
            self.over.set()


class SlowLoan:
    def __init__(self, stall):
        self.stall = stall

    def __del__(self):
        self.stall()


def stall_failures(me):
    """Stalls the thread that records the session's first failure."""
    session = me.link._session if me.link else jax_xhost._session.running
    stall, note_failure = Stall(), session.note_failure
    session.note_failure = lambda *args: (stall(), note_failure(*args))
    return stall


@pytest.mark.parametrize("ending", ["wait", "done", "synchronize"])
def test_a_source_is_free_once_its_send_is_seen_to_have_ended(pair, ending):
    @pair.run
    def _(me):
        me.greet()
        values = pattern(MIB // 4)
        for step in range(2):  # On CPU, the second is a routine.
            src, dst = me.array(values, 0), me.zeros_like(values, 1)
            if me.rank == 1:
                me.hear(f"sent {step}")
                me.transfer(src, dst)
                continue
            before, transfer, stall = pointers(src), me.start(src, dst), Stall()
            if isinstance(transfer._sources, list):  # Containers release their last member first.
                transfer._sources.append(SlowLoan(stall))
            else:
                transfer._sources.holds = (transfer._sources.holds, SlowLoan(stall))
            me.tell(f"sent {step}")
            assert stall.begun.wait(30)
            assert getattr(transfer, ending, jax_xhost.synchronize)() is not False
            assert pointers(increment(src)) == before


def test_a_source_is_free_whoever_still_refers_to_its_loans(pair):
    @pair.run
    def _(me):
        me.greet()
        values = pattern(MIB // 4)
        src, dst = me.array(values, 0), me.zeros_like(values, 1)
        if me.rank == 1:
            me.hear("sent")
            me.transfer(src, dst)
            return
        before, transfer = pointers(src), me.start(src, dst)
        _as_a_traceback_would = transfer._sources
        me.tell("sent")
        transfer.wait()
        assert pointers(increment(src)) == before


@pytest.mark.parametrize("asking", ["wait", "synchronize"])
def test_an_error_is_raised_once_however_slowly_it_is_recorded(pair, asking):
    @pair.run
    def _(me):
        me.greet()
        if me.rank == 1:
            stall = stall_failures(me)
            # The second is in time itself, and fails with its channel.
            first, _ = [me.move(pattern(8), tag="lonely", timeout=t) for t in (0.5, 60)]
            assert stall.begun.wait(30)
            with pytest.raises(jax_xhost.TransferTimeout):
                getattr(first, asking, jax_xhost.synchronize)()
            assert stall.over.wait(30)
            jax_xhost.synchronize()
        me.barrier()


@over("link")
def test_an_error_is_raised_once_however_slowly_it_reaches_later_calls(pair):
    @pair.run
    def _(me):
        if me.rank == 1:
            pairing, stall = me.link._pairing, Stall()
            settle = pairing._settle
            pairing._settle = lambda *args: (settle(*args), stall())
            first, _ = [me.move(pattern(8), tag="lonely", timeout=t) for t in (0.5, 60)]
            with pytest.raises(jax_xhost.TransferTimeout):
                first.wait()
            assert stall.over.wait(30)
            jax_xhost.synchronize()
        me.barrier()


def test_a_log_handler_may_wait_for_a_thread_that_asks_about_transfers(pair):
    @pair.run
    def _(me):
        ended = me.move(pattern(8))
        ended.wait()
        if me.rank == 1:
            answers, logged = [], threading.Event()

            def emit(record):
                try:
                    answers.append(in_background(ended.done).result(10))
                finally:
                    logged.set()

            handler, logger = logging.Handler(logging.ERROR), logging.getLogger("jax_xhost")
            handler.emit = emit
            logger.addHandler(handler)
            try:
                lonely = me.move(pattern(8), tag="lonely", timeout=0.05)
                assert logged.wait(30)
            finally:
                logger.removeHandler(handler)
            assert answers == [True]
            with pytest.raises(jax_xhost.TransferTimeout):
                lonely.wait()
        me.barrier()
