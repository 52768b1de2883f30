"""Every wait ends: at its deadline and not before, on Ctrl-C, or when a source fails."""

import contextlib
import os
import signal
import sys
import threading
import time
import traceback

import pytest

import jax_xhost
from harness import assert_equal, in_background, out_of_memory, over, pattern, pointers, stopwatch
from harness.group import free_address
from harness.member import SECRET
from jax_xhost import PeerError, TransferError, TransferTimeout

NEW, OLD = pattern(8, seed=1), pattern(8, seed=2)

# Seconds. Raise it past the round numbers that connection code tends to carry for a thorough run.
LATENESS = float(os.environ.get("JAX_XHOST_TEST_LATENESS", "0.6"))


@pytest.mark.parametrize("present", [0, 1], ids=["sender", "receiver"])
@pytest.mark.parametrize("tag", [None, "t"])
def test_a_peer_that_never_calls_gives_a_timeout_at_the_deadline(pair, present, tag):
    @pair.run
    def _(me):
        if me.rank == present:
            src, dst = me.array(NEW, 0), me.array(OLD, 1)
            before, elapsed = pointers(dst), stopwatch()
            with pytest.raises(TransferTimeout) as caught:
                me.transfer(src, dst, tag=tag, timeout=0.25)
            assert 0.25 <= elapsed() < 30
            if me.rank == 1:
                assert_equal(caught.value.dsts, OLD)
                assert pointers(caught.value.dsts) == before
        me.barrier()
        # The late call must not be paired with the other end's next one.
        with pytest.raises(TransferError):
            me.move(NEW, tag=tag).wait()


@pytest.mark.parametrize("late", [0, 1])
def test_a_late_peer_meets_no_hidden_limit_at_first_contact(pair, late):
    def body(me):
        if me.rank == late:
            time.sleep(LATENESS)
        transfers = [me.move(NEW, sender, 1 - sender, timeout=LATENESS + 60) for sender in (0, 1)]
        assert_equal(transfers[1 - me.rank].result(), NEW)

    pair.run(body, deadline=LATENESS + 120)


@contextlib.contextmanager
def interrupted(waits_in="Turn.wait"):
    """Sends SIGINT once the block waits in that function. The block must then end promptly.

    Any earlier, it could land in JAX's callback for the garbage collector, which would swallow it.
    """
    caller, ended = threading.get_ident(), threading.Event()

    def is_waiting():
        stack = traceback.walk_stack(sys._current_frames()[caller])
        return any(frame.f_code.co_qualname == waits_in for frame, _ in stack)

    def interrupt():
        was_waiting = False
        while not ended.wait(0.08):
            if (waiting := is_waiting()) and was_waiting:
                elapsed = stopwatch()
                os.kill(os.getpid(), signal.SIGINT)
                return elapsed
            was_waiting = waiting

    interrupting = in_background(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        ended.set()
    elapsed = interrupting.result()
    assert elapsed() < 10


def test_ctrl_c_interrupts_a_wait_and_the_transfer_goes_on(pair):
    @pair.run
    def _(me):
        me.move(OLD).wait()
        if me.rank == 0:
            me.hear("interrupted")
        transfer = me.move(NEW)
        if me.rank == 1:
            for wait in transfer.result, transfer.wait, jax_xhost.synchronize:
                with interrupted():
                    wait()
            me.tell("interrupted")
            assert_equal(transfer.result(), NEW)


@over("shm", "nccl")
def test_ctrl_c_interrupts_every_other_wait(route, spawn):
    group = spawn(route)

    # What an interrupted call leaves behind is not specified, so these processes are not reused.
    @group.call
    def _(me):
        if me.rank == 1:
            me.move(NEW, 1, 1).wait()
            src, dst = me.array(NEW, 0), me.array(OLD, 1)
            with interrupted():
                jax_xhost.warm_up(src, dst)
            with interrupted():
                jax_xhost.transfer(src, dst)
            src, dst = me.array(NEW, 1), me.spec(OLD, 0)
            for _ in range(1024):
                jax_xhost.start_transfer(src, dst, tag="full")
            with interrupted():
                jax_xhost.start_transfer(src, dst, tag="full")
            with interrupted():
                jax_xhost.shutdown()


@over("link")
def test_ctrl_c_interrupts_accept_and_connect(pair):
    nobody = free_address()

    @pair.run
    def _(me):
        if me.rank == 0:
            listener = jax_xhost.listen("127.0.0.1:0", secret=SECRET)
            with listener, interrupted("Listener.accept"):
                listener.accept()
        else:
            with interrupted("connect"):
                jax_xhost.connect(nobody, secret=SECRET)


def test_a_source_whose_computation_failed_reaches_the_peer(pair):
    @pair.run
    def _(me):
        if me.route.gpu:
            pytest.skip("on GPU a failed allocation is raised by the dispatch itself")
        src, dst = me.array(NEW, 0), me.array(OLD, 1)
        if me.rank == 0:
            src = out_of_memory(src)
        with pytest.raises(PeerError if me.rank else RuntimeError, match="Out of memory") as caught:
            me.transfer(src, dst)
        if me.rank == 1:
            assert_equal(caught.value.dsts, OLD)
