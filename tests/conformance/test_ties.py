"""A destination that is given twice is written once, so its two leaves must ask for the same."""

import jax.numpy as jnp
import numpy as np
import pytest

import jax_xhost
from harness import assert_equal, over, pattern
from harness.member import SECRET

NEW, OLD = pattern((4, 4), seed=1), pattern((4, 4), seed=2)
DIFFERENT, SAME = {"a": [0], "b": [1]}, {"a": [2], "b": np.array([2])}


def twice(leaf):
    return {"a": leaf, "b": leaf}


@over("shm", "nccl")
@pytest.mark.parametrize(
    "options",
    [
        {"src_index": DIFFERENT, "dst_index": DIFFERENT},
        {"src_index": DIFFERENT, "dst_index": SAME},
        {"src_index": SAME, "dst_index": DIFFERENT},
        {"src_index": {"a": [3, 2, 1, 0], "b": None}},
        {"src_index": [0], "dst_index": [1], "axis": {"a": 0, "b": 1}},
    ],
    ids=["both", "source", "destination", "one has none", "axis"],
)
def test_tied_leaves_whose_indices_differ_are_refused(pair, options):
    @pair.run
    def _(me):
        src, dst = me.array(NEW, 0), me.array(OLD, 1)
        for convert in None, lambda tree: twice(~tree["a"]):
            with pytest.raises(ValueError, match=r"'a' and leaf 'b'.*indices differ"):
                jax_xhost.transfer(twice(src), twice(dst), convert=convert, **options)
        result = jax_xhost.transfer(twice(src), twice(dst), src_index=SAME, dst_index=SAME)
        if me.rank == 1:
            assert result["a"] is result["b"]
            assert_equal(result["a"], np.concatenate([OLD[:2], NEW[2:3], OLD[3:]]))


@over("shm", "link")
def test_one_source_may_fill_separate_destinations_from_different_rows(pair):
    @pair.run
    def _(me):
        src, dst = twice(me.array(NEW, 0)), me.array(twice(OLD[:1]), 1)
        result = me.transfer(src, dst, src_index=DIFFERENT)
        if me.rank == 1:
            assert_equal(result, [NEW[:1], NEW[1:2]])


@over("link")
def test_on_a_link_each_end_judges_the_indices_that_it_sees(pair):
    @pair.run
    def _(me):
        src, dst = twice(me.array(NEW, 0)), twice(me.array(OLD, 1))
        if me.rank == 1:
            with pytest.raises(ValueError, match="indices differ"):
                me.link.receive(dst, index=DIFFERENT, tag="receiver")
        with pytest.raises(jax_xhost.MismatchError, match="same destination") as caught:
            me.transfer(src, dst, src_index=DIFFERENT, dst_index=SAME)
        if me.rank == 1:
            assert_equal(caught.value.dsts["a"], OLD)


def test_a_fetch_refuses_tied_leaves_whose_indices_differ():
    with (
        jax_xhost.Publisher("127.0.0.1:0", secret=SECRET) as publisher,
        jax_xhost.Subscriber(publisher.address, secret=SECRET) as subscriber,
    ):
        publisher.publish(twice(jnp.asarray(NEW)), version=1)
        dst = jnp.asarray(OLD[:1])
        with pytest.raises(ValueError, match="indices differ"):
            subscriber.fetch(twice(dst), index=DIFFERENT).result()
        assert_equal(subscriber.fetch(twice(dst), index=SAME).result(), twice(NEW[2:3]))
    jax_xhost.shutdown()
