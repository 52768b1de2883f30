"""An array that has just been sent can be the next destination."""

import pytest

import jax_xhost
from harness import HOST, MIB, assert_equal, increment, over, pattern, pointers
from jax_xhost._runtime import _lenders


@pytest.mark.parametrize("size", [8, 4 * MIB])
def test_two_arrays_keep_their_memory(pair, size):
    @pair.run
    def _(me):
        def send(src, dst):
            if not me.link:
                return jax_xhost.transfer(src, dst)
            transfer = me.start(src, dst)
            me.barrier()  # A call that does not block gives up on a peer that is late.
            return transfer.result()

        me.greet()
        values = pattern(size)
        a, b = me.array(values, 0), me.zeros_like(values, 1)
        before = pointers([a, b])
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_lenders, "_PATIENCE_FOR_BYTES", 10)  # Or a busy machine would end it.
            for _ in range(20):
                result = send(a, b)
                b = increment(result) if me.rank == 1 else b
                result = send(b, a)
                a = result if me.rank == 0 else a
        assert_equal((a, b)[me.rank], values + 20)
        assert pointers([a, b]) == before
        assert jax_xhost.stats()["reallocated"] == 0


@over(*HOST, "link")
def test_a_swap_does_not_wait_for_a_send_whose_receive_is_behind_its_own(pair):
    @pair.run
    def _(me):
        me.greet()
        values = [pattern(MIB, seed=rank) for rank in (0, 1)]
        arrays = [me.array(values[rank], rank) for rank in (0, 1)]
        here, there = arrays[me.rank], arrays[1 - me.rank]
        sent = me.start(here, there)
        me.barrier()
        assert_equal(me.start(there, here).result(), values[1 - me.rank])
        sent.wait()
