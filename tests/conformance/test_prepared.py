"""A call like an earlier one is not prepared again, and one that differs at all is."""

import contextlib
import dataclasses
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout

import jax_xhost
from harness import (
    MIB,
    assert_equal,
    eventually,
    holds,
    in_background,
    increment,
    out_of_memory,
    over,
    pattern,
    pointers,
    slow_copy,
)
from jax_xhost._runtime import _lifecycle, _session

pytestmark = over("shm")

OLD, NEW = pattern((16, 16), seed=1), pattern((16, 16), seed=2)


def start(src, dst, repeats=True, **options):
    """Starts a transfer, and checks whether it found a prepared call."""
    before = _lifecycle.job().prepare.cache_info().hits
    transfer = jax_xhost.start_transfer(src, dst, **options)
    assert _lifecycle.job().prepare.cache_info().hits - before == repeats
    return transfer


def teach(me, values):
    """Prepares the call that sends such values from rank 0 to rank 1."""
    start(me.array(values, 0), me.zeros_like(values, 1), repeats=False).wait()
    start(me.array(values, 0), me.zeros_like(values, 1)).wait()


@pytest.mark.parametrize("remote", ["array", "spec"])
def test_leaves_keep_their_paths_their_shards_and_their_memory(pair, remote):
    @pair.run
    def _(me):
        ends = [
            (0, 1),
            (1, 0),
            (0, (0, 1)),
            (me.sharding([(0, 0), (0, 1)], ["x"]), me.sharding([(1, 1), (1, 0)], [None, "x"])),
            (me.sharding([0, 1], ["x"]), me.sharding([1, (1, 1), 0])),
        ]
        # More than one fence takes, in an order that is not that of their paths.
        ends = [ends[i % len(ends) if i < 20 else 0] for i in range(150)]
        dst = [me.zeros_like(OLD[:4, :4], there) for _, there in ends]
        before = pointers(dst)
        for step in range(3):
            values = [pattern((4, 4), seed=1000 * step + i) for i in range(len(ends))]
            src = [me.array(v, here) for v, (here, _) in zip(values, ends, strict=True)]
            if remote == "spec":
                src = [
                    a if holds(a) else me.spec(v, a.sharding)
                    for a, v in zip(src, values, strict=True)
                ]
            given, dst = dst, start(tuple(src), dst, repeats=step > 0).result()
            assert type(dst) is list and pointers(dst) == before
            for old, result, expected in zip(given, dst, values, strict=True):
                assert old.is_deleted() == holds(result)
                if holds(result):
                    assert_equal(result, expected)


def laid_out(array):
    return jax.device_put(array, Format(Layout((1, 0)), array.sharding)) if holds(array) else array


@pytest.mark.parametrize(
    "change", ["shape", "dtype", "device", "source layout", "destination layout", "keys"]
)
def test_a_call_that_differs_in_one_leaf_is_not_taken_for_it(pair, change):
    @pair.run
    def _(me):
        values = {"a": OLD, "b": NEW, "c": OLD}
        teach(me, values)
        values["b"] = {"shape": NEW.reshape(32, 8), "dtype": NEW.view(np.float32)}.get(change, NEW)
        if change == "keys":
            values["d"] = values.pop("c")
        src, dst = me.array(values, 0), me.zeros_like(values, 1)
        if change == "device":
            dst["b"] = me.zeros_like(NEW, (1, 1))
        if change.endswith("layout"):
            tree = src if change == "source layout" else dst
            tree["b"] = laid_out(tree["b"])
        unseen = change == ("destination layout", "source layout")[me.rank]
        result = start(src, dst, repeats=unseen).result()
        if me.rank == 1:
            assert result.keys() == values.keys()
            assert_equal(result, values)


def test_a_bare_leaf_is_not_taken_for_a_list_of_one(pair):
    @pair.run
    def _(me):
        teach(me, NEW)
        teach(me, [NEW])
        with pytest.raises(ValueError, match="path"):
            jax_xhost.transfer(me.array(NEW, 0), me.array([OLD], 1))


def test_options_are_not_forgotten(pair):
    @pair.run
    def _(me):
        teach(me, NEW)
        backward = slice(None, None, -1)
        for options, expected in [
            ({"accumulate": True}, OLD + NEW),
            ({"src_index": backward}, NEW[::-1]),
            ({"dst_index": backward}, NEW[::-1]),
            ({"axis": 1}, NEW),
        ]:
            for repeats in False, True:
                result = start(me.array(NEW, 0), me.array(OLD, 1), repeats, **options).result()
                if me.rank == 1:
                    assert_equal(result, expected)
        for options in {"axis": False}, {"accumulate": None}, {"timeout": -1}:
            with pytest.raises((TypeError, ValueError), match=next(iter(options))):
                jax_xhost.transfer(me.array(NEW, 0), me.array(OLD, 1), **options)
        if me.rank == 1:
            with pytest.raises(jax_xhost.TransferTimeout, match="'lonely'"):
                start(me.array(NEW, 0), me.array(OLD, 1), tag="lonely", timeout=0.05).wait()


def test_shared_memory_and_deleted_leaves_are_still_found(pair):
    @pair.run
    def _(me):
        teach(me, [NEW, OLD])
        src, dst = me.array([NEW, OLD], 0), me.zeros_like([OLD, OLD], 1)
        with pytest.raises(ValueError, match="share memory"):
            jax_xhost.transfer(src, [dst[0], dst[0]])
        for tree in src, dst:
            dead = me.zeros_like(OLD, tree[0].sharding)
            dead.delete()
            sides = [[side[0], dead] if side is tree else side for side in (src, dst)]
            with pytest.raises(ValueError, match="deleted"):
                jax_xhost.transfer(*sides)
        result = start([src[0], src[0]], [dst[0], dst[0]]).result()
        if me.rank == 1:
            assert result[0] is result[1]
            assert_equal(result, [NEW, NEW])

        mine = me.array(NEW, me.rank)
        for repeats in False, True:
            start(mine, me.array(OLD, me.rank), repeats).wait()
        with pytest.raises(ValueError, match="shares memory"):
            jax_xhost.transfer(mine, mine)


def test_earlier_readers_and_writers_are_awaited(pair):
    @pair.run
    def _(me):
        for slow in None, 0, 1:
            # Each device has a fence of its own, and only the second has to wait.
            src, dst = me.array([NEW, NEW], 0), [me.array(OLD, (1, 0)), me.array(OLD, (1, 1))]
            if me.rank == slow == 0:
                src[1] = jax.jit(slow_copy, out_shardings=src[1].sharding)(src[1])
            seen = slow_copy(dst[1]) if me.rank == slow == 1 else None
            result = start(src, dst, repeats=slow is not None).result()
            if me.rank == 1:
                assert_equal(result, [NEW, NEW])
                if slow:
                    assert_equal(seen, OLD)


def test_a_source_is_lent_until_its_send_has_ended(pair):
    @pair.run
    def _(me):
        values = pattern(MIB // 4)
        teach(me, values)
        src, dst = me.array(values, 0), me.zeros_like(values, 1)
        if me.rank == 1:
            me.hear("overwritten")
            assert_equal(start(src, dst).result(), values)
        else:
            start(src, dst)
            increment(src).block_until_ready()
            del src
            gc.collect()
            _litter = [me.zeros_like(values, 0) for _ in range(8)]
            me.tell("overwritten")

        src = me.array(values, 0)
        before, _kept = pointers(src), start(src, me.zeros_like(values, 1))
        eventually(lambda: not _session.sessions[0].pending)
        if me.rank == 0:
            assert pointers(increment(src)) == before


def test_memory_that_numpy_can_see_is_never_written(pair):
    @pair.run
    def _(me):
        teach(me, [NEW] * 12)
        dst = me.array([OLD] * 12, 1)
        seen = np.asarray(dst[10]) if me.rank == 1 else None
        result = start(me.array([NEW] * 12, 0), dst).result()
        if me.rank == 1:
            assert all(leaf.is_deleted() for leaf in dst)
            assert_equal(result, [NEW] * 12)
            np.testing.assert_array_equal(seen, OLD)
            assert jax_xhost.stats()["reallocated"] == 1


def test_a_prepared_call_serves_under_any_setting(pair):
    @pair.run
    def _(me):
        with jax.enable_x64():
            wide = pattern(8, np.int64)
            teach(me, wide)
            src, dst = me.array(wide, 0), me.zeros_like(wide, 1)
        result = start(src, dst).result()
        if me.rank == 1:
            with jax.enable_x64():
                assert_equal(result, wide)

        teach(me, NEW)
        for context in [
            jax.disable_jit,
            lambda: jax.debug_nans(True),
            lambda: jax.debug_infs(True),
            lambda: jax.set_mesh(me.sharding([0, 1]).mesh),
            lambda: jax.transfer_guard("disallow"),
            contextlib.nullcontext,
        ]:
            src, dst = me.array(NEW, 0), me.array(OLD, 1)
            with context():
                result = start(src, dst).result()
            if me.rank == 1:
                assert_equal(result, NEW)

        src, dst = me.array(NEW, 0), me.array(OLD, 1)
        for transformation in jax.jit, jax.grad:
            with pytest.raises(TypeError, match="cannot be traced"):
                transformation(lambda _: jax_xhost.transfer(src, dst))(1.0)
        with pytest.raises(TypeError, match="cannot be traced"):
            jax.jit(lambda seconds: jax_xhost.transfer(src, dst, timeout=seconds))(1.0)


def test_errors_and_cancel_hand_the_destinations_back(pair):
    @pair.run
    def _(me):
        teach(me, {"a": NEW})
        src, dst = me.array({"a": NEW}, 0), me.array({"a": OLD}, 1)
        if me.rank == 1:
            dst = start(src, dst, tag="cancelled").cancel()
        else:
            src = me.array({"a": NEW[:3]}, 0)
            dst = me.array({"a": OLD[:3]}, 1)
        with pytest.raises(jax_xhost.MismatchError) as caught:
            start(src, dst, repeats=me.rank == 1).wait()
        dst = caught.value.dsts
        with pytest.raises(jax_xhost.MismatchError):  # The channel has failed: nothing is consumed.
            jax_xhost.start_transfer(src, dst)
        if me.rank == 1:
            assert_equal(dst["a"], OLD)


def test_a_source_whose_computation_failed_consumes_nothing_and_takes_its_turn(pair):
    @pair.run
    def _(me):
        def sides():
            return [me.array(NEW, 0), me.array(NEW, 1)], [me.array(OLD, 1), me.array(OLD, 0)]

        for repeats in False, True:
            start(*sides(), repeats).wait()
        src, dst = sides()
        if me.rank == 0:
            src[0] = out_of_memory(src[0])
        with pytest.raises(jax_xhost.PeerError if me.rank else RuntimeError, match="Out of memory"):
            me.transfer(src, dst)
        if me.rank == 0:
            assert_equal(dst[1], OLD)


def test_narrow_types_are_copied_in_every_call(pair):
    @pair.run
    def _(me):
        for seed in range(2):
            narrow = pattern(8, jnp.int4, seed)
            result = start(me.array(narrow, 0), me.zeros_like(narrow, 1), repeats=seed > 0).result()
            if me.rank == 1:
                assert_equal(result, narrow)


def test_a_slot_is_used_once_and_after_its_arrays_last_reader(pair):
    @pair.run
    def _(me):
        for step in range(3):
            values, old = pattern((16, 16), seed=10 + step), me.array(OLD, 1)
            seen, before = slow_copy(old) if me.rank == 1 else None, pointers(old)
            slot = jax_xhost.recycle(old)
            result = start(me.array(values, 0), slot, repeats=step > 0).result()
            if me.rank == 1:
                assert old.is_deleted() and pointers(result) == before
                assert_equal([result, seen], [values, OLD])
        if me.rank == 1:
            with pytest.raises(ValueError, match="used"):
                jax_xhost.transfer(me.array(NEW, 0), slot)


@pytest.mark.parametrize("sharded", [False, True])
def test_each_repeat_has_its_own_index_which_is_checked(pair, sharded):
    @pair.run
    def _(me):
        here, there = (me.sharding([(r, 0), (r, 1)], ["x"]) if sharded else r for r in (0, 1))
        src, dst, expected = me.array(NEW, here), me.array(OLD, there), OLD.copy()
        indices = [([0], [15]), ([9], [1]), ([3, 3, 12], [8, 0, 7]), (slice(4), np.arange(2, 6))]
        for step, (read, written) in enumerate(indices):
            dst = start(src, dst, step > 0, src_index=read, dst_index=written).result()
            expected[written] = NEW[read]
        for written, why in (
            ([16, 0], "out of range"),
            ([-1, 0], "wrapped"),
            ([2, 2], "more than once"),
        ):
            with pytest.raises(ValueError, match=why):
                jax_xhost.transfer(src, dst, src_index=[0, 1], dst_index=written)
        if me.rank == 1:
            assert_equal(dst, expected)


@over("link")
@pytest.mark.parametrize("first", [0, 1], ids=["sender first", "receiver first"])
def test_a_link_plans_again_when_the_other_end_changes(pair, first):
    @pair.run
    def _(me):
        def laid(rank, dims):
            return me.sharding([(rank, 0), (rank, 1)], dims)

        def call(step, values, dims):
            if me.rank != first:
                me.hear(step)
            mine = me.array(values, laid(0, dims)) if me.rank == 0 else me.array(OLD, laid(1, rows))
            if me.rank == 1 and step != "last":  # A receive guesses only if its fence has run.
                mine = jax_xhost.recycle(mine)
                mine._array.block_until_ready()
            transfer = me.link.receive(mine) if me.rank else me.link.send(mine)
            if me.rank == first:
                me.tell(step)
            return transfer

        rows, columns = ["x"], [None, "x"]
        for step, dims in enumerate([rows, rows, rows, columns, columns, rows]):
            values = pattern((16, 16), seed=step)
            transfer = call(str(step), values, dims)
            transfer.wait()
            if me.rank == 1:
                assert transfer._turn.event.guessed == (step > 0)
                assert_equal(transfer.result(), values)
        with pytest.raises(jax_xhost.MismatchError) as caught:
            call("last", NEW.reshape(8, 32), rows).wait()
        if me.rank == 1:
            assert_equal(caught.value.dsts, OLD)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Box:
    value: object
    label: object = dataclasses.field(metadata={"static": True})


class Owner:
    def __eq__(self, other):
        return isinstance(other, Owner)

    def __hash__(self):
        return 0


def test_metadata_need_not_be_comparable_and_keeps_no_array_alive(pair):
    @pair.run
    def _(me):
        def boxed(label):
            return Box(me.array(NEW, 0), label), Box(me.array(OLD, 1), label)

        start(*boxed(Owner()), repeats=False).wait()
        owner = Owner()
        owner.transfer = start(*boxed(owner))
        owner.transfer.wait()
        result = weakref.ref(owner.transfer.result().value)
        del owner

        def freed():  # A thread of the library's may hold the call a moment longer.
            gc.collect()
            return result() is None

        eventually(freed)

        for _ in range(3):
            start(*boxed(np.arange(2)), repeats=False).wait()
        teach(me, NEW)


def test_threads_share_caches_that_overflow_under_them(pair):
    @pair.run
    def _(me):
        def exchange(tag):
            for step in range(150):
                # A new key is a new tree, though it needs no new program.
                values = {f"{tag}{step}": pattern(1 + step // 3 % 5, seed=step)}
                for _ in range(2):
                    result = me.move(values, tag=tag).result()
                    if me.rank == 1:
                        assert result.keys() == values.keys()
                        assert_equal(result, values)

        for thread in [in_background(exchange, tag) for tag in "abc"]:
            thread.result()
        cache = _lifecycle.job().prepare.cache_info()
        assert cache.currsize == cache.maxsize < cache.misses
