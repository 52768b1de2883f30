"""src_index, dst_index, axis and accumulate equal NumPy's indexing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_xhost
from harness import EVERY, IN_JOB, KIB, assert_equal, compilations, over, pattern, pointers
from harness.arrays import scattered, small_numbers


def check_parts(me, new, old, src_index=None, dst_index=None, **options):
    """Each end passes only the index of the side that it holds."""
    src, dst = me.array(new, 0), me.array(old, 1)
    before = pointers(dst)
    own = {"dst_index": dst_index} if me.rank else {"src_index": src_index}
    result = me.transfer(src, dst, **own, **options)
    if me.rank == 1:
        assert_equal(result, scattered(new, old, src_index, dst_index, **options))
        assert pointers(result) == before


@pytest.mark.parametrize("axis", [0, 1, 2, -1])
def test_every_form_of_index(pair, axis):
    @pair.run
    def _(me):
        new, old = pattern((6, 6, 6), seed=1), pattern((6, 6, 6), seed=2)
        for src_index, dst_index in [
            ([4, 0, 1], [2, 3, 5]),
            (np.array([5, 5, 5], np.uint8), np.array([1, 0, 4], np.int64)),
            (slice(1, 4), slice(0, 6, 2)),
            (slice(None, None, -1), None),
            (None, [3, 4, 5, 0, 1, 2]),
            ([], []),
        ]:
            check_parts(me, new, old, src_index, dst_index, axis=axis)


def test_pools_of_different_sizes(pair):
    @pair.run
    def _(me):
        small, large = pattern((3, 8), seed=1), pattern((10, 8), seed=2)
        check_parts(me, small, large, None, [7, 0, 8])
        check_parts(me, large, small, [7, 0, 8], None)
        check_parts(me, large, small, [9], [1])


@over(*EVERY)
def test_scattered_pages_of_every_layer_and_nothing_else_move(pair):
    @pair.run
    def _(me):
        random = np.random.default_rng(0)
        src_index, dst_index = random.permutation(96)[:80], random.permutation(128)[:80]
        src_index[:20].sort()
        new = [pattern((96, 16 * KIB), seed=1), pattern((96, 3, 5), jnp.bfloat16, 2)]
        old = [pattern((128, 16 * KIB), seed=3), pattern((128, 3, 5), jnp.bfloat16, 4)]
        check_parts(me, new, old, src_index, dst_index)
        stats = jax_xhost.stats()
        assert stats["bytes_sent"] + stats["bytes_received"] == 80 * (64 * KIB + 30)


@pytest.mark.parametrize("dtype", ["int4", "uint2"])
def test_parts_that_start_inside_a_byte(pair, dtype):
    @pair.run
    def _(me):
        new, old = (pattern((5, 7), jnp.dtype(dtype), seed) for seed in (1, 2))
        check_parts(me, new, old, [1, 4, 2], [3, 0, 1])
        check_parts(me, new, old, [1, 4, 2], [3, 0, 5], axis=1)


@pytest.mark.parametrize(
    "dtypes",
    [
        ["int8", "uint8", "int16", "uint16", "int32", "uint32"],
        ["float16", "bfloat16", "float32", "complex64"],
        ["int64", "uint64", "float64", "complex128"],
    ],
    ids=["integers", "floats", "64-bit"],
)
def test_accumulate_is_a_scatter_add(pair, dtypes):
    @pair.run
    def _(me):
        # Integers wrap around. Floats are small and whole, so the order of a sum does not matter.
        new, old = (
            [(pattern if "int" in n else small_numbers)((5, 7), jnp.dtype(n), seed) for n in dtypes]
            for seed in (1, 2)
        )
        with jax.enable_x64("int64" in dtypes):
            check_parts(me, new, old, accumulate=True)
            check_parts(me, new, old, [0, 1, 1, 4], [3, 3, 0, 3], accumulate=True)


@over(*EVERY)
def test_accumulate_over_many_chunks_into_the_same_rows(pair):
    @pair.run
    def _(me):
        # Rows of an odd length put the chunk boundaries inside rows.
        new, old = pattern((40, 70_001), seed=1), pattern((3, 70_001), seed=2)
        check_parts(me, new, old, None, np.arange(40) % 2, accumulate=True)


def test_accumulate_rounds_as_numpy_does(pair):
    @pair.run
    def _(me):
        random = np.random.default_rng(0)
        dtypes = [np.float16, jnp.bfloat16, np.float32]
        new, old = ([random.normal(size=999).astype(d) for d in dtypes] for _ in range(2))
        check_parts(me, new, old, accumulate=True)


@over("shm", "link")
def test_a_new_page_count_compiles_nothing(pair):
    @pair.run
    def _(me):
        new, old = pattern((10, 8), seed=1), pattern((10, 8), seed=2)
        check_parts(me, new, old, [0], [1])
        with compilations() as compiled:
            for count in range(2, 10):
                check_parts(me, new, old, slice(count), np.arange(count)[::-1])
        assert not compiled


@over(*IN_JOB)
def test_a_sharded_axis_needs_both_indices_everywhere(pair):
    @pair.run
    def _(me):
        new, old = pattern((8, 3), seed=1), pattern((8, 3), seed=2)
        src = me.array(new, me.sharding([(0, 0), (0, 1)], ["x"]))
        dst = me.array(old, me.sharding([(1, 0), (1, 1)], ["x"]))
        index = {"src_index": [7, 0, 3], "dst_index": [1, 2, 6]}
        result = me.transfer(src, dst, **index)
        if me.rank == 1:
            assert_equal(result, scattered(new, old, **index))
        own = "dst_index" if me.rank else "src_index"
        with pytest.raises((ValueError, jax_xhost.MismatchError)):
            me.transfer(src, result, **{own: index[own]})


@over("shm", "link")
def test_shapes_that_differ_along_the_axis_with_no_index_anywhere(pair):
    @pair.run
    def _(me):
        with pytest.raises(jax_xhost.MismatchError):
            me.transfer(me.array(pattern((3, 8)), 0), me.array(pattern((10, 8)), 1))


@over("shm")
@pytest.mark.parametrize(
    ("error", "words", "options"),
    [
        (ValueError, ["src_index", "-3"], {"src_index": [0, -3], "dst_index": [0, 1]}),
        (ValueError, ["dst_index", "-3"], {"src_index": [0, 1], "dst_index": [0, -3]}),
        (ValueError, ["src_index", "17", "13"], {"src_index": [17], "dst_index": [0]}),
        (ValueError, ["dst_index", "19"], {"src_index": [0], "dst_index": [19]}),
        (ValueError, [str(2**32)], {"src_index": [0], "dst_index": [2**32]}),
        (ValueError, ["src_index", "13"], {"src_index": slice(0, 19)}),
        (ValueError, ["src_index"], {"src_index": slice(-2, None), "dst_index": [0, 1]}),
        (ValueError, ["2", "3"], {"src_index": [0, 1], "dst_index": [0, 1, 4]}),
        (ValueError, ["3"], {"src_index": [0], "dst_index": [0, 1, 4]}),
        (ValueError, ["accumulate", "7"], {"src_index": [0, 1], "dst_index": [7, 7]}),
        (ValueError, ["axis"], {"src_index": [0], "dst_index": [0], "axis": 2}),
        (ValueError, ["13", "19"], {}),
        ((TypeError, ValueError), ["src_index"], {"src_index": [0.5], "dst_index": [0]}),
        ((TypeError, ValueError), ["src_index"], {"src_index": [True], "dst_index": [0]}),
        ((TypeError, ValueError), ["src_index"], {"src_index": [[0]], "dst_index": [0]}),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_a_bad_index_consumes_nothing(route, shared_group, error, words, options):
    @shared_group(route, 1).run
    def _(me):
        old = pattern((19, 8))
        dst = me.array(old, 0)
        with pytest.raises(error) as caught:
            jax_xhost.transfer(me.array(pattern((13, 8)), 0), dst, **options)
        for word in words:
            caught.match(word)
        assert_equal(dst, old)
