"""How leaves pair up, what a leaf may be, and who has to make the call."""

import collections
import dataclasses

import jax
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout

import jax_xhost
from harness import assert_equal, holds, over, pattern, pointers

Reversed = collections.namedtuple("Reversed", ["weight", "bias"])


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    weight: object
    bias: object
    name: str = dataclasses.field(metadata={"static": True})


@over("shm", "link")
def test_leaves_pair_by_path_whatever_the_containers(pair):
    @pair.run
    def _(me):
        # Equal shapes, so that pairing by position would go unnoticed but for the values.
        a, b, c, d = (pattern(8, seed=seed) for seed in range(4))
        src = {"layers": [{"bias": a, "weight": b}, Layer(c, d, "trainer")], "unused": None}
        expected = {"layers": (Reversed(b, a), Layer(c, d, "sampler"))}
        dst = me.zeros_like(expected, 1)
        result = me.transfer(me.array(src, 0), dst)
        if me.rank == 1:
            assert jax.tree.structure(result) == jax.tree.structure(expected)
            assert_equal(result, expected)


@over("shm")
@pytest.mark.parametrize("change", ["shape", "dtype", "device", "layout", "deleted"])
def test_a_tree_is_not_taken_for_an_earlier_one_that_differs_in_the_middle(pair, change):
    @pair.run
    def _(me):
        here = me.rank
        values = [pattern((4, 6), seed=seed) for seed in range(9)]
        assert_equal(me.transfer(me.array(values, here), me.zeros_like(values, here)), values)
        if change == "shape":
            values[4] = pattern((8, 6))
        elif change == "dtype":
            values[4] = pattern((4, 6), np.int16)
        src, dst = me.array(values, here), me.zeros_like(values, here)
        if change == "device":
            dst[4] = me.zeros_like(values[4], (here, 1))
        elif change == "layout":
            dst[4] = jax.device_put(dst[4], Format(Layout((1, 0)), dst[4].sharding))
        elif change == "deleted":
            dst[4].delete()
            with pytest.raises(ValueError, match="leaf '4' of dsts has been deleted"):
                me.transfer(src, dst)
            assert not dst[0].is_deleted()
            return
        formats = [leaf.format for leaf in dst]
        result = me.transfer(src, dst)
        assert_equal(result, values)
        assert [leaf.format for leaf in result] == formats


@over("shm")
def test_a_spec_with_a_partition_spec_follows_the_current_mesh(pair):
    @pair.run
    def _(me):
        values = [pattern(8, seed=seed) for seed in range(3)]
        src, specs = me.array(values, 0), me.spec(values, 1)
        specs[1] = jax.ShapeDtypeStruct((8,), np.int32, sharding=jax.P("x"))
        for devices in [(1, 0), (1, 1)], [(1, 1), (1, 0)]:
            sharding = me.sharding(devices, ["x"])
            with jax.set_mesh(sharding.mesh):
                result = me.transfer(src, specs)
            assert result[1].sharding == sharding
            if me.rank == 1:
                assert_equal(result, values)


@over("shm")
def test_a_deleted_handle_is_noticed_among_the_same_handles(pair):
    @pair.run
    def _(me):
        values = [pattern(8, seed=seed) for seed in range(3)]
        src, dst = me.array(values, 0), me.zeros_like(values, 1)
        dst = me.transfer(src, dst)
        (dst if me.rank == 0 else src)[1].delete()
        with pytest.raises(ValueError, match=r"leaf '1' of \w+ has been deleted"):
            me.transfer(src, dst)


@over("shm")
def test_each_process_may_use_its_own_containers(pair):
    @pair.run
    def _(me):
        weight, bias = pattern(8, seed=1), pattern(8, seed=2)
        values = Reversed(weight, bias) if me.rank else {"weight": weight, "bias": bias}
        result = me.move(values).result()
        if me.rank == 1:
            assert_equal(result, values)


@over("shm", "nccl")
def test_empty_trees(pair):
    @pair.run
    def _(me):
        assert jax_xhost.transfer({}, {}) == {}
        assert jax_xhost.transfer({"a": None, "b": []}, {"c": ()}) == {"c": ()}
        assert jax_xhost.transfer(None, None) is None


@over("shm", "nccl")
def test_the_result_has_the_destinations_sharding_in_every_process(pair):
    @pair.run
    def _(me):
        values = pattern(8)
        dst = me.zeros_like(values, me.sharding([1], ["x"]))
        result = jax_xhost.transfer(me.array(values, 0), dst)
        assert isinstance(result, jax.Array)
        assert (result.shape, result.dtype, result.sharding) == (dst.shape, dst.dtype, dst.sharding)
        assert holds(result) == (me.rank == 1)


@over("shm", "nccl")
def test_the_other_side_may_be_described_by_a_spec(pair):
    @pair.run
    def _(me):
        values = pattern(8)
        if me.rank == 0:
            jax_xhost.transfer(me.array(values, 0), me.spec(values, 1))
        else:
            assert_equal(jax_xhost.transfer(me.spec(values, 0), me.zeros_like(values, 1)), values)


@over("shm", "nccl", "link")
def test_destinations_may_be_arrays_slots_and_specs_at_once(pair):
    @pair.run
    def _(me):
        values = [pattern(8, seed=seed) for seed in range(4)]
        array, recycled = me.zeros_like(values[:2], 1)
        reserved, spec = me.spec(values[2:], 1)
        if me.rank == 1:
            recycled, reserved = jax_xhost.recycle(recycled), jax_xhost.reserve(reserved)
        result = me.transfer(me.array(values, 0), [array, recycled, reserved, spec])
        if me.rank == 1:
            assert_equal(result, values)
            assert all(leaf.sharding == spec.sharding for leaf in result)


@over("shm", "nccl")
def test_a_bystander_may_make_the_call_or_skip_it(trio):
    @trio.run
    def _(me):
        for step, bystander_calls in enumerate([True, False, True]):
            values = pattern(8, seed=step)
            if me.rank != 2 or bystander_calls:
                result = me.move(values).result()
            if me.rank == 1:
                assert_equal(result, values)
        if me.rank == 2:
            assert jax_xhost.stats()["transports"] == {}
        me.barrier()
        # The calls that it sat out have not shifted its own channels.
        result = me.move(values, 0, 2).result()
        if me.rank == 2:
            assert_equal(result, values)


def copy_locally(me, destination):
    values = pattern((64, 32))
    src, dst = me.array(values, me.rank), me.zeros_like(values, (me.rank, destination))
    before = pointers(dst)
    result = jax_xhost.transfer(src, dst)
    jax_xhost.synchronize()
    assert_equal([src, result], [values, values])
    assert pointers(result) == before
    stats = jax_xhost.stats()
    assert (stats["transfers"], stats["bytes_sent"], stats["bytes_received"]) == (1, 0, 0)


@over("shm", "nccl")
def test_a_copy_on_one_device(pair):
    pair.run(copy_locally, 0)


@over("shm", "nccl")
def test_a_copy_between_two_devices_of_a_process(pair):
    pair.run(copy_locally, 1)


@over("shm", "nccl")
def test_a_single_process_without_jax_distributed(route, shared_group):
    @shared_group(route, 1).run
    def _(me):
        assert not jax.distributed.is_initialized()
        copy_locally(me, 0)
        uncommitted = jax.numpy.arange(8)
        result = jax_xhost.transfer(uncommitted, jax.numpy.zeros_like(uncommitted))
        assert_equal(result, np.arange(8, dtype=np.int32))
