"""Waits that give up without harm, and one answer for all of a job's processes."""

import contextlib
import io
import random
import time

import pytest

import jax_xhost
from harness import MIB, assert_equal, eventually, in_background, over, pattern, pointers, stopwatch

VALUES = pattern(8)


@pytest.mark.parametrize("early", [0, 1], ids=["sender", "receiver"])
def test_a_wait_that_times_out_leaves_the_transfer_running(pair, early):
    @pair.run
    def _(me):
        me.greet()
        src, dst = me.array(VALUES, 0), me.zeros_like(VALUES, 1)
        before = pointers(dst)
        if me.rank != early:
            me.hear("gave up")
        transfer = me.start(src, dst)
        if me.rank == early:
            waits = [transfer.wait, lambda timeout: transfer.wait(True, timeout=timeout)]
            for wait in waits + [transfer.result] * early:
                for seconds in 0, 0.07:
                    elapsed = stopwatch()
                    with (
                        contextlib.redirect_stderr(io.StringIO()),
                        pytest.raises(TimeoutError, match="goes on") as caught,
                    ):
                        wait(timeout=seconds)
                    assert type(caught.value) is TimeoutError and elapsed() >= seconds
            me.tell("gave up")
        transfer.wait(timeout=60)
        transfer.wait(timeout=0)
        if me.rank == 1:
            assert_equal(transfer.result(timeout=0), VALUES)
            assert pointers(transfer.result()) == before


@over("shm", "link")
def test_the_transfers_own_deadline_still_fails_it(pair):
    @pair.run
    def _(me):
        if me.rank == 1:
            with pytest.raises(jax_xhost.TransferTimeout):
                me.move(VALUES, timeout=0.05).result(timeout=60)
        me.barrier()


@over("shm")
def test_a_wrong_timeout_is_refused_and_harms_nothing(pair):
    @pair.run
    def _(me):
        transfer = me.move(VALUES)
        for wait in transfer.wait, transfer.result:
            for wrong in -1, float("nan"), [], True:
                with pytest.raises((TypeError, ValueError), match="timeout"):
                    wait(timeout=wrong)
        with pytest.raises(TypeError):
            transfer.result(2.0)
        transfer.wait()


@over("shm", "link")
def test_a_bounded_wait_ends_while_another_transfer_keeps_moving(pair):
    @pair.run
    def _(me):
        # The stream stops only once the wait has ended, or at its own limit.
        src, dst = me.array(pattern(4 * MIB), 0), me.zeros_like(pattern(4 * MIB), 1)
        me.greet()
        if me.rank == 0:
            with pytest.raises(jax_xhost.PeerError, match="cancel"):
                while True:
                    for transfer in [me.start(src, dst) for _ in range(4)]:
                        transfer.wait()
            return
        ahead = [me.start(src, me.zeros_like(pattern(4 * MIB), 1)) for _ in range(4)]
        idle, elapsed = me.move(VALUES, tag="idle"), stopwatch()
        waiting = in_background(idle.wait, timeout=0.1)
        while not waiting.done():
            assert elapsed() < 20, "the wait has outlasted its limit"
            ahead.append(me.start(src, ahead.pop(0).result()))
        assert type(waiting.exception()) is TimeoutError
        idle.cancel()
        while (transfer := me.start(src, dst)).cancel() is None:
            dst = transfer.result()


@over("shm", "nccl", "link")
def test_done_everywhere_gives_all_holders_of_a_side_one_answer(trio):
    @trio.run
    def _(me):
        rng, answers = random.Random(me.rank), []
        both = me.sharding([0, 1])
        me.move(VALUES, 2, both).wait()
        for step in range(20):
            values = pattern(8, seed=step)
            if me.rank == 1:  # So that rank 0 is done first, where the route allows it.
                time.sleep(rng.random() / 100)
            if me.rank == 2:
                time.sleep(rng.random() / 100)
            transfer, polls = me.move(values, 2, both), 0
            while me.rank != 2 and not transfer.done(everywhere=True):
                polls += 1
                time.sleep(rng.random() / 1000)
            if me.rank != 2:
                assert transfer.done() and transfer.done(everywhere=True)
                assert_equal(transfer.result(timeout=0), values)
            answers.append(polls)
        answers = me.gather(answers)
        assert answers[0] == answers[1] and any(answers[0])
        assert jax_xhost.stats()["transfers"] == 21


@over("shm", "nccl")
def test_done_everywhere_is_false_while_one_holder_is_not_done(trio):
    @trio.run
    def _(me):
        both, tag = me.sharding([0, 1]), "weights"
        if me.rank == 2:
            me.hear("asked")
            # The call itself raises if the cancellation has arrived by then.
            with pytest.raises(jax_xhost.PeerError, match="cancel"):
                transfer = me.move(VALUES, 2, both, tag=tag)
                try:
                    transfer.wait()
                finally:  # It holds its side alone, so it asks nobody.
                    assert transfer.done(everywhere=True)
        else:
            transfer = me.move(VALUES, 2, both, tag=tag)
            if me.rank == 0:
                assert transfer.cancel() is not None and transfer.done()
            assert transfer.done(everywhere=True) is False
            me.tell("asked")
            eventually(lambda: transfer.done(everywhere=True))
        if me.rank == 1:
            with contextlib.suppress(jax_xhost.PeerError):  # If the sender's call was refused.
                transfer.wait()
        me.barrier()


@over("shm")
def test_done_everywhere_raises_if_a_holder_has_gone(trio):
    @trio.run
    def _(me):
        transfer = me.move(VALUES, 2, me.sharding([0, 1]))
        transfer.wait()
        me.greet(0, 1)
        if me.rank != 0:
            jax_xhost.shutdown()
            return
        with pytest.raises(jax_xhost.PeerError, match="process 1"):
            transfer.done(everywhere=True)
        jax_xhost.shutdown()
