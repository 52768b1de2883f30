"""Calls in which two features meet, and one has been seen to spoil the other."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_xhost
from harness import assert_equal, over, pattern

VALUES = pattern((4, 8))


@over("link")
def test_a_numpy_leaf_between_indexed_leaves_that_are_sent_before_the_receiver_calls(pair):
    @pair.run
    def _(me):
        rows = [2, 0, 1, 3]
        if me.rank == 0:
            src = {"a": me.array(VALUES, 0), "b": np.int32(5), "c": me.array(~VALUES, 0)}
            sent = me.link.send(src, index={"a": rows, "b": None, "c": rows})
            me.tell("sent")
            return sent.wait()
        me.hear("sent")
        dst = {"a": me.zeros_like(VALUES, 1), "b": 0, "c": me.zeros_like(VALUES, 1)}
        result = me.link.receive(dst).result()
        assert result.pop("b") == 5
        assert_equal(result, [VALUES[rows], ~VALUES[rows]])


@over("shm")
def test_convert_takes_a_four_bit_array_that_was_put_on_its_device(pair):
    @pair.run
    def _(me):
        values = pattern((4, 8), jnp.int4)
        src = jax.device_put(values, me.device(0)) if me.rank == 0 else me.spec(values, 0)
        result = jax_xhost.transfer(src, me.device(1), convert=lambda x: [x, x.astype(jnp.int8)])
        if me.rank == 1:
            assert_equal(result, [values, values.astype(np.int8)])
