"""Callers and the background threads, held at the places where one could overtake another."""

import logging
import threading
import time
from unittest import mock

import jax
import pytest
from jax.experimental.layout import Format, Layout

import jax_xhost
from harness import (
    DEFAULT,
    MIB,
    assert_equal,
    eventually,
    in_background,
    increment,
    over,
    pattern,
    pointers,
)
from jax_xhost import _native
from jax_xhost._memory import _backend
from jax_xhost._runtime import _lifecycle, _session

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
    session = me.link._session if me.link else _lifecycle.job()
    stall, record = Stall(), session.failures.add
    session.failures.add = lambda *args: (stall(), record(*args))[1]
    return stall


@pytest.mark.parametrize("ending", ["wait", "done", "synchronize"])
def test_a_source_is_free_once_its_send_is_seen_to_have_ended(pair, ending):
    @pair.run
    def _(me):
        me.greet()
        values = pattern(MIB // 4)
        for step in range(2):
            src, dst = me.array(values, 0), me.zeros_like(values, 1)
            if me.rank == 1:
                me.hear(f"sent {step}")
                me.transfer(src, dst)
                continue
            before, transfer, stall = pointers(src), me.start(src, dst), Stall()
            transfer._turn.loans.add(SlowLoan(stall), ())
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
        _as_a_traceback_would = transfer._turn.loans
        me.tell("sent")
        transfer.wait()
        assert pointers(increment(src)) == before


def fail_two_receives(me):
    """Returns rank 1's first receive. The second fails with it, for the same cause."""
    if me.rank == 0:
        me.hear("started")
        with pytest.raises(ValueError, match="timeout"):
            me.move(pattern(8), tag="refused", timeout=-1)
        return None
    first, _ = [me.move(pattern(8), tag="refused") for _ in range(2)]
    me.tell("started")
    return first


@pytest.mark.parametrize("asking", ["wait", "synchronize"])
def test_an_error_is_raised_once_however_slowly_it_is_recorded(pair, asking):
    @pair.run
    def _(me):
        me.greet()
        stall = stall_failures(me)
        if first := fail_two_receives(me):
            assert stall.begun.wait(30)
            with pytest.raises(jax_xhost.PeerError):
                getattr(first, asking, jax_xhost.synchronize)()
            assert stall.over.wait(30)
            jax_xhost.synchronize()
        me.barrier()


@over("shm", "link")
def test_an_error_is_raised_once_however_slowly_it_reaches_later_calls(pair):
    @pair.run
    def _(me):
        session, stall = me.link._session if me.link else _lifecycle.job(), Stall()

        class SlowToForget(dict):
            def pop(self, *args):
                super().pop(*args)
                stall()

        session.pending = SlowToForget()
        if first := fail_two_receives(me):
            assert stall.begun.wait(30)
            with pytest.raises(jax_xhost.PeerError):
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

            def ask():
                jax_xhost.stats()
                _session.reap_all()  # As every call does.
                return ended.done()

            def emit(record):
                try:
                    answers.append(in_background(ask).result(10))
                finally:
                    logged.set()

            handler, logger = logging.Handler(logging.ERROR), logging.getLogger("jax_xhost")
            handler.emit = emit
            logger.addHandler(handler)
            try:
                first = fail_two_receives(me)
                assert logged.wait(30)
            finally:
                logger.removeHandler(handler)
            assert answers == [True]
            with pytest.raises(jax_xhost.PeerError):
                first.wait()
        else:
            fail_two_receives(me)
        me.barrier()


@over("link", "link-nccl")
@pytest.mark.parametrize("stage", ["flushing", "closed"])
def test_a_receive_that_close_overtakes_hands_its_destination_back(pair, stage):
    @pair.run
    def _(me):
        me.greet()
        me.barrier()
        if me.rank == 1:
            link, values = me.link, pattern(8)

            def overtaken(claim):
                def overtake():
                    link._session.native.flush(30) if stage == "flushing" else link.close()

                return lambda *args: (claim(*args), overtake())[0]

            with (
                pytest.MonkeyPatch.context() as patch,
                pytest.raises(jax_xhost.TransferError, match="closed") as caught,
            ):
                patch.setattr(_backend.CallMemory, "claim", overtaken(_backend.CallMemory.claim))
                link.receive(me.array(values, 1)).result()
            assert_equal(caught.value.dsts, values)
        me.barrier()


@over("link")
def test_two_threads_may_close_a_link_at_once(pair):
    @pair.run
    def _(me):
        me.greet()
        me.barrier()
        before, both = jax_xhost.stats()["transfers"], threading.Barrier(2)
        native = me.link._session.native

        def flush(seconds):
            both.wait(30)
            return native.flush(30)

        me.link._session.native = mock.Mock(wraps=native, flush=flush)
        for thread in [in_background(me.link.close) for _ in range(2)]:
            thread.result()
        assert jax_xhost.stats()["transfers"] == before


@over("nccl", "link-nccl")
def test_a_source_that_is_lent_cannot_be_consumed(pair):
    @pair.run
    def _(me):
        if me.route.gpu:
            pytest.skip("it needs the simulator's pause")
        import sim

        values = pattern((8, 8))
        me.greet()
        src, dst = me.array(values, 0), me.zeros_like(values, 1)
        if me.rank == 1:
            me.hear("started")
            assert_equal(me.transfer(src, dst), values)
            return
        if me.link:  # It lends the source before it knows that it will send a packed copy.
            src = jax.device_put(src, Format(Layout((1, 0)), src.sharding))
        sim.pause()
        transfer = me.start(src, dst)
        me.tell("started")
        if me.link:
            eventually(lambda: transfer._turn.event.bound)
        with pytest.raises(ValueError, match="still being sent"):
            jax_xhost.recycle(src)
        sim.resume()
        transfer.wait()
        jax_xhost.recycle(src)


def test_memory_counts_as_lent_until_its_hold_is_gone():
    seen = []
    loans = _native.Loans(7)
    loans.add(SlowLoan(lambda: seen.append(_native.Loans.lenders([1001]))), [1001])
    others = [_native.Loans(n) for n in range(8)]
    del others[::2]
    loans.clear()
    assert seen == [[7]] and _native.Loans.lenders([1001]) == []
