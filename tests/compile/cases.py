"""Each kind of call with each dtype in each kind of memory, for check.py to capture.

The shards are far larger than the parts that move, so a temporary of a whole shard stands out.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_xhost
from conformance.test_values import DTYPES as NARROWER_THAN_64_BITS
from harness import MIB, assert_equal, over, pointers
from harness.arrays import place, scattered, small_numbers
from harness.changes import changed
from harness.publishing import meet

DTYPES = [*NARROWER_THAN_64_BITS, "int64", "uint64", "float64", "complex128"]
# These may need more memory, which would hide a fault of the others if they shared a program.
NARROW = [name for name in DTYPES if "int2" in name or "int4" in name or "float4" in name]
FAMILIES = [NARROW, [name for name in DTYPES if name not in NARROW]]
MEMORIES = ["device", "pinned_host"]
SHAPE = (1024, 1024)
INDEX = {"src_index": [5, 1, 900], "dst_index": [0, 63, 7]}


def tree_of(dtypes, shape=SHAPE, seed=0):
    numbers = small_numbers(shape, np.uint8, seed) % 2 + 1  # Which nearly every dtype holds.
    return {name: numbers.astype(jnp.dtype(name)) for name in dtypes}


def placed(me, values, on, memory):
    """Like `me.array`, in the given kind of memory."""
    sharding = me.sharding([on]) if isinstance(on, int) else on
    if sharding is None:
        return me.array(values, None)
    sharding = sharding.with_memory_kind(memory)

    def leaf(value):
        shards = [
            jax.device_put(
                place(value[index], jax.sharding.SingleDeviceSharding(device)),
                jax.sharding.SingleDeviceSharding(device, memory_kind=memory),
            )
            for device, index in sharding.addressable_devices_indices_map(value.shape).items()
        ]
        return jax.make_array_from_single_device_arrays(
            value.shape, sharding, shards, dtype=value.dtype
        )

    return jax.tree.map(leaf, values)


CALLS = ["whole", "columns", "pages", "add", "add pages"]


def make_call(me, call, memory, dtypes, shape=SHAPE, budget=256 * MIB):
    """Makes one of CALLS from rank 0 to rank 1, and checks its result."""
    options = (INDEX if "pages" in call else {}) | {"accumulate": "add" in call}
    cannot_add = {"bool", "float8_e8m0fnu"} if "add" in call else set()
    dtypes = [name for name in dtypes if name not in cannot_add]
    new, old = tree_of(dtypes, shape, seed=1), tree_of(dtypes, shape, seed=2)
    senders = me.sharding([(0, 0), (0, 1)], ("x",)) if call == "columns" else 0
    receivers = me.sharding([(1, 0), (1, 1)], (None, "x")) if call == "columns" else 1
    with jax.enable_x64(True):
        src, dst = placed(me, new, senders, memory), placed(me, old, receivers, memory)
        before = pointers(dst)
        result = me.transfer(src, dst, budget=budget, **options)
        if me.rank == 1:
            assert pointers(result) == before
            assert_equal(result, scattered(new, old, **options))


@over("nccl", "nccl-staged")
@pytest.mark.parametrize("call", CALLS)
def test_calls_in_the_devices_own_memory(pair, call):
    for dtypes in FAMILIES:
        pair.run(make_call, call, "device", dtypes)


@over("nccl-staged")
@pytest.mark.parametrize("call", CALLS)
def test_calls_in_host_memory(pair, call):
    for dtypes in FAMILIES:
        pair.run(make_call, call, "pinned_host", dtypes)


@over("nccl-staged")
@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.parametrize("call", ["whole", "add"])
def test_shards_that_are_cut_into_small_chunks(pair, memory, call):
    dtypes = ["float8_e4m3fn", "bfloat16", "int32", "complex128"]
    pair.run(make_call, call, memory, dtypes, SHAPE, 1)


@over("link-nccl")
@pytest.mark.parametrize("memory", ["device", "host"])
def test_snapshots_of_a_conversion(pair, memory):
    def convert(tree):
        # Not a transpose, since XLA's own kernel for transposing 2-bit types does not compile.
        return jax.tree.map(lambda x: x[::-1], tree)

    @pair.run
    def _(me):
        values = tree_of(DTYPES)
        with jax.enable_x64(True), meet(me) as end:
            if me.job == 0:
                for version in 1, 2, 3:  # The third takes the memory of the first.
                    end.publish(
                        me.array(values, 0), version=version, convert=convert, memory=memory
                    )
                me.tell("published")
                return me.hear("fetched")
            me.hear("published")
            result = end.fetch(me.spec(values, 1), at_least=3).result()
            assert_equal(result, convert(values))
            me.tell("fetched")


@over("link-nccl")
@pytest.mark.parametrize("memory", ["device", "host"])
def test_changes_and_digests(pair, memory):
    @pair.run
    def _(me):
        values = tree_of(DTYPES) | {"large": tree_of(["bfloat16"], (3001, 5001))["bfloat16"]}
        values |= {f"alike {i}": values["bfloat16"] for i in range(7)}  # These share a program.
        with jax.enable_x64(True), meet(me, history=1) as end:
            weights = me.zeros_like(values, 1)
            for version in 1, 2:
                values = {name: changed(x, 0.01, version) for name, x in values.items()}
                if me.job == 0:
                    end.publish(me.array(values, 0), version=version, memory=memory)
                else:
                    weights = end.fetch(weights, at_least=version).result()
                    assert_equal(weights, values)
                    assert jax_xhost.digest(weights) == jax_xhost.digest(values)
                me.barrier()
