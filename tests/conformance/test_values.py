"""Whatever an array holds arrives bit for bit, in the destination's own memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout

import jax_xhost
from harness import EVERY, HOST, IN_JOB, MIB, SIZES, assert_equal, holds, over, pattern, pointers
from harness.probes import status_bytes

DTYPES = [
    *["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32"],
    *["float16", "bfloat16", "float32", "complex64"],
    *["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e8m0fnu"],
    *["int4", "uint4", "float4_e2m1fn", "int2", "uint2"],
]


def check_in_place(me, values, source=0, destination=1):
    src, dst = me.array(values, source), me.zeros_like(values, destination)
    before = pointers(dst)
    result = me.transfer(src, dst)
    if before:
        assert_equal(result, values)
        assert pointers(result) == before
    if pointers(src):
        assert_equal(src, values)
    assert jax_xhost.stats()["reallocated"] == 0


@over(*EVERY)
def test_an_array_arrives_in_place_over_the_expected_transport(pair):
    @pair.run
    def _(me):
        check_in_place(me, pattern((64, 32), np.float32))
        transports = jax_xhost.stats()["transports"]
        assert list(transports.values()) == [me.route.transport]
        (peer,) = transports
        assert isinstance(peer, str) if me.link else peer == 1 - me.rank


def test_every_dtype(pair):
    # An odd count leaves the last byte of the narrow types partly used.
    values = {name: pattern((7, 9), jnp.dtype(name), seed) for seed, name in enumerate(DTYPES)}
    pair.run(check_in_place, values)


def test_64_bit_dtypes(pair):
    @pair.run
    def _(me):
        with jax.enable_x64(True):
            names = ["int64", "uint64", "float64", "complex128"]
            check_in_place(me, {name: pattern(33, name) for name in names})


def test_large_4_bit_arrays_stay_within_their_allocation(pair):
    pair.run(lambda me: check_in_place(me, pattern(2 * MIB + 1, jnp.int4)))


@pytest.mark.parametrize(("impl", "words"), [("threefry2x32", 2), ("rbg", 4)])
def test_typed_prng_keys(pair, impl, words):
    @pair.run
    def _(me):
        def keys(data, rank):
            array = me.array(data, rank)
            if holds(array):
                return jax.random.wrap_key_data(array, impl=impl)
            if me.link:
                return array
            dtype = jax.eval_shape(lambda: jax.random.key(0, impl=impl)).dtype
            return jax.ShapeDtypeStruct(data.shape[:-1], dtype, sharding=array.sharding)

        data = [pattern(words, np.uint32, 1), pattern((5, words), np.uint32, 2)]
        dst = [keys(np.zeros_like(d), 1) for d in data]
        before = [leaf.unsafe_buffer_pointer() for leaf in dst if holds(leaf)]
        result = me.transfer([keys(d, 0) for d in data], dst)
        if me.rank == 1:
            assert [(r.shape, r.dtype) for r in result] == [(d.shape, d.dtype) for d in dst]
            assert [leaf.unsafe_buffer_pointer() for leaf in result] == before
            assert all(leaf.is_deleted() for leaf in dst)
            assert_equal([jax.random.key_data(leaf) for leaf in result], data)


def test_scalars_and_empty_arrays(pair):
    @pair.run
    def _(me):
        values = [pattern((), np.float32), pattern((), bool), pattern(0), pattern((3, 0, 2))]
        check_in_place(me, values)
        check_in_place(me, pattern(0))
        check_in_place(me, pattern(()))


@over(*EVERY)
def test_sizes_around_every_threshold(pair):
    @pair.run
    def _(me):
        for size in SIZES:
            check_in_place(me, pattern(size, np.uint8, size))


@over(*EVERY)
def test_large_and_small_leaves_in_one_call(pair):
    @pair.run
    def _(me):
        sizes = np.random.default_rng(0).permutation([*SIZES, 21 * MIB + 5]).tolist()
        check_in_place(me, [pattern(size, np.uint8, size) for size in sizes])


def test_many_leaves(pair):
    @pair.run
    def _(me):
        count = 4000 if me.route.name == "tcp" else 300  # a socket takes 1,024 pieces at a time
        kinds = [((8,), np.float32), ((), np.int32), ((3, 5), jnp.bfloat16)]
        check_in_place(me, {f"w{n}": pattern(*kinds[n % 3], seed=n) for n in range(count)})


@pytest.mark.parametrize(
    ("src_order", "dst_order"),
    [((2, 0, 1), (2, 0, 1)), ((2, 1, 0), (0, 1, 2)), ((0, 1, 2), (1, 2, 0))],
    ids=["alike", "source", "destination"],
)
def test_non_default_layouts(pair, src_order, dst_order):
    @pair.run
    def _(me):
        def laid_out(array, order):
            if not holds(array):
                return array
            return jax.device_put(array, Format(Layout(order), array.sharding))

        values = pattern((5, 6, 7))
        src = laid_out(me.array(values, 0), src_order)
        dst = laid_out(me.zeros_like(values, 1), dst_order)
        before = pointers(dst)
        result = me.transfer(src, dst)
        if me.rank == 1:
            assert_equal(result, values)
            assert result.format.layout.major_to_minor == dst_order
            assert pointers(result) == before


def test_several_devices_per_process(pair):
    @pair.run
    def _(me):
        source = me.sharding([(0, 0), (0, 1)], ["x"])
        for devices in [(1, 0), (1, 1)], [(1, 1), (1, 0)]:
            check_in_place(me, pattern((64, 32)), source, me.sharding(devices, ["x"]))


@over(*IN_JOB, "tcp-striped")
@pytest.mark.parametrize("counts", [(1, 0), (1, 1), (2, 1)], ids=str)
@pytest.mark.parametrize("length", [256, 3 * MIB])
def test_both_directions_in_one_call(pair, counts, length):
    @pair.run
    def _(me):
        senders = [0] * counts[0] + [1] * counts[1]
        values = [pattern(length, seed=n) for n in range(len(senders))]
        srcs = [me.array(v, sender) for v, sender in zip(values, senders, strict=True)]
        dsts = [me.zeros_like(v, 1 - sender) for v, sender in zip(values, senders, strict=True)]
        before = pointers(dsts)
        results = jax_xhost.transfer(srcs, dsts)
        assert pointers(results) == before
        for result, expected, sender in zip(results, values, senders, strict=True):
            if sender != me.rank:
                assert_equal(result, expected)


@over(*IN_JOB)
def test_a_ring_shift_of_one_sharded_array(trio):
    @trio.run
    def _(me):
        ring, shifted = me.sharding([0, 1, 2], ["x"]), me.sharding([1, 2, 0], ["x"])
        check_in_place(me, pattern((3, MIB // 2)), ring, shifted)


@pytest.mark.slow
@pytest.mark.large
@over(*HOST)
def test_an_array_past_4_gib_needs_no_second_copy(route, spawn):
    count = 2**30 + 1024

    def body(me):
        def expected():
            return jnp.arange(count, dtype=jnp.uint32) * jnp.uint32(2654435761)

        spec = jax.ShapeDtypeStruct((count,), np.uint32)
        src, dst = me.spec(spec, 0), me.spec(spec, 1)
        if me.rank == 0:
            src = jax.jit(expected)().block_until_ready()
        else:
            dst = jnp.ones(count, np.uint32).block_until_ready()
        before, peak = pointers(dst), status_bytes("VmHWM")
        me.barrier()
        result = me.transfer(src, dst)
        assert status_bytes("VmHWM") - peak < 64 * MIB
        if me.rank == 1:
            assert pointers(result) == before
            received, step = np.asarray(result), 2**18
            first = np.arange(step, dtype=np.uint32) * np.uint32(2654435761)
            for start in range(0, count, step):
                part = received[start : start + step]
                offset = np.uint32(start * 2654435761 % 2**32)
                assert np.array_equal(part, first[: part.size] + offset), start

    spawn(route).run(body, deadline=300)
