"""What is particular to staging. The rest of this suite runs over the staged routes as well."""

import signal

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jax_xhost
from harness import KIB, MIB, assert_equal, eventually, increment, over, pattern, pointers
from harness.arrays import scattered, small_numbers
from harness.probes import status_bytes
from jax_xhost._memory import _boxes, _packing
from jax_xhost._tree import _placement

ONE_OR_BOTH = ("staged", "staged-0", "staged-1", "link-staged-1", "nccl-cpu")
SMALL = 1  # A budget that gives the smallest chunks, of 64 KiB.
SMALL_FLOATS = [
    np.dtype(getattr(jnp, name))
    for name in dir(jnp)
    if name.startswith(("float8_", "float16", "bfloat16"))
]


@over(*ONE_OR_BOTH)
def test_shards_are_cut_into_chunks_and_only_the_side_that_must_stages(pair):
    @pair.run
    def _(me):
        values = {
            "long rows": pattern((3, 40_001)),
            "many rows": pattern((701, 3, 35), ml_dtypes.bfloat16),
            "odd nibbles": pattern((3, 5, 30_001), ml_dtypes.int4),
            "even nibbles": pattern((2, 140_002), ml_dtypes.uint4),
        }
        size = sum(v.nbytes // (2 if "nibbles" in k else 1) for k, v in values.items()) + 1
        for count, (sender, receiver) in enumerate([(0, 1), (1, 0)], 1):
            src, dst = me.array(values, sender), me.zeros_like(values, receiver)
            before = pointers(dst)
            result = me.transfer(src, dst, budget=SMALL)
            if me.rank == receiver:
                assert_equal(result, values)
                assert pointers(result) == before
            stages = me.rank in me.route.staged or (me.route.cpu_peer and me.rank == 0)
            assert jax_xhost.stats()["staged"] == count * size * stages


@pytest.mark.parametrize("dtype", SMALL_FLOATS, ids=lambda dtype: dtype.name)
@pytest.mark.parametrize("pages", [None, np.array([3, 1])], ids=["box", "pages"])
def test_a_chunk_of_small_floats_keeps_every_bit_and_copies_no_whole_shard(dtype, pages):
    bits = f"uint{8 * dtype.itemsize}"
    every = np.arange(1 << 16).astype(bits)
    shard = jnp.zeros((64, 1 << 15), dtype)
    box = _boxes.Box((0, 0), (2 if pages is None else 1, 1 << 15), 0, pages)
    leaf = _placement.make_leaf(shard.shape, dtype, shard.sharding, None)
    unpack = _packing.unpack([_packing.Target(shard, leaf, [(box, every.view(dtype))])], add=False)
    compiled = unpack.program.lower(unpack.shards, *unpack.arguments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < shard.nbytes / 4
    [written], _ = unpack.run()
    [back] = _packing.pack([_packing.Source(written, box)]).run()
    np.testing.assert_array_equal(np.asarray(back).view(bits), every)


@over("staged", "staged-1")
@pytest.mark.parametrize("axis", [0, 1])
def test_chunks_of_pages_are_resharded_added_and_copied_to_replicas(pair, axis):
    @pair.run
    def _(me):
        shape = [(12, 4, 6000), (4, 12, 6000)][axis]
        new, old = small_numbers(shape, np.float32, 1), small_numbers(shape, np.float32, 2)
        index = {"src_index": [7, 0, 3, 3, 11], "dst_index": [2, 9, 2, 4, 0], "axis": axis}
        src = me.array(new, me.sharding([(0, 0), (1, 0)], (None, None, "x")))
        dst = me.array(old, me.sharding([(0, 1), (1, 0), (1, 1)]))
        result = me.transfer(src, dst, accumulate=True, budget=SMALL, **index)
        assert_equal(result, scattered(new, old, accumulate=True, **index))


@over("nccl", "link-nccl")
def test_one_call_mixes_a_gpus_own_memory_and_its_hosts(pair):
    """On a link, the end with plain GPU arrays learns only from its peer that it has to stage."""

    @pair.run
    def _(me):
        values = {"host": pattern((64, 700), ml_dtypes.bfloat16), "device": pattern((64, 5))}
        old = jax.tree.map(np.zeros_like, values)

        def mixed(tree, rank):
            arrays = me.array(tree, rank)
            if me.rank == rank:
                host = arrays["host"].sharding.with_memory_kind("pinned_host")
                return arrays | {"host": jax.device_put(arrays["host"], host)}
            if me.link:
                return arrays
            host = arrays["host"].sharding.with_memory_kind("pinned_host")
            return arrays | {"host": jax.ShapeDtypeStruct((64, 700), jnp.bfloat16, sharding=host)}

        for index in ({}, {"src_index": [5, 1, 9], "dst_index": [0, 63, 7]}):
            result = me.transfer(me.array(values, 0), mixed(old, 1), budget=SMALL, **index)
            if me.rank == 1:
                assert_equal(result, scattered(values, old, **index))
                assert result["host"].sharding.memory_kind == "pinned_host"
            result = me.transfer(mixed(values, 0), me.array(old, 1), budget=SMALL, **index)
            if me.rank == 1:
                assert_equal(result, scattered(values, old, **index))
        assert (
            jax_xhost.stats()["staged"] and "nccl" not in jax_xhost.stats()["transports"].values()
        )
        me.barrier()  # The peer's next call brings NCCL into this process's statistics too.
        me.move(values).wait()


@over("staged")
def test_a_late_peer_holds_up_no_other_and_takes_no_buffers(trio):
    @trio.run
    def _(me):
        values = pattern((2, 64 * KIB))
        src, dst = me.array(values, 0), me.zeros_like(values, me.sharding([1, 2], "x"))
        if me.rank == 1:
            me.hear("the other has it")
        transfer = me.start(src, dst, budget=SMALL)
        if me.rank == 0:
            me.hear("arrived")
            assert jax_xhost.stats()["staged"] == values.nbytes // 2
            me.tell("the other has it")
        else:
            assert_equal(transfer.result(), values)
            me.tell("arrived")


@over("staged-0", "link-staged")
def test_donating_a_source_that_is_too_large_to_copy_is_an_error_at_both_ends(pair):
    @pair.run
    def _(me):
        values = pattern(MIB // 4)
        src, dst = me.array(values, 0), me.zeros_like(values, 1)
        if me.rank == 1:
            me.hear("donated")
        transfer = me.start(src, dst, budget=MIB)
        if me.rank == 0:
            increment(src).block_until_ready()
            me.tell("donated")
        with pytest.raises(jax_xhost.TransferError, match=r"donated.*call wait\(\)"):
            transfer.wait()


@over("staged")
@pytest.mark.parametrize("victim", [1, 2])
def test_a_peer_that_stops_midway_costs_no_memory_and_one_that_dies_gives_an_error(
    route, spawn, victim
):
    def body(me):
        jax_xhost.configure(staging="always")
        values = np.broadcast_to(np.int32(7), (32 * MIB,))
        if me.rank == 0:
            return me.hear("over")
        src, dst = me.array(values, 1), me.zeros_like(values, 2)
        transfer = me.start(src, dst, budget=SMALL)
        eventually(lambda: transfer.progress()[0])
        if me.rank == victim:
            signal.raise_signal(signal.SIGSTOP)  # The transfer might end before a late `stop`.
            return transfer.wait()
        me.stop(victim)
        before = status_bytes("VmRSS")
        with pytest.raises(TimeoutError):
            transfer.wait(timeout=0.3)
        assert jax_xhost.stats()["staged"] <= transfer.progress()[0] + 3 * 64 * KIB
        assert status_bytes("VmRSS") - before < 32 * MIB
        me.kill(victim)
        with pytest.raises(jax_xhost.PeerError) as caught:
            transfer.wait()
        if me.rank == 2:
            assert set(np.unique(caught.value.dsts)) <= {0, 7}
        me.tell("over")

    spawn(route, 3).call(body)
