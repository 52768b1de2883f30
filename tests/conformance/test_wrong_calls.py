"""A call that one process can see is wrong names the leaf, and consumes nothing."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_xhost
from harness import IN_JOB, assert_equal, over, pattern, pointers

pytestmark = over("shm", "nccl")

VALUES, OLD = pattern((4, 6), seed=1), pattern((4, 6), seed=2)


@pytest.fixture
def solo(route, shared_group):
    return shared_group(route, 1)


def deleted(array):
    array.delete()
    return array


def used_slot(me):
    slot = jax_xhost.recycle(me.array(OLD, 0))
    jax_xhost.transfer(me.array(VALUES, 0), slot)
    return slot


# name: (the error, words of its explanation, the wrong leaf)
WRONG_SOURCES = {
    "numpy of another dtype": (ValueError, "astype", lambda me: VALUES.astype(np.int64)),
    "scalar": (TypeError, "np.asarray", lambda me: 1.5),
    "function": (TypeError, "callable", lambda me: len),
    "sharding": (TypeError, "only a destination", lambda me: me.sharding([0])),
    "object": (TypeError, "None on both sides", lambda me: object()),
    "deleted": (ValueError, "deleted", lambda me: deleted(me.array(VALUES, 0))),
    "spec of local shards": ((TypeError, ValueError), "Array", lambda me: me.spec(VALUES, 0)),
    "slot": (TypeError, "Slot", lambda me: jax_xhost.reserve(me.spec(VALUES, 0))),
    "shape": (ValueError, r"\b5\b", lambda me: me.array(pattern((4, 5)), 0)),
    "transposed shape": (ValueError, r"6, ?4", lambda me: me.array(pattern((6, 4)), 0)),
    "broadcastable shape": (ValueError, r"1, ?6", lambda me: me.array(pattern((1, 6)), 0)),
    "dtype of equal size": (
        (TypeError, ValueError),
        "uint32",
        lambda me: me.array(VALUES.view(np.uint32), 0),
    ),
}
WRONG_DESTINATIONS = {
    "numpy": (TypeError, "Array", lambda me: OLD),
    "deleted": (ValueError, "deleted", lambda me: deleted(me.array(OLD, 0))),
    "used slot": (ValueError, "Slot", used_slot),
    "spec without a sharding": (
        (TypeError, ValueError),
        "sharding",
        lambda me: jax.ShapeDtypeStruct(OLD.shape, OLD.dtype),
    ),
}


def check_refusal(me, error, words, change=lambda srcs, dsts: None, **options):
    """`change` spoils a correct call; all of the call's other leaves must come through it."""
    srcs = me.array({"first": VALUES, "middle": {"kernel": VALUES}, "slot": VALUES}, 0)
    dsts = me.array({"first": OLD, "middle": {"kernel": OLD}, "slot": OLD}, 0)
    array, slot = dsts["first"], jax_xhost.recycle(dsts["slot"])
    dsts["slot"], before = slot, pointers(array)
    change(srcs, dsts)
    with pytest.raises(error) as caught:
        jax_xhost.transfer(srcs, dsts, **options)
    for word in words:
        caught.match(word)
    assert_equal(array, OLD)
    result = jax_xhost.transfer(me.array([VALUES, VALUES], 0), [array, slot])
    assert_equal(result, [VALUES, VALUES])
    assert pointers(result[0]) == before


@pytest.mark.parametrize("case", WRONG_SOURCES)
def test_a_wrong_source(solo, case):
    @solo.run
    def _(me):
        error, words, make = WRONG_SOURCES[case]
        wrong = make(me)
        check_refusal(
            me, error, ["middle.*kernel", words], lambda s, _: s["middle"].update(kernel=wrong)
        )


@pytest.mark.parametrize("case", WRONG_DESTINATIONS)
def test_a_wrong_destination(solo, case):
    @solo.run
    def _(me):
        error, words, make = WRONG_DESTINATIONS[case]
        wrong = make(me)
        check_refusal(
            me, error, ["middle.*kernel", words], lambda _, d: d["middle"].update(kernel=wrong)
        )


def test_other_paths(solo):
    @solo.run
    def _(me):
        extra = me.array(OLD, 0)
        check_refusal(me, ValueError, ["surplus"], lambda s, _: s.update(surplus=extra))
        check_refusal(me, ValueError, ["surplus"], lambda _, d: d.update(surplus=extra))
        check_refusal(me, ValueError, ["middle"], lambda s, _: s.update(middle=extra))
        assert_equal(extra, OLD)


def alias_of(array):
    """Another jax.Array on the same memory."""
    sharding = jax.NamedSharding(jax.sharding.Mesh(list(array.devices()), "x"), jax.P())
    alias = jax.device_put(array, sharding)
    assert alias is not array and pointers(alias) == pointers(array)
    return alias


@pytest.mark.parametrize("side", [0, 1], ids=["a source", "a destination"])
@pytest.mark.parametrize("how", ["itself", "an alias"])
def test_a_destination_that_shares_memory_with(solo, side, how):
    @solo.run
    def _(me):
        shared = []

        def share(*trees):
            shared.append(trees[side]["first"])
            trees[1]["middle"]["kernel"] = shared[0] if how == "itself" else alias_of(shared[0])
            if side == 1:  # the correct call that follows must find the memory unshared
                shared.clear()

        check_refusal(me, ValueError, ["first", "middle.*kernel"], share)
        if side == 0:
            assert_equal(shared[0], VALUES)


def test_one_slot_for_two_sources(solo):
    @solo.run
    def _(me):
        check_refusal(
            me,
            ValueError,
            ["slot", "middle.*kernel"],
            lambda _, dsts: dsts["middle"].update(kernel=dsts["slot"]),
        )


@pytest.mark.parametrize(
    ("error", "options"),
    [
        (TypeError, {"tag": 7}),
        (TypeError, {"tag": b"bytes"}),
        (ValueError, {"tag": "x" * 1025}),
        (ValueError, {"tag": "é" * 513}),
        (ValueError, {"timeout": -1}),
        (ValueError, {"timeout": math.nan}),
        ((TypeError, ValueError), {"timeout": "soon"}),
    ],
    ids=["int-tag", "bytes-tag", "long-tag", "long-utf8-tag", "negative", "nan", "text"],
)
def test_a_wrong_option(solo, error, options):
    solo.run(lambda me: check_refusal(me, error, list(options), **options))


@over("shm")
def test_too_many_leaves(solo):
    @solo.run
    def _(me):
        count = 131_072 + 1
        with pytest.raises(ValueError, match=r"131,?072"):
            jax_xhost.transfer([me.array(OLD, 0)] * count, [me.spec(OLD, 0)] * count)


@pytest.mark.parametrize("transform", ["jit", "grad", "vmap"])
def test_a_tracer(solo, transform):
    @solo.run
    def _(me):
        src, dst = me.array([np.ones(8, np.float32)] * 2, 0)
        for call in (
            lambda x: jax_xhost.transfer(x, dst).sum(),
            lambda x: jax_xhost.transfer(src, x).sum(),
            lambda x: jax_xhost.recycle(x),
        ):
            with pytest.raises(TypeError, match="between your jitted functions"):
                getattr(jax, transform)(call)(jnp.ones(8))
        assert_equal(dst, np.ones(8, np.float32))


def test_concrete_arrays_under_jit(solo):
    @solo.run
    def _(me):
        # This would run once, while tracing, and never again.
        src, dst = me.array([VALUES, OLD], 0)
        with pytest.raises(TypeError, match="between your jitted functions"):
            jax.jit(lambda: jax_xhost.transfer(src, dst))()
        assert_equal(dst, OLD)


def test_recycle_and_reserve_check_their_leaves(solo):
    @solo.run
    def _(me):
        good = me.array(OLD, 0)
        for wrong in OLD, deleted(me.array(OLD, 0)), alias_of(good):
            with pytest.raises((TypeError, ValueError), match="wrong"):
                jax_xhost.recycle({"good": good, "wrong": wrong})
            assert_equal(good, OLD)
        with pytest.raises((TypeError, ValueError), match=r"(?s)wrong.*sharding"):
            jax_xhost.reserve({"wrong": jax.ShapeDtypeStruct((8,), np.int32)})


@over(*IN_JOB)
def test_a_call_that_both_ends_refuse_leaves_the_channel_working(pair):
    @pair.run
    def _(me):
        src, dst = me.array(VALUES, 0), me.array(OLD, 1)
        with pytest.raises(ValueError):
            jax_xhost.transfer(me.array(pattern((4, 5)), 0), dst)
        with pytest.raises((TypeError, ValueError)):
            jax_xhost.transfer(me.array(VALUES.view(np.float32), 0), dst)
        with pytest.raises(ValueError):
            jax_xhost.transfer({"w": src, "surplus": src}, {"w": dst})
        with pytest.raises(TypeError):
            jax_xhost.transfer(VALUES, dst)
        result = jax_xhost.transfer(src, dst)
        if me.rank == 1:
            assert_equal(result, VALUES)
