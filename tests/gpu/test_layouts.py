"""Types and pieces that need our own programs or copies, one by one, with one GPU to a process."""

import jax.numpy as jnp
import pytest

from harness import assert_equal, over, pattern, pointers

pytestmark = over("shm", "nccl", "link")


@pytest.mark.parametrize("name", ["bool", "int4", "uint4", "int2", "float4_e2m1fn", "float8_e5m2"])
def test_a_narrow_type(pair, name):
    @pair.run
    def _(me):
        values = pattern((5, 7), jnp.dtype(name))
        dst = me.zeros_like(values, 1)
        before = pointers(dst)
        result = me.transfer(me.array(values, 0), dst)
        if me.rank == 1:
            assert_equal(result, values)
            assert pointers(result) == before


@pytest.mark.parametrize("shape", [(300, 2), (2050, 2062)], ids=["thin", "past 8 MiB"])
def test_strided_pieces(trio, shape):
    @trio.run
    def _(me):
        values = pattern(shape)
        columns = me.sharding([0, 1], [None, "x"])
        whole = me.transfer(me.array(values, columns), me.zeros_like(values, 2))
        parts = me.transfer(me.array(values, 2), me.zeros_like(values, columns))
        assert_equal(whole if me.rank == 2 else parts, values)
