"""warm_up, synchronize, shutdown and stats."""

import time

import pytest

import jax_xhost
from harness import (
    HOST,
    IN_JOB,
    MIB,
    assert_equal,
    compilations,
    in_background,
    over,
    pattern,
    pointers,
)


@over(*IN_JOB)
def test_warm_up_connects_and_compiles_but_changes_nothing(pair):
    @pair.run
    def _(me):
        old, new = pattern((11, 13), seed=1), pattern((11, 13), seed=2)
        src, dst = me.array(new, 0), me.array(old, 1)
        before = pointers(dst)
        assert jax_xhost.warm_up(src, dst) is None
        assert_equal(*[(src, new), (dst, old)][me.rank])
        assert pointers(dst) == before
        stats = jax_xhost.stats()
        assert stats["transports"] == {1 - me.rank: me.route.transport}
        assert stats["bytes_sent"] == stats["bytes_received"] == 0

        # From here on, not even a GPU's first transfer waits for the peer.
        if me.rank == 0:
            me.hear("started")
        with compilations() as compiled:
            transfer = jax_xhost.start_transfer(src, dst)
            me.tell("started")
            result = transfer.result()
        assert not compiled or me.route.stages  # Whose programs are compiled at first use.
        if me.rank == 1:
            assert_equal(result, new)
            assert pointers(result) == before


@over(*IN_JOB)
def test_warm_up_leaves_a_slot_unused(pair):
    @pair.run
    def _(me):
        values = pattern(8)
        src, slot = me.array(values, 0), jax_xhost.reserve(me.spec(values, 1))
        jax_xhost.warm_up(src, slot)
        result = jax_xhost.transfer(src, slot)
        if me.rank == 1:
            assert_equal(result, values)


def test_synchronize_waits_for_everything_started(pair):
    @pair.run
    def _(me):
        me.greet()
        me.greet(tag="first contact")
        if me.rank == 1:
            me.hear("checked")
        transfers = [me.move(pattern(8), s, 1 - s, tag=t) for s in (0, 1) for t in (None, "t")]
        waiting = in_background(jax_xhost.synchronize)
        if me.rank == 0:
            time.sleep(0.1)
            assert not waiting.done()
            me.tell("checked")
        assert waiting.result() is None
        assert all(transfer.done() for transfer in transfers)


@over(*IN_JOB)
@pytest.mark.parametrize("late", [0, 1], ids=["sender-late", "receiver-late"])
def test_shutdown_flushes_and_later_calls_start_afresh(pair, late):
    @pair.run
    def _(me):
        for step in range(3):
            values = pattern(MIB // 4, seed=step)
            transfer = me.move(values)
            time.sleep(0.05 * (me.rank == late))
            jax_xhost.shutdown()
            assert transfer.done()
            if me.rank == 1:
                assert_equal(transfer.result(), values)
            stats = jax_xhost.stats()
            assert (stats["transfers"], stats["transports"]) == (0, {})


@over(*HOST)
def test_a_call_before_shutdown_never_matches_one_after_it(pair):
    @pair.run
    def _(me):
        me.greet()
        stale, fresh = pattern(8, seed=1), pattern(8, seed=2)
        if me.rank == 1:
            jax_xhost.shutdown()
            transfer = me.move(fresh)
            me.tell("receiving")
            assert_equal(transfer.result(), fresh)
        else:
            me.hear("receiving")
            with pytest.raises((jax_xhost.PeerError, jax_xhost.TransferTimeout)):
                me.move(stale, timeout=0.5).wait()
            jax_xhost.shutdown()
            me.move(fresh).wait()


@over("shm", "nccl")
def test_synchronize_and_shutdown_with_nothing_started(pair):
    @pair.run
    def _(me):
        assert jax_xhost.synchronize() is None
        assert jax_xhost.shutdown() is None
        assert jax_xhost.shutdown() is None
        result = me.move(pattern(8)).result()
        if me.rank == 1:
            assert_equal(result, pattern(8))


def test_stats_count_payload_between_processes(pair):
    @pair.run
    def _(me):
        def counters():
            stats = jax_xhost.stats()
            return [stats[name] for name in ("transfers", "bytes_sent", "bytes_received")]

        assert counters() == [0, 0, 0]
        out, back = [pattern(8), pattern(MIB // 4)], pattern(8)
        me.move(out).wait()
        me.move(back, 1, 0).wait()
        assert counters() == [[2, MIB + 32, 32], [2, 32, MIB + 32]][me.rank]
