"""What communicators cost: their size, their number, and how long they are kept."""

import contextlib
import os
import time
from unittest import mock

import pytest

import jax_xhost
import sim
from harness import KIB, MIB, assert_equal, eventually, pattern

IDLE = 0.05


@contextlib.contextmanager
def settings(applies=True, **values):
    names = {f"JAX_XHOST_NCCL_{name.upper()}": str(value) for name, value in values.items()}
    with mock.patch.dict(os.environ, names if applies else {}):
        yield


def communicators():
    return jax_xhost.stats()["communicators"]


def exchange(me, seed, sender=0, receiver=1, **options):
    values = pattern(KIB, seed=seed)
    result = me.transfer(me.array(values, sender), me.zeros_like(values, receiver), **options)
    if me.rank == (receiver[0] if isinstance(receiver, tuple) else receiver):
        assert_equal(result, values)


@pytest.mark.parametrize(("asked", "expected"), [(("", ""), 8), ((" 2\n", 16), 2)])
def test_both_ends_take_the_senders_cap_on_ctas(nccl_pair, asked, expected):
    @nccl_pair.run
    def _(me):
        with settings(max_ctas=asked[me.rank]):
            exchange(me, 0)
        assert sim.counter("max_ctas") == expected


@pytest.mark.parametrize("impatient", [{0}, {1}, {0, 1}], ids=["sender", "receiver", "both"])
def test_an_idle_communicator_is_freed_and_joined_again(nccl_pair, impatient):
    @nccl_pair.run
    def _(me):
        with settings(me.rank in impatient, idle_seconds=IDLE):
            for seed, tag in enumerate([None, "t", None, "t"]):
                exchange(me, seed, tag=tag)
                eventually(lambda: not {"communicators", "allocations"} & sim.leaks().keys())
                eventually(lambda: communicators() == 0)
                me.barrier()


def test_a_receive_on_a_freed_lane_does_not_wait_for_the_senders_call(nccl_pair):
    @nccl_pair.run
    def _(me):
        values = [pattern(KIB, seed=sender) for sender in range(2)]
        with settings(idle_seconds=IDLE):
            me.greet()
            eventually(lambda: communicators() == 0)
            me.barrier()
            arriving = me.move(values[1 - me.rank], 1 - me.rank, me.rank, timeout=20)
            me.move(values[me.rank], me.rank, 1 - me.rank)
            assert_equal(arriving.result(), values[1 - me.rank])


def test_past_the_limit_the_least_recently_used_are_freed(nccl_pair):
    @nccl_pair.run
    def _(me):
        with settings(me.rank == 0, communicators=2):
            exchange(me, 0, receiver=(1, 1))
            exchange(me, 1, tag="t")
            exchange(me, 2)
            eventually(lambda: communicators() == sim.leaks()["communicators"] == 2)
            me.barrier()
            joins = sim.calls()["ncclCommInitRankConfig"]
            exchange(me, 3, tag="t")
            exchange(me, 4)
            assert sim.calls()["ncclCommInitRankConfig"] == joins
            me.barrier()
            exchange(me, 5, receiver=(1, 1))
            assert sim.calls()["ncclCommInitRankConfig"] == joins + 1


def test_a_send_that_has_ended_before_its_receive_keeps_the_communicator(nccl_pair):
    @nccl_pair.run
    def _(me):
        values = pattern(8)
        sim.send_eagerly()
        with settings(idle_seconds=IDLE):
            exchange(me, 0)
            if me.rank == 0:
                transfer = me.move(values, timeout=20)
                time.sleep(6 * IDLE)
            me.barrier()
            assert communicators() == 1
            me.barrier()
            if me.rank == 1:
                assert_equal(me.move(values, timeout=20).result(), values)
            else:
                transfer.wait()


def test_nothing_is_freed_beside_a_waiting_receive(nccl_pair):
    @nccl_pair.run
    def _(me):
        values = pattern(KIB)
        with settings(idle_seconds=IDLE):
            me.greet()
            transfer = me.move(values) if me.rank == 1 else None
            me.barrier()
            exchange(me, 0, 1, 0)
            time.sleep(6 * IDLE)
            assert communicators() == sim.leaks()["communicators"] == 2
            me.barrier()
            (transfer or me.move(values)).wait()
            eventually(lambda: communicators() == 0)


def test_a_stopped_peer_that_cannot_agree_holds_up_nothing_for_good(nccl_pair):
    @nccl_pair.run
    def _(me):
        with settings(me.rank == 0, idle_seconds=0.3):
            exchange(me, 0)
            me.barrier()
            if me.rank == 0:
                me.stop(1)
                time.sleep(0.7)
                exchange(me, 1, (0, 1), (0, 0), timeout=20)
                me.resume(1)
                me.tell("resumed")
            me.hear("resumed")
            exchange(me, 2)


def test_transfers_race_with_freeing(nccl_pair):
    @nccl_pair.run
    def _(me):
        joins = sim.calls().get("ncclCommInitRankConfig", 0)
        with settings(idle_seconds=0.01):
            for step, pause in enumerate(pattern(40, "uint8", seed=me.rank) % 32):
                time.sleep(pause / 1000)
                exchange(me, step, step // 3 % 2, 1 - step // 3 % 2, tag=[None, "t"][step % 5 == 0])
        assert sim.calls()["ncclCommInitRankConfig"] - joins > 4


def test_a_call_costs_one_group_however_large(nccl_pair):
    # NCCL starts a thread for each group of a non-blocking communicator.
    @nccl_pair.run
    def _(me):
        me.greet()
        groups = sim.calls()["ncclGroupEnd"]
        me.move([pattern(5 * MIB), pattern(3)]).wait()
        assert sim.calls()["ncclGroupEnd"] == groups + 1
