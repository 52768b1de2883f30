"""Inside a job, small CPU sources are read during their call instead of being borrowed."""

import jax
import numpy as np
import pytest

import jax_xhost
from harness import HOST, MIB, assert_equal, increment, over, pattern, pointers, resources

LIMIT = 16 << 10
AROUND_THE_LIMIT = pytest.mark.parametrize("size", [LIMIT, LIMIT + 1])


@over(*HOST)
@AROUND_THE_LIMIT
def test_a_small_source_is_free_before_its_receiver_has_called(pair, size):
    @pair.run
    def _(me):
        me.greet()
        values = pattern(size, np.uint8)
        src, dst = me.array(values, 0), me.zeros_like(values, 1)
        if me.rank == 1:
            me.hear("overwritten")
            assert_equal(me.transfer(src, dst), values)
            return
        before = pointers(src)
        transfer = me.start(src, dst)
        changed = increment(src).block_until_ready()
        assert (pointers(changed) == before) == (size <= LIMIT)
        assert not transfer.done()
        me.tell("overwritten")
        transfer.wait()


@over(*HOST)
@AROUND_THE_LIMIT
def test_a_swap_gives_each_process_the_old_values_of_the_other(pair, size):
    @pair.run
    def _(me):
        me.greet()
        values = [pattern(size, np.uint8, seed=rank) for rank in (0, 1)]
        arrays = [me.array(values[rank], rank) for rank in (0, 1)]
        here, there = arrays[me.rank], arrays[1 - me.rank]
        sent = me.start(here, there)
        me.barrier()
        assert_equal(me.start(there, here).result(), values[1 - me.rank])
        sent.wait()


@over("shm")
@AROUND_THE_LIMIT
def test_a_sender_far_ahead_of_its_receiver_keeps_the_memory_of_both_flat(pair, size):
    @pair.run
    def _(me):
        me.greet()
        values = pattern(size, np.uint8)
        src, dst = me.array(values, 0), me.zeros_like(values, 1)
        before = resources().memory
        if me.rank == 0:
            for _ in range(1024):
                me.start(src, dst)
            me.tell("the channel is full")
            for _ in range(3072):
                me.start(src, dst)
        else:
            me.hear("the channel is full")
            for _ in range(3072):
                dst = me.transfer(src, dst)
        me.barrier()

        # The sender is 1,024 calls ahead. Its 4,096 calls have sent 64 MiB.
        assert resources().memory - before < (32 if me.rank == 0 else 8) * MIB
        me.barrier()
        if me.rank == 1:
            for _ in range(1024):
                dst = me.transfer(src, dst)
            assert_equal(dst, values)
        jax_xhost.synchronize()


@over("shm")
def test_a_large_float64_source_is_borrowed_like_any_other(pair):
    @pair.run
    def _(me):
        me.greet()
        values = pattern(LIMIT, np.float64)
        with jax.enable_x64(True):
            src, dst = me.array(values, 0), me.zeros_like(values, 1)
            if me.rank == 1:
                me.hear("donated")
                return assert_equal(me.transfer(src, dst), values)
            before, transfer = pointers(src), me.start(src, dst)
            assert pointers(increment(src).block_until_ready()) != before
            me.tell("donated")
            transfer.wait()
