"""What each call on a Transfer waits for, and cancelling."""

import contextlib
import gc
import io
import math
import time

import jax
import pytest

import jax_xhost
from harness import (
    HOST,
    IN_JOB,
    MIB,
    assert_equal,
    eventually,
    in_background,
    over,
    pattern,
    pointers,
)


@over(*HOST, "link")
@pytest.mark.parametrize("first", [0, 1], ids=["sender", "receiver"])
def test_starting_never_waits_for_the_peer_even_at_first_contact(pair, first):
    @pair.run
    def _(me):
        values = pattern(3 * MIB)
        if me.rank != first:
            me.hear("started")
        transfer = me.move(values)
        if me.rank == first:
            assert not transfer.done()
            me.tell("started")
        if me.rank == 1:
            assert_equal(transfer.result(), values)


def test_result_does_not_wait_for_outgoing_bytes_but_wait_does(pair):
    @pair.run
    def _(me):
        me.greet()
        values = pattern(8)
        if me.rank == 1:
            me.hear("checked")
            assert_equal(me.move(values).result(), values)
            return
        transfer = me.move(values)
        assert (transfer.result() is None) == me.route.link
        waiting = in_background(transfer.wait)
        time.sleep(0.1)
        assert not waiting.done() and not transfer.done()
        me.tell("checked")
        waiting.result()
        assert transfer.done()


def test_result_waits_for_the_sender(pair):
    @pair.run
    def _(me):
        me.greet()
        values = pattern(8)
        if me.rank == 0:
            me.hear("checked")
            me.move(values)
            return
        transfer = me.move(values)
        result = in_background(transfer.result)
        time.sleep(0.1)
        assert not result.done()
        me.tell("checked")
        assert_equal(result.result(), values)
        assert transfer.result() is result.result()


@pytest.mark.parametrize("first", [0, 1], ids=["sender", "receiver"])
def test_progress_rises_from_nothing_to_the_payload(pair, first):
    @pair.run
    def _(me):
        me.greet()
        values = pattern(3 * MIB)
        if me.rank != first:
            me.hear("started")
        transfer = me.move(values)
        seen = [transfer.progress()]
        if me.rank == first:
            assert seen == [(0, values.nbytes)]
            me.tell("started")
        eventually(lambda: seen.append(transfer.progress()) or transfer.done(), interval=0.0005)
        seen.append(transfer.progress())
        assert seen == sorted(seen)
        assert seen[-1] == (values.nbytes, values.nbytes)


@over("shm")
def test_wait_draws_a_bar_only_when_asked(pair):
    @pair.run
    def _(me):
        for progress in False, True:
            with contextlib.redirect_stderr(io.StringIO()) as drawn:
                me.move(pattern(3 * MIB)).wait(progress=progress)
            assert ("100%" in drawn.getvalue()) == progress


@pytest.mark.parametrize("idle", [0, 1], ids=["sender", "receiver"])
def test_a_transfer_advances_while_python_calls_nothing(pair, idle):
    @pair.run
    def _(me):
        values = pattern(3 * MIB)
        transfer = me.move(values)
        if me.rank == idle:
            me.hear("ended")
        else:
            transfer.wait()
            me.tell("ended")
        if me.rank == 1:
            assert_equal(transfer.result(), values)


def test_dropping_a_transfer_cancels_nothing_and_leaks_nothing(pair):
    @pair.run
    def _(me):
        me.greet()
        jax_xhost.synchronize()
        gc.collect()
        live = len(jax.live_arrays())
        values = pattern(MIB // 4)
        for dropping in 0, 1:
            if me.rank == dropping:
                me.move(values)
                gc.collect()
            me.barrier()
            if me.rank != dropping:
                me.move(values).wait()
        jax_xhost.synchronize()
        stats = jax_xhost.stats()
        assert stats["bytes_received" if me.rank else "bytes_sent"] == 2 * values.nbytes + 4
        assert stats["pending"] == []

        def freed():  # The thread that wrote the last chunk may hold an array a moment longer.
            gc.collect()
            return len(jax.live_arrays()) <= live

        eventually(freed)


def test_an_infinite_timeout(pair):
    @pair.run
    def _(me):
        values = pattern(8)
        time.sleep(0.1 * (1 - me.rank))
        result = me.move(values, timeout=math.inf).result()
        if me.rank == 1:
            assert_equal(result, values)


@pytest.mark.parametrize("cancelling", [0, 1], ids=["sender", "receiver"])
@pytest.mark.parametrize("tag", [None, "request"])
def test_cancel_gives_the_destinations_back_and_tells_the_peer(pair, cancelling, tag):
    @pair.run
    def _(me):
        me.greet(tag=tag)
        old, new = {"w": pattern(8, seed=1)}, {"w": pattern(8, seed=2)}
        src, dst = me.array(new, 0), me.array(old, 1)
        before = pointers(dst)
        cancellable = tag is not None or me.route.transport != "nccl"
        if me.rank == cancelling:
            transfer = me.start(src, dst, tag=tag)
            returned = transfer.cancel()
            if not (me.link and me.rank == 0):  # a link's send has no destinations to give back
                assert (returned is not None) == cancellable
        me.barrier()
        if not cancellable:
            if me.rank != cancelling:
                transfer = me.start(src, dst, tag=tag)
            returned = transfer.result()
        elif me.rank == cancelling:
            assert transfer.done()
        else:
            with pytest.raises(jax_xhost.PeerError, match="cancel") as caught:
                me.transfer(src, dst, tag=tag)
            returned = caught.value.dsts
        if me.rank == 1:
            assert_equal(returned, old if cancellable else new)
            assert pointers(returned) == before

        result = me.move(new, tag="next request").result()
        if me.rank == 1:
            assert_equal(result, new)


@over(*IN_JOB)
def test_cancelling_a_receive_into_a_slot_frees_its_memory_for_another(pair):
    @pair.run
    def _(me):
        me.greet(tag="first contact")
        values = pattern(8)
        src, dst = me.array(values, 0), me.zeros_like(values, 1)
        before = pointers(dst)
        if me.rank == 1:
            dst = me.start(src, jax_xhost.recycle(dst), tag="abandoned").cancel()
        result = me.transfer(src, dst, tag="served")
        if me.rank == 1:
            assert_equal(result, values)
            assert pointers(result) == before


def test_cancel_comes_too_late_once_bytes_have_moved(pair):
    @pair.run
    def _(me):
        values = pattern(3 * MIB)
        transfer = me.move(values, tag="request")
        eventually(lambda: transfer.progress()[0], interval=0)
        assert transfer.cancel() is None
        transfer.wait()
        if me.rank == 1:
            assert_equal(transfer.result(), values)
