"""Destinations are consumed, sources are untouched, and no reader sees memory change under it."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_xhost
from harness import (
    DEFAULT,
    MIB,
    assert_equal,
    increment,
    over,
    pattern,
    pointers,
    slow_copy,
)


@over("shm", "nccl", "link")
def test_a_destination_is_consumed_at_the_call(pair):
    @pair.run
    def _(me):
        me.greet()
        values = pattern(8)
        src, dst = me.array(values, 0), me.zeros_like(values, 1)
        if me.rank == 0:
            me.hear("checked")
        transfer = me.start(src, dst)
        if me.rank == 1:
            assert dst.is_deleted()
            me.tell("checked")
        transfer.wait()


@over("shm", "nccl", "link")
def test_a_result_can_be_read_donated_and_received_into_again(pair):
    @pair.run
    def _(me):
        dst = me.zeros_like(pattern(8), 1)
        before = pointers(dst)
        for step in range(20):
            values = pattern(8, seed=step)
            result = me.start(me.array(values, 0), dst).result()
            if me.rank == 1:
                assert_equal(result, values)
                dst = increment(result) if step % 2 else result
                assert_equal(dst, values + step % 2)
                assert pointers(dst) == before
        assert jax_xhost.stats()["reallocated"] == 0


@over("shm", "nccl", "link")
@pytest.mark.parametrize("recycled", [False, True], ids=["array", "slot"])
def test_an_earlier_reader_of_the_destination_sees_its_old_values(pair, recycled):
    @pair.run
    def _(me):
        old, new = pattern(8, seed=1), pattern(8, seed=2)
        src, dst = me.array(new, 0), me.array(old, 1)
        me.move(old).wait()
        if me.rank == 1:
            before, read = pointers(dst), slow_copy(dst, 200)
            dst = jax_xhost.recycle(dst) if recycled else dst
        result = me.transfer(src, dst)
        if me.rank == 1:
            assert_equal([read, result], [old, new])
            assert pointers(result) == before


@over("shm", "nccl", "link")
def test_a_source_that_is_still_being_computed(pair):
    @pair.run
    def _(me):
        values = pattern(8)
        me.greet()
        src = me.array(values, 0)
        result = me.transfer(slow_copy(src, 200) if me.rank == 0 else src, me.zeros_like(values, 1))
        if me.rank == 1:
            assert_equal(result, values)


@over(*DEFAULT, "link-nccl")
@pytest.mark.parametrize("fate", ["dropped", "deleted", "donated"])
def test_a_source_in_flight_survives_being(pair, fate):
    if pair.route.cpu_peer and fate == "deleted":
        pytest.skip("on a link, a GPU learns too late that it must stage to copy its sources")

    @pair.run
    def _(me):
        me.greet()
        values = pattern(MIB // 4)
        src, dst = me.array(values, 0), me.zeros_like(values, 1)
        if me.rank == 1:
            me.hear("overwritten")
            assert_equal(me.transfer(src, dst), values)
            return
        me.start(src, dst)
        if fate == "deleted":
            src.delete()
        elif fate == "donated" and me.route.gpu and not me.route.staged:
            with pytest.raises((jax.errors.JaxRuntimeError, ValueError)):
                increment(src).block_until_ready()
        elif fate == "donated":
            assert_equal(increment(src), values + 1)
        del src
        gc.collect()
        # Whatever was freed too early is now handed out again, and filled.
        _litter = [me.zeros_like(values, 0) for _ in range(8)]
        me.tell("overwritten")


@pytest.mark.parametrize("ending", ["wait", "synchronize"])
def test_a_source_is_donated_without_a_copy_once_its_send_has_ended(pair, ending):
    @pair.run
    def _(me):
        values = pattern(MIB // 4)
        src = me.array(values, 0)
        before = pointers(src)
        transfer = me.start(src, me.zeros_like(values, 1))
        transfer.wait() if ending == "wait" else jax_xhost.synchronize()
        if me.rank == 0:
            assert pointers(increment(src)) == before


def test_a_source_with_an_index_is_donated_at_once_without_a_copy(pair):
    @pair.run
    def _(me):
        me.greet()
        values = pattern(MIB // 4)
        src, dst = me.array(values, 0), me.zeros_like(values[:3], 1)
        if me.rank == 1:
            me.hear("donated")
            assert_equal(me.transfer(src, dst, src_index=[9, 2, 4]), values[[9, 2, 4]])
        else:
            before = pointers(src)
            me.start(src, dst, src_index=[9, 2, 4])
            assert pointers(increment(src).block_until_ready()) == before
            me.tell("donated")


@over("shm", "nccl", "link")
def test_tied_weights_are_sent_once_and_stay_tied(pair):
    @pair.run
    def _(me):
        values = pattern((64, 32))
        src, dst = me.array(values, 0), me.zeros_like(values, 1)
        before = pointers(dst)
        result = me.transfer({"embed": src, "head": src}, {"embed": dst, "head": dst})
        stats = jax_xhost.stats()
        assert stats["bytes_sent"] + stats["bytes_received"] == values.nbytes
        if me.rank == 1:
            assert result["embed"] is result["head"]
            assert_equal(result["head"], values)
            assert pointers(result["head"]) == before


@over("shm", "nccl", "link")
def test_one_source_may_fill_two_destinations(pair):
    @pair.run
    def _(me):
        values = pattern(8)
        src, dsts = me.array(values, 0), me.zeros_like([values, values], 1)
        before = pointers(dsts)
        result = me.transfer([src, src], dsts)
        if me.rank == 1:
            assert_equal(result, [values, values])
            assert pointers(result) == before


@over("shm", "link")
@pytest.mark.parametrize("sharing", ["view", "device_put"])
def test_memory_that_numpy_can_see_is_never_written(pair, sharing):
    @pair.run
    def _(me):
        old = pattern(1024, seed=9)
        dst = me.array(old, 1)
        if me.rank == 1:
            if sharing == "view":
                seen = np.asarray(dst)
            else:
                raw = np.empty(old.nbytes + 64, np.uint8)
                seen = raw[-raw.ctypes.data % 64 :][: old.nbytes].view(old.dtype)
                seen[:] = old
                dst = jax.device_put(seen, dst.sharding)
            assert dst.unsafe_buffer_pointer() == seen.ctypes.data
        for step in range(3):
            values = pattern(1024, seed=step)
            result = me.transfer(me.array(values, 0), dst)
            if me.rank == 1:
                assert dst.is_deleted()
                assert_equal(result, values)
                np.testing.assert_array_equal(seen, old)
                assert jax_xhost.stats()["reallocated"] == 1
                dst = result


@over("shm", "nccl")
def test_recycle_consumes_arrays_and_keeps_their_memory(pair):
    @pair.run
    def _(me):
        values = {"a": pattern(8), "b": pattern((64, 32), np.float32)}
        arrays = me.zeros_like(values, 1)
        before, shardings = pointers(arrays), {name: a.sharding for name, a in arrays.items()}
        slots = jax_xhost.recycle(arrays)
        for name, slot in slots.items():
            assert isinstance(slot, jax_xhost.Slot)
            assert (slot.shape, slot.dtype) == (values[name].shape, values[name].dtype)
            assert slot.sharding == shardings[name]
            assert me.rank == 0 or arrays[name].is_deleted()
        result = jax_xhost.transfer(me.array(values, 0), slots)
        if me.rank == 1:
            assert_equal(result, values)
            assert pointers(result) == before


@over("shm", "nccl")
def test_reserve_gives_slots_that_nobody_can_read(pair):
    @pair.run
    def _(me):
        values = pattern((64, 32))
        spec = me.spec(values, me.sharding([0, 1], ["x"]))
        (slot,) = jax_xhost.reserve((spec,))
        assert (slot.shape, slot.dtype, slot.sharding) == (spec.shape, spec.dtype, spec.sharding)
        with pytest.raises(TypeError):
            jnp.sum(slot)
        assert_equal(jax_xhost.transfer(me.array(values, 0), slot), values)


def test_a_receive_into_a_slot_ends_while_later_compute_runs(pair):
    @pair.run
    def _(me):
        if me.route.gpu:
            pytest.skip("on GPU a loop of unknown length holds the thread that launches it")
        values = pattern(8)
        src, other = me.array(values, 0), me.array(values, 1)
        me.move(values).wait()
        # A slow machine only needs a longer computation; a stalled receive outlasts them all.
        for steps in 300, 3000, 30000:
            dst, overlapped = me.zeros_like(values, 1), False
            if me.rank == 1:
                dst = jax_xhost.recycle(dst)
                later = slow_copy(other, steps)
            transfer = me.start(src, dst)
            transfer.wait()
            if me.rank == 1:
                overlapped = not later.is_ready()
                assert_equal([transfer.result(), later], [values, values])
            if me.gather(overlapped)[1]:
                return
        raise AssertionError("the receive waited for a computation dispatched after recycle()")


@over("shm", "nccl")
@pytest.mark.parametrize("context", ["disable_jit", "debug_nans", "set_mesh", "transfer_guard"])
def test_the_callers_jax_context_changes_nothing(pair, context):
    @pair.run
    def _(me):
        values, nans = pattern(8, np.float32), np.full(8, np.nan, np.float32)
        values[0] = np.nan
        src, dst = me.array(values, 0), me.array(nans, 1)
        before = pointers(dst)
        with {
            "disable_jit": lambda: jax.disable_jit(),
            "debug_nans": lambda: jax.debug_nans(True),
            "set_mesh": lambda: jax.set_mesh(me.sharding([0, 1]).mesh),
            "transfer_guard": lambda: jax.transfer_guard("disallow"),
        }[context]():
            result = jax_xhost.transfer(src, dst)
        if me.rank == 1:
            assert dst.is_deleted()
            assert_equal(result, values)
            assert pointers(result) == before
