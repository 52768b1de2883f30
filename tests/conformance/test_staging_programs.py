"""Staging launches few programs, launches them together, and compiles them in `warm_up`."""

import contextlib
import threading
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout

import jax_xhost
from harness import (
    KIB,
    MIB,
    assert_equal,
    compilations,
    eventually,
    increment,
    over,
    pattern,
    pointers,
)
from harness.arrays import scattered
from jax_xhost._memory import _chunks, _device, _grouping, _outflow, _packing, _shards
from jax_xhost.cli.bench import _steps
from jax_xhost.cli.bench._cases import model_shapes

pytestmark = over("staged")
BUDGET = 4 * MIB


@contextlib.contextmanager
def device_held():
    """Until the block ends, threads in `_steps.one_queue` can run nothing on the first device.

    It yields zeros on that device, which are not computed until then.
    """
    released, state = threading.Event(), jax.device_put(np.zeros(4096, np.float32))
    with mock.patch.object(_steps, "time", types.SimpleNamespace(sleep=lambda _: released.wait())):
        step = _steps._step()(state)
        try:
            yield step
        finally:
            released.set()
            step.block_until_ready()


def model(nbytes):
    """As a list, whose paths put the layers' leaves in an irregular order."""
    return [pattern(shape, seed=i) for i, shape in enumerate(model_shapes(nbytes).values())]


def test_whole_shards_leave_a_device_that_never_becomes_free(pair):
    @pair.run
    def _(me):
        values = [pattern(16 * KIB, seed=i) for i in range(200)]
        src, dst = me.array(values, 0), me.zeros_like(values, 1)
        with _steps.one_queue(), device_held() if me.rank == 0 else contextlib.nullcontext():
            result = me.transfer(src, dst, budget=BUDGET, timeout=20)
        if me.rank == 1:
            assert_equal(result, values)


@pytest.mark.parametrize("leaves", [1, 200])
def test_a_busy_receiver_takes_in_most_of_its_budget_and_no_more(pair, leaves):
    @pair.run
    def _(me):
        values = [pattern(3 * MIB // leaves, seed=i) for i in range(leaves)]
        src = me.array(values, 0)
        dst = jax_xhost.recycle(me.zeros_like(values, 1)) if me.rank else me.spec(values, 1)
        with _steps.one_queue(), device_held() if me.rank == 1 else contextlib.nullcontext():
            transfer = me.start(src, dst, budget=BUDGET)
            if me.rank == 1:
                eventually(lambda: transfer.progress()[0] > BUDGET / 2, timeout=20)
                with pytest.raises(TimeoutError):
                    transfer.wait(timeout=0.3)
                assert jax_xhost.stats()["staged"] <= BUDGET
        transfer.wait()
        if me.rank == 1:
            assert_equal(transfer.result(), values)


def test_a_busy_sender_cuts_most_of_its_budget_in_one_turn(pair):
    @pair.run
    def _(me):
        values = pattern(3 * MIB)  # 12 MiB
        src, dst = me.array(values, 0), me.zeros_like(values, 1)
        sizes, run = [], _packing.Launch.run

        def run_and_measure(launch):
            parts = run(launch)
            sizes.extend(part.nbytes for part in parts)
            return parts

        with _steps.one_queue(), contextlib.ExitStack() as stack:
            if me.rank == 0:
                stack.enter_context(mock.patch.object(_packing.Launch, "run", run_and_measure))
                stack.enter_context(device_held())
            transfer = me.start(src, dst, budget=BUDGET)
            if me.rank == 0:
                eventually(lambda: sum(sizes) > BUDGET / 2, timeout=20)
                with pytest.raises(TimeoutError):
                    transfer.wait(timeout=0.3)
                assert sum(sizes) <= BUDGET and jax_xhost.stats()["staged"] == 0
        transfer.wait()
        if me.rank == 1:
            assert_equal(transfer.result(), values)


def test_an_idle_sender_reads_only_a_little_ahead_of_a_slow_receiver(pair):
    @pair.run
    def _(me):
        values = pattern(3 * MIB)
        src = me.array(values, 0)
        dst = jax_xhost.recycle(me.zeros_like(values, 1)) if me.rank else me.spec(values, 1)
        never_busy = mock.patch.object(_outflow, "_BUSY_SECONDS", 1000)  # However slow the machine.
        with _steps.one_queue(), device_held() if me.rank == 1 else never_busy:
            transfer = me.start(src, dst, budget=1 if me.rank == 1 else BUDGET)
            if me.rank == 0:
                eventually(lambda: jax_xhost.stats()["staged"] >= BUDGET / 4, timeout=20)
                with pytest.raises(TimeoutError):
                    transfer.wait(timeout=0.3)
                assert jax_xhost.stats()["staged"] < BUDGET / 2
            me.barrier()
        transfer.wait()
        if me.rank == 1:
            assert_equal(transfer.result(), values)


@pytest.mark.parametrize("budget", [BUDGET, 256 * MIB], ids=["read later", "copied at the call"])
def test_a_model_takes_few_programs_and_none_after_warm_up(pair, budget):
    @pair.run
    def _(me):
        values = model(16 * MIB)
        src, dst = me.array(values, 0), me.zeros_like(values, 1)
        before = pointers(dst)
        jax.clear_caches()
        with compilations() as compiled:
            jax_xhost.warm_up(src, dst, budget=budget)
        assert len(compiled) <= 20
        with compilations() as compiled:
            result = me.transfer(src, dst, budget=budget)
        assert compiled == []
        if me.rank == 1:
            assert_equal(result, values)
            assert pointers(result) == before


@pytest.mark.parametrize(
    "convert", [None, lambda tree: tree | {"a": -tree["a"]}], ids=["", "convert"]
)
@pytest.mark.parametrize("budget", [1, 256 * MIB])
def test_warm_up_covers_every_kind_of_leaf(pair, convert, budget):
    @pair.run
    def _(me):
        values = {
            "a": pattern((64, 700)),
            "by columns": pattern((64, 700), np.float16),
            "narrow": pattern((64, 30), jnp.int4),
            "on host": pattern((64, 700), np.uint32),
            "spec": pattern((64, 5)),
            "tied": pattern((64, 6)),
        }
        rows, columns = me.sharding([(0, 0), (0, 1)], "x"), me.sharding([(1, 0), (1, 1)])
        src, dst = me.array(values, rows), me.zeros_like(values, columns)
        for tree, where in (src, rows), (dst, columns):
            tree["tied again"] = tree["tied"]
            host = where.with_memory_kind("pinned_host")
            if where.addressable_devices:
                tree["on host"] = jax.device_put(tree["on host"], host)
                tree["by columns"] = jax.device_put(
                    tree["by columns"], Format(Layout((1, 0)), where)
                )
            else:
                tree["on host"] = jax.ShapeDtypeStruct((64, 700), np.uint32, sharding=host)
        dst["spec"] = me.spec(values["spec"], columns)
        jax.clear_caches()
        jax_xhost.warm_up(src, dst, budget=budget, convert=convert)
        with compilations() as compiled:
            result = me.transfer(src, dst, budget=budget, convert=convert)
        assert compiled == []
        if me.rank == 1:
            expected = values | {"tied again": values["tied"]}
            assert_equal(result, convert(expected) if convert else expected)


def test_a_source_that_has_left_keeps_no_host_copy_and_is_donated_in_place(pair):
    @pair.run
    def _(me):
        values = [pattern((64, 64), seed=i) for i in range(2)]
        src, dst = me.array(values, 0), me.zeros_like(values, 1)
        if me.rank == 0:  # NumPy cannot view this one in place, as it cannot any on an accelerator.
            src[0] = jax.device_put(src[0], Format(Layout((1, 0)), src[0].sharding))
        for _ in range(20):
            dst = me.transfer(src, dst, budget=1)
            if me.rank == 0:
                before = pointers(src[1])
                src[1] = increment(src[1])
                assert pointers(src[1]) == before
                assert src[0]._npy_value is None and src[0].addressable_data(0)._npy_value is None


def test_the_strictest_global_promotion_rules_reach_the_workers_and_change_nothing(pair):
    @pair.run
    def _(me):
        new, old = pattern((4, 8, 6)), pattern((4, 8, 6), seed=1)
        options = {"src_index": [5, 1, 2], "dst_index": [0, 7, 7], "axis": 1, "accumulate": True}
        src, dst = me.array(new, 0), me.array(old, 1)
        rules = {"jax_numpy_rank_promotion": "raise", "jax_numpy_dtype_promotion": "strict"}
        usual = {name: jax.config.values[name] for name in rules}
        try:
            for name, value in rules.items():
                jax.config.update(name, value)
            result = me.transfer(src, dst, **options)
        finally:
            for name, value in usual.items():
                jax.config.update(name, value)
        if me.rank == 1:
            assert_equal(result, scattered(new, old, **options))


def test_a_group_that_began_with_a_skipped_chunk_does_not_hold_up_the_wanted_one():
    """The core skips tied leaves, and `convert` makes a batch only when the last has left."""
    shard = jnp.arange(4, dtype=jnp.uint8)
    box = _shards.whole_box(shard)
    tied, wanted, unmade = chunks = [_chunks.Chunk(n + 1, n, [0], box, 4, 4) for n in range(3)]
    flow, lent = _chunks.Flow(1, reads=True), []
    groups = {flow: [[tied, unmade], [wanted]]}
    schedule = _chunks.Schedule(None, {c.number: c for c in chunks}, groups, KIB, MIB)

    def lend(peer, sources, address, emptied):
        lent.extend([address] if address else [])
        return (unmade if lent else wanted).number, 0

    sources = types.SimpleNamespace(locate=lambda *_: _packing.Source(shard, box))
    side = types.SimpleNamespace(leaves=[types.SimpleNamespace(bits=8)] * 3)
    given = {chunk.leaf: _outflow.Given(sources, chunk.leaf) for chunk in (tied, wanted)}
    outflow = _outflow.Outflow(types.SimpleNamespace(lend=lend), schedule, flow, side, given)
    eventually(lambda: outflow.step() and lent, timeout=5)


def test_a_call_that_is_bound_again_while_its_stage_is_being_made_keeps_one_stage(pair):
    """A signal handler may do that, by waiting for the transfer."""

    @pair.run
    def _(me):
        bind, make_stage, binding = _device.DeviceMemory.bind, _device.Stage, []

        def remember(*arguments):
            binding.append(arguments)
            bind(*arguments)

        def make_and_be_interrupted(*arguments):
            stage = make_stage(*arguments)
            if binding:
                bind(*binding.pop())
                eventually(lambda: jax_xhost.stats()["staged"] == values.nbytes)
            return stage

        values = pattern(MIB // 4)
        with (
            mock.patch.object(_device.DeviceMemory, "bind", remember),
            mock.patch.object(_device, "Stage", make_and_be_interrupted),
        ):
            result = me.transfer(me.array(values, 0), me.zeros_like(values, 1), timeout=20)
        if me.rank == 1:
            assert_equal(result, values)


@pytest.mark.parametrize("seed", range(20))
def test_groups_hold_every_chunk_once_and_keep_few_waiting(seed):
    rng, limit = np.random.default_rng(seed), 1000
    size_of = rng.integers(1, rng.choice([5, 300, 1200]), rng.integers(1, 40))
    kinds = rng.integers(0, len(size_of), rng.integers(1, 2000))
    sizes = size_of[kinds]
    groups = _grouping.find_groups(kinds.tolist(), sizes.tolist(), limit)

    assert sorted(position for group in groups for position in group) == list(range(len(kinds)))
    assert all(len(group) == 1 or sizes[group].sum() <= limit for group in groups)
    waiting = np.zeros(len(kinds), int)
    for group in groups:
        for position in group:
            waiting[position : max(group)] += sizes[position]
    assert waiting.max() <= 2 * limit
    for kind in range(len(size_of)):
        dealt = [position for group in groups for position in group if kinds[position] == kind]
        assert dealt == sorted(dealt)
