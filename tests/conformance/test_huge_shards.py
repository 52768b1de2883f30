"""Shards with more elements than a 32-bit index can count, cut by XLA's programs."""

import jax.numpy as jnp
import numpy as np
import pytest

import jax_xhost
from harness import over, pattern

LENGTH, TAIL = 2**31 + 2**23, 2**24


@pytest.mark.slow
@pytest.mark.large
@over("staged")
def test_every_byte_of_a_staged_shard_past_2_gib_arrives_in_its_place(route, spawn):
    def body(me):
        values = np.zeros(LENGTH, np.uint8)
        values[:TAIL], values[-TAIL:] = pattern(TAIL, np.uint8, 1), pattern(TAIL, np.uint8, 2)
        src = jnp.asarray(values, device=me.device(0))
        result = jax_xhost.transfer(src, jnp.ones(LENGTH, jnp.uint8, device=me.device(0)))
        assert np.array_equal(np.asarray(result), values)

        read, written = [LENGTH - 1, 5, 2**31], [3, LENGTH - 2, 2**31 + 1]
        result = jax_xhost.transfer(src, jnp.zeros_like(src), src_index=read, dst_index=written)
        assert np.asarray(result)[written].tolist() == values[read].tolist()

    spawn(route, 1).run(body)
