"""A sharding or a device as the destination, as with `jax.device_put`."""

import jax
import numpy as np
import pytest

import jax_xhost
from conformance.test_staging_programs import device_held
from harness import (
    HOST,
    IN_JOB,
    assert_equal,
    captured_logs,
    compilations,
    eventually,
    increment,
    out_of_memory,
    over,
    pattern,
    pointers,
)

pytestmark = over(*IN_JOB)
A, B = pattern((4, 6)), pattern(8, np.float32, seed=1)


@over("shm", "nccl")
def test_a_place_stands_for_its_whole_subtree(pair):
    @pair.run
    def _(me):
        rows = me.sharding([(1, 0), (1, 1)], ["x"])
        src = me.array({"one": A, "many": [A, {"b": B}], "kept": B}, 0)
        src["many"] += [5, B]
        kept = me.zeros_like(B, 1)
        before = pointers(kept)
        result = jax_xhost.transfer(src, {"one": me.device(1, 1), "many": rows, "kept": kept})
        assert jax.tree.structure(result) == jax.tree.structure(src)
        assert result["one"].devices() == {me.device(1, 1)} and result["many"].pop(2) == 5
        assert {leaf.sharding for leaf in jax.tree.leaves(result["many"])} == {rows}
        if me.rank == 1:
            assert_equal(result, [B, A, B, B, A])
            assert pointers(result["kept"]) == before
        back = jax_xhost.transfer(result, me.device(0))
        if me.rank == 0:
            assert_equal(back, [B, A, B, B, A])


@over("shm", "nccl")
def test_its_shape_follows_convert_and_src_index(pair):
    @pair.run
    def _(me):
        src = me.array(A, 0)
        result = jax_xhost.transfer(
            src, me.device(1), convert=lambda x: {"t": x.T}, src_index=[5, 1]
        )
        if me.rank == 1:
            assert_equal(result["t"], A.T[[5, 1]])


@over("shm")
def test_one_program_gives_each_of_many_leaves_memory_of_its_own(pair):
    @pair.run
    def _(me):
        values = [pattern(8 + seed % 3, seed=seed) for seed in range(35)]
        src = me.array(values, 0)
        with compilations() as compiled:
            result = jax_xhost.transfer(src, me.device(1))
        assert me.route.simulated or me.route.stages or len(compiled) <= 1
        assert len(set(map(id, result))) == len(values)
        if me.rank == 1:
            assert_equal(result, values)


@over("shm")
def test_leaves_of_many_types_that_take_several_programs_each_get_their_own_type(pair):
    @pair.run
    def _(me):
        dtypes = np.float32, np.int8, np.bool_, np.uint16, np.complex64
        values = [pattern(1 + seed % 3, dtypes[seed % 5], seed) for seed in range(300)]
        result = jax_xhost.transfer(me.array(values, 0), me.device(1))
        if me.rank == 1:
            assert_equal(result, values)


@over("shm")
def test_a_place_that_fits_no_source_is_refused(pair):
    @pair.run
    def _(me):
        src = me.array({"w": pattern(3)}, 0)
        with pytest.raises(ValueError, match=r"'v'.*convert="):
            jax_xhost.transfer(src, {"v": me.device(1)})
        with pytest.raises(ValueError, match=r"'w'.*equal shards"):
            jax_xhost.transfer(src, me.sharding([(1, 0), (1, 1)], ["x"]))
        jax_xhost.transfer(src, me.device(1))


@over("link")
def test_a_link_does_not_know_the_shapes(pair):
    @pair.run
    def _(me):
        with pytest.raises(TypeError, match="ShapeDtypeStruct"):
            me.link.receive({"w": jax.local_devices()[0]})


def after(gate, tree):
    """A copy of `tree` that is computed once the zeros `gate` are."""
    return jax.tree.map(lambda x: x + gate[0].astype(x.dtype), tree)


@over(*HOST)
def test_a_sender_does_not_wait_for_its_sources_and_may_donate_them(pair):
    @pair.run
    def _(me):
        values = [pattern(8, seed=seed) for seed in range(40)]
        src = me.array(values, 0)
        if me.rank == 1:
            return assert_equal(jax_xhost.transfer(src, me.device(1)), values)
        with device_held() as gate:
            src = jax.jit(after)(gate, src)
            jax_xhost.transfer(src, me.device(1))
            assert not gate.is_ready()
            increment(src[0])
            src[1].delete()


@over(*HOST)
def test_a_source_that_fails_later_is_an_error_that_nobody_waits_for(pair):
    @pair.run
    def _(me):
        me.greet()
        src = me.array(B, 0)
        if me.rank == 1:
            with pytest.raises(jax_xhost.PeerError, match=r"(?i)memory"):
                jax_xhost.transfer(src, me.device(1))
            return
        with captured_logs() as logs:
            with device_held() as gate:
                transfer = jax_xhost.start_transfer(out_of_memory(after(gate, src)), me.device(1))
            eventually(lambda: logs)
        assert transfer.done()
        with pytest.raises(jax_xhost.TransferError, match=r"(?i)memory"):
            jax_xhost.synchronize()
