"""What to check first on a real GPU: the behaviour of CUDA and XLA that the simulator only assumes.

`make test-gpu` runs these on hardware. Elsewhere they run on the simulator, which keeps them in
working order and shows nothing about a GPU.
"""

import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_xhost
from harness import MIB, assert_equal, increment, over, pattern, pointers

pytestmark = over("nccl")


@functools.partial(jax.jit, static_argnames=("side", "rounds"))
def _slowly(x, side, rounds):
    seed = jnp.full((side, side), x.ravel()[0] % 2, jnp.float32)
    spun = jax.lax.fori_loop(0, rounds, lambda _, m: jnp.tanh(m @ m), seed)
    return x + (spun.max() > 2)  # Never true, but the compiler cannot know.


def slowly(me, x, effort=1):
    """A copy of `x` that reads it only after a long chain of matrix products."""
    return _slowly(x, 8192 if me.route.gpu else 256, 40 * effort)


def test_results_can_be_read_donated_and_reused(pair):
    @pair.run
    def _(me):
        values = pattern(MIB // 4)
        arrays = [me.array(values, 0), me.zeros_like(values, 1)]
        before = pointers(arrays)
        for step in range(1, 51):
            sender, receiver = (step + 1) % 2, step % 2
            result = jax_xhost.transfer(arrays[sender], arrays[receiver])
            arrays[receiver] = increment(result) if me.rank == receiver else result
            jax_xhost.synchronize()
            assert pointers(arrays) == before
            if me.rank == receiver and step % 5 == 0:
                # Read through a copy: on the simulator, NumPy would share the array's memory.
                assert_equal(jnp.copy(arrays[receiver]), values + step)


def test_a_slow_earlier_reader_sees_the_old_values(pair):
    @pair.run
    def _(me):
        me.greet()
        old, new = pattern(MIB, seed=1), pattern(MIB, seed=2)
        for _ in range(2):  # The second time, no compilation gives the reader time to end.
            src, dst = me.array(new, 0), me.array(old, 1)
            seen = slowly(me, dst) if me.rank == 1 else None
            result = jax_xhost.transfer(src, dst)
            if me.rank == 1:
                assert_equal([seen, result], [old, new])


def test_a_slow_producers_values_arrive(pair):
    @pair.run
    def _(me):
        me.greet()
        for seed in range(2):
            values = pattern(MIB, seed=seed)
            src, dst = me.array(values, 0), me.zeros_like(values, 1)
            result = jax_xhost.transfer(slowly(me, src) if me.rank == 0 else src, dst)
            if me.rank == 1:
                assert_equal(result, values)


@pytest.mark.parametrize("dropping", [0, 1], ids=["sender", "receiver"])
def test_dropping_everything_in_flight_corrupts_nothing(pair, dropping):
    @pair.run
    def _(me):
        me.greet()
        values, other = pattern(MIB, seed=1), pattern(MIB, seed=2)
        src, dst = me.array(values, 0), me.zeros_like(values, 1)
        # Some allocations wait for running kernels, so the allocator's pool grows beforehand.
        me.array([other] * 8, me.rank)
        if me.rank == dropping:
            in_flight = pointers([src, dst])
            jax_xhost.start_transfer(src, dst)
            if me.rank == 0:
                src.delete()
            del src, dst
            gc.collect()
            newcomers = me.array([other] * 4, me.rank)
            assert not any(address in in_flight for address in pointers(newcomers))
        me.barrier()
        if me.rank == dropping:
            jax_xhost.synchronize()
            assert_equal(newcomers, [other] * 4)
        else:
            result = me.transfer(src, dst)
            if me.rank == 1:
                assert_equal(result, values)


def test_a_receive_into_a_slot_ends_while_later_compute_runs(pair):
    @pair.run
    def _(me):
        values = pattern(MIB // 4)
        jax_xhost.warm_up(me.array(values, 0), me.zeros_like(values, 1))
        # A receive that waited for the compute would lose however long the compute is.
        for effort in (1, 4, 16):
            src, dst, operand = me.array(values, 0), me.zeros_like(values, 1), me.array(values, 1)
            slot = jax_xhost.recycle(dst)
            compute = slowly(me, operand, effort) if me.rank == 1 else None
            me.barrier()
            transfer = jax_xhost.start_transfer(src, slot)
            transfer.wait()
            overlapped = me.gather(me.rank == 1 and not compute.is_ready())[1]
            if me.rank == 1:
                assert_equal([transfer.result(), compute], [values, values])
            if overlapped:
                return
        pytest.fail("the receive never ended before the compute did")


def test_transfers_interleave_with_psum(pair):
    @pair.run
    def _(me):
        # XLA:CPU's collectives between processes say nothing of NCCL's, so there it stays local.
        everywhere = me.sharding([0, 1] if me.route.gpu else [(me.rank, 0), (me.rank, 1)], ["x"])
        psum = jax.jit(
            jax.shard_map(
                lambda x: jax.lax.psum(x, "x"),
                mesh=everywhere.mesh,
                in_specs=jax.P("x"),
                out_specs=jax.P("x"),
            )
        )
        total = psum(me.array(np.ones(2, np.int32), everywhere)).block_until_ready()
        me.greet()
        values = [pattern(MIB // 4, seed=step) for step in range(10)]
        ends = [(me.array(v, i % 2), me.zeros_like(v, 1 - i % 2)) for i, v in enumerate(values)]
        results = []
        for src, dst in ends:
            transfer = jax_xhost.start_transfer(src, dst)
            total = psum(total)
            results.append(transfer.result())
        assert_equal(total, np.full(2, 2**11, np.int32))
        assert_equal(results[1 - me.rank :: 2], values[1 - me.rank :: 2])


def test_a_first_jit_while_a_receive_is_pending(pair):
    @pair.run
    def _(me):
        me.greet()
        values = pattern(1237)
        src, dst, operand = me.array(values, 0), me.zeros_like(values, 1), me.array(values, 1)
        if me.rank == 0:
            # Loading the new kernel may wait for the receive, so the send must not wait for it.
            me.hear("pending")
            me.transfer(src, dst)
            return
        transfer = jax_xhost.start_transfer(src, dst)
        me.tell("pending")
        fresh = jax.jit(lambda x: x[::-1] ^ 21)(operand)
        assert_equal([fresh, transfer.result()], [values[::-1] ^ 21, values])
