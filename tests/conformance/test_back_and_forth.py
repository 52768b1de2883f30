"""An array that has just been sent can be the next destination."""

import pytest

import jax_xhost
from harness import HOST, MIB, assert_equal, increment, over, pattern, pointers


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

        def keeps_its_memory():
            values, reallocated = pattern(size), jax_xhost.stats()["reallocated"]
            a, b = me.array(values, 0), me.zeros_like(values, 1)
            before = pointers([a, b])
            for _ in range(20):
                result = send(a, b)
                b = increment(result) if me.rank == 1 else b
                result = send(b, a)
                a = result if me.rank == 0 else a
            assert_equal((a, b)[me.rank], values + 20)
            return pointers([a, b]) == before and jax_xhost.stats()["reallocated"] == reallocated

        me.greet()
        # A call rightly gives up on a peer that has lost its core for 0.1 s, so a very busy machine
        # may spoil a round. Without the wait, every round is spoilt.
        assert any(all(me.gather(keeps_its_memory()).values()) for _ in range(3))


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
