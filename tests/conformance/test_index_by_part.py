"""An index and an axis for each part of the tree, as a hybrid model's cache needs."""

import jax
import numpy as np
import pytest

import jax_xhost
from harness import DEFAULT, assert_equal, increment, over, pattern, pointers
from harness.arrays import scattered


def cache(full, sliding, seed):
    return {
        "full": [pattern((full, 4), seed=[seed, layer]) for layer in range(2)],
        "fuller": pattern((3, 2), seed=[seed, 2]),
        "sliding": {"k": pattern((2, sliding), seed=[seed, 3])},
        "state": pattern((), seed=[seed, 4]),
    }


NEW, OLD = cache(2, 1, 0), cache(10, 4, 1)
AXES = {"": 0, "sliding": 1}
PAGES = {"full": [4, 9], "full/1": [0, 3], "fuller": None, "sliding": 2, "state": None}


def wanted():
    result = jax.tree.map(np.copy, NEW | {"full": OLD["full"], "sliding": OLD["sliding"]})
    result["full"][0][[4, 9]], result["full"][1][[0, 3]] = NEW["full"]
    result["sliding"]["k"][:, [2]] = NEW["sliding"]["k"]
    return result


@over(*DEFAULT, "link-nccl")
@pytest.mark.parametrize("everyone_knows", [False, True])
def test_each_part_has_its_own_pages_and_axis(pair, everyone_knows):
    @pair.run
    def _(me):
        dst = me.array(OLD, 1)
        before, index = pointers(dst), PAGES if me.rank == 1 or everyone_knows else None
        result = me.transfer(me.array(NEW, 0), dst, dst_index=index, axis=AXES)
        if me.rank == 1:
            assert_equal(result, wanted())
            assert pointers(result) == before


@over(*DEFAULT, "link-nccl")
def test_the_two_sides_may_group_leaves_differently_and_sources_are_read_at_once(pair):
    @pair.run
    def _(me):
        me.greet()
        new, old = (
            {name: pattern((6, 4), seed=[seed, ord(name)]) for name in "abc"} for seed in (0, 1)
        )
        src, dst = me.array(new, 0), me.array(old, me.sharding([(1, 0), (1, 1)], [None, "x"]))
        if me.rank == 0:
            transfer = me.start(src, dst, src_index={"": [5, 1], "c": None})
            jax.tree.map(increment, src)
            me.tell("donated")
            return transfer.wait()
        me.hear("donated")
        result = me.transfer(
            src, dst, dst_index={"a": [0, 1], "b": slice(2, 4), "c": slice(None, None, -1)}
        )
        assert_equal(result["a"], scattered(new["a"], old["a"], [5, 1], [0, 1]))
        assert_equal(result["b"], scattered(new["b"], old["b"], [5, 1], [2, 3]))
        assert_equal(result["c"], new["c"][::-1])


@over("shm", "link")
@pytest.mark.parametrize("case", ["counts swapped", "sharded axis"])
def test_ends_whose_parts_disagree_get_a_mismatch(pair, case):
    @pair.run
    def _(me):
        values = {name: pattern((4, 2)) for name in "ab"}
        dst = me.zeros_like(values, 1)
        options = [{"src_index": {"a": [0], "b": [0, 1]}}, {"dst_index": {"a": [0, 1], "b": [0]}}]
        if case == "sharded axis" and not me.link:  # There, each end learns the other's index.
            dst["b"] = me.zeros_like(values["b"], me.sharding([(1, 0), (1, 1)], ["x"]))
            options = [{}, {"dst_index": {"a": None, "b": [1, 0, 2, 3]}}]
        with pytest.raises(jax_xhost.MismatchError):
            me.transfer(me.array(values, 0), dst, **options[me.rank])


@over("shm")
def test_keys_must_cover_the_tree_and_each_cover_something(pair):
    @pair.run
    def _(me):
        src, dst = me.array(NEW, 0), me.array(OLD, 1)
        for error, words, options in [
            (
                ValueError,
                "covers leaf 'state'",
                {"dst_index": {k: PAGES[k] for k in list(PAGES)[:-1]}},
            ),
            (ValueError, "'ful'.*covers no leaf", {"dst_index": PAGES | {"ful": [0]}}),
            (ValueError, "axis covers leaf 'full/0'", {"dst_index": PAGES, "axis": {"sliding": 1}}),
            (ValueError, "'sliding/k' has 4", {"dst_index": PAGES | {"sliding": [4]}}),
            (
                ValueError,
                "'full/1'.* 2 .* 1",
                {"dst_index": PAGES | {"full/1": [0]}, "src_index": {"": None, "full": [0, 1]}},
            ),
            (ValueError, "'state'.*None", {"dst_index": PAGES | {"state": [0]}}),
            (TypeError, "paths", {"dst_index": {("full",): [0]}}),
            (TypeError, "integer", {"dst_index": PAGES | {"sliding": True}}),
        ]:
            with pytest.raises(error, match=words):
                jax_xhost.transfer(src, dst, **{"axis": AXES} | options)
        result = jax_xhost.transfer(src, dst, dst_index=PAGES, axis=AXES)
        if me.rank == 1:
            assert_equal(result, wanted())


@over("shm", "link")
def test_a_bare_integer_is_one_row(pair):
    @pair.run
    def _(me):
        new, old = pattern((3, 4)), pattern((5, 4), seed=1)
        result = me.transfer(me.array(new, 0), me.array(old, 1), src_index=2, dst_index=np.int32(0))
        if me.rank == 1:
            assert_equal(result, scattered(new, old, [2], [0]))
