"""A call that differs from an earlier one only in something that is not one of its arrays."""

import numpy as np

import jax_xhost
from harness import assert_equal, over, pattern

VALUES = pattern(8)


@over("shm", "link")
def test_a_leaf_may_be_a_numpy_scalar_in_one_call_and_an_array_in_the_next(pair):
    @pair.run
    def _(me):
        for step in range(4):
            count = np.int32(step)
            src = [me.array(VALUES, 0), me.array(count, 0) if step % 2 else count]
            result = me.transfer(src, me.zeros_like([VALUES, count], 1))
            if me.rank == 1:
                assert_equal(result, [VALUES, count])


@over("shm", "link")
def test_staging_applies_at_once_to_shapes_that_have_been_sent(pair):
    @pair.run
    def _(me):
        for staging, staged in ("auto", 0), ("auto", 0), ("always", 32), ("auto", 32):
            jax_xhost.configure(staging=staging)
            me.move(VALUES).wait()
            assert jax_xhost.stats()["staged"] == staged
