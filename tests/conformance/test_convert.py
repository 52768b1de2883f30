"""`convert=`: the result is that of sending `jax.jit(convert)(arrays)`, within a budget."""

import math
import os
import random
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_xhost
from harness import (
    DEFAULT,
    EVERY,
    IN_JOB,
    MIB,
    assert_equal,
    compilations,
    holds,
    over,
    pattern,
    pointers,
)
from harness.conversions import CONVERSIONS, combined, expected, trainer_tree
from harness.probes import status_bytes

SEEDS = int(os.environ.get("JAX_XHOST_TEST_CONVERSIONS", "8"))


def negate(tree):
    return jax.tree.map(jnp.negative, tree)


def leaves(count, size):
    return [pattern(size // 4, seed=seed) for seed in range(count)]


@over("shm", "nccl", "link")
def test_every_kind_of_conversion_in_one_call(pair):
    @pair.run
    def _(me):
        convert, values = combined(CONVERSIONS), trainer_tree()
        wanted = expected(convert, values)
        src, dst = me.array(values, 0), me.zeros_like(wanted, 1)
        before = pointers(dst)
        result = me.transfer(src, dst, convert=convert, budget=4096)
        if me.rank == 1:
            assert_equal(result, wanted)
            assert pointers(result) == before
        else:
            assert_equal(src, values)
        assert jax_xhost.stats()["transfers"] == 1


@over("shm", "nccl", "staged")
def test_a_process_whose_replica_is_not_needed_converts_and_sends_nothing(pair):
    @pair.run
    def _(me):
        values = leaves(2, 64)
        src, dst = me.array(values, me.sharding([0, 1])), me.zeros_like(values, 1)
        result = me.transfer(src, dst, convert=negate, budget=1)
        if me.rank == 1:
            assert_equal(result, negate(values))


def placed(me, rng, values, devices):
    """Each leaf over the devices, split along a random axis or not at all."""

    def leaf(value):
        axes = [a for a, n in enumerate(value.shape) if n and n % len(devices) == 0]
        axis = rng.choice([None, *axes])
        return me.array(value, me.sharding(devices, [] if axis is None else [None] * axis + ["x"]))

    return jax.tree.map(leaf, values)


@pytest.mark.slow
@over("shm", "nccl")
def test_random_conversions_shardings_and_budgets(trio):
    def body(me, seed):
        rng = random.Random(seed)
        convert, values = combined(rng.sample(list(CONVERSIONS), 3)), trainer_tree(seed)
        wanted = expected(convert, values)
        everyone = [(rank, index) for rank in range(3) for index in range(2)]
        senders, receivers = (everyone[:4], everyone[4:]) if me.link else (everyone, everyone)
        senders = rng.choice([senders[:1], senders[:2], senders[:4], senders[1:3]])
        receivers = rng.sample(receivers, rng.choice([1, 2] if me.link else [1, 2, 4]))
        src, dst = (
            placed(me, rng, values, senders),
            placed(me, rng, jax.tree.map(np.zeros_like, wanted), receivers),
        )
        budget = rng.choice([1, 600, 3000, math.inf])
        result = me.transfer(src, dst, convert=convert, budget=budget)
        if holds(jax.tree.leaves(dst)[0]):
            assert_equal(result, wanted)
            return 1
        return 0

    for seed in range(SEEDS):
        assert sum(trio.run(body, seed)), seed


@over(*EVERY)
def test_many_large_batches(pair):
    @pair.run
    def _(me):
        values = leaves(6, 5 * MIB)
        result = me.transfer(
            me.array(values, 0), me.zeros_like(values, 1), convert=negate, budget=12 * MIB
        )
        if me.rank == 1:
            assert_equal(result, [-v for v in values])


@over(*IN_JOB)
def test_processes_that_convert_for_each_other_and_for_themselves(pair):
    @pair.run
    def _(me):
        devices = [(0, 0), (0, 1), (1, 0), (1, 1)]
        values = [pattern((256, 256), seed=seed) for seed in range(6)]
        src, dst = (
            me.array(values, me.sharding(devices, ["x"])),
            me.zeros_like(values, me.sharding(devices)),
        )
        assert_equal(me.transfer(src, dst, convert=negate, budget=1), [-v for v in values])


@over("shm", "link")
def test_memory_stays_within_the_budget_while_the_receiver_is_late(route, spawn):
    def body(me):
        values = leaves(1, 40 * MIB) * 8  # From 32 MiB on, freed memory goes back to the system.
        src, dst = me.array(values, 0), me.zeros_like(values, 1)
        me.greet()
        before = status_bytes("VmRSS")
        with open("/proc/self/clear_refs", "w") as file:
            file.write("5")
        me.barrier()
        time.sleep(me.rank)
        me.transfer(src, dst, convert=negate, budget=80 * MIB)
        return status_bytes("VmHWM") - before

    sender, receiver = spawn(route).run(body)
    assert 40 * MIB < sender < (80 + 64) * MIB and receiver < 64 * MIB


@over("shm", "nccl", "link")
@pytest.mark.parametrize("budget", [4 * MIB, math.inf])
def test_within_the_budget_the_call_waits_for_no_peer_and_inputs_are_free(pair, budget):
    @pair.run
    def _(me):
        me.greet()
        values = {"made": leaves(4, MIB), "passed": pattern(MIB // 4)}
        src, dst = me.array(values, 0), me.zeros_like(values, 1)
        if me.rank == 1:
            me.hear("returned")
        transfer = me.start(
            src, dst, convert=lambda t: t | {"made": negate(t["made"])}, budget=budget
        )
        if me.rank == 0:
            # A GPU learns too late that it must stage to copy what is passed on.
            jax.tree.map(lambda x: x.delete(), src["made"] if me.route.cpu_peer else src)
            me.tell("returned")
        transfer.wait()
        if me.rank == 1:
            assert_equal(transfer.result(), values | {"made": [-v for v in values["made"]]})


@over("shm", "link")
def test_a_leaf_that_is_passed_on_is_not_copied_and_needs_no_program(pair):
    @pair.run
    def _(me):
        me.greet()
        values = pattern(8)
        src, dst = (
            me.array({"old": values, "dropped": values}, 0),
            me.zeros_like({"new": values}, 1),
        )
        with compilations() as compiled:
            result = me.transfer(src, dst, convert=lambda t: {"new": t["old"]})
        if me.rank == 0:
            assert not compiled
        else:
            assert_equal(result, [values])


class Converter:
    traces = 0

    def convert(self, tree):
        self.traces += 1
        return negate(tree)


@over("shm")
def test_layers_that_are_converted_alike_share_a_program_and_no_others_do(pair):
    def convert(xs):
        alike = [(x + y) * 2 for x, y in zip(xs[:4], xs[4:], strict=True)]
        alike += [-xs[i % 2][i : i + 3] for i in range(9)]
        return [*alike, (xs[0] + xs[0]) * 2, (xs[0] + xs[4]) * 3, xs[1] - xs[5], xs[5] - xs[1]]

    @pair.run
    def _(me):
        values = leaves(8, 64)
        with compilations() as compiled:
            result = jax_xhost.transfer(
                me.array(values, 0), me.device(1), convert=convert, budget=1
            )
        assert sum("jax_xhost_convert" in each["fun_name"] for each in compiled) == 6
        if me.rank == 1:
            assert_equal(result, convert(values))


@over("shm", "nccl", "link")
def test_nothing_is_traced_or_compiled_twice(pair):
    @pair.run
    def _(me):
        converter, values = Converter(), leaves(3, 1024)
        src, dst = me.array(values, 0), me.zeros_like(values, 1)
        if me.link or me.route.stages:
            result = me.transfer(src, dst, convert=converter.convert, budget=1)
            dst = result or dst
        else:
            jax_xhost.warm_up(src, dst, convert=converter.convert, budget=1)
        with compilations() as compiled:
            result = me.transfer(src, dst, convert=converter.convert, budget=1)
        assert not compiled and converter.traces == (me.rank == 0 or not me.link)
        if me.rank == 1:
            assert_equal(result, [-v for v in values])


@over("shm", "nccl", "link")
def test_one_output_given_twice_may_fill_tied_destinations(pair):
    @pair.run
    def _(me):
        values = pattern(64)
        tied = me.zeros_like(values, 1)
        src, dst = me.array(values, 0), {"embed": tied, "head": tied, "z": me.zeros_like(values, 1)}
        result = me.transfer(
            src, dst, convert=lambda x: dict.fromkeys(("embed", "head"), -x) | {"z": ~x}, budget=1
        )
        if me.rank == 1:
            assert result["embed"] is result["head"]
            assert_equal(result, [-values, -values, ~values])
            assert jax_xhost.stats()["bytes_received"] == 2 * values.nbytes


@over(*DEFAULT, "link-nccl")
def test_with_indices_accumulate_and_keys(pair):
    @pair.run
    def _(me):
        values, old = pattern((4, 6)), pattern((9, 4), seed=1)
        options = {"src_index": [5, 0], "dst_index": [7, 2], "accumulate": True}
        result = me.transfer(
            me.array(values, 0), me.array(old, 1), convert=jnp.transpose, **options
        )
        if me.rank == 1:
            old[[7, 2]] += values.T[[5, 0]]
            assert_equal(result, old)
        data = pattern((3, 2), np.uint32)
        dst = me.zeros_like(data, 1)
        dst = jax.random.wrap_key_data(dst) if isinstance(dst, jax.Array) else dst
        result = me.transfer(me.array(data, 0), dst, convert=jax.random.wrap_key_data)
        if me.rank == 1:
            assert_equal(jax.random.key_data(result), data)


@over("shm", "link")
def test_host_leaves_pass_through_exactly_and_can_be_computed_with(pair):
    def convert(tree):
        return {"w": tree["w"] * tree["scale"], "n": tree["step"], "run": tree["name"]}

    @pair.run
    def _(me):
        values = pattern(8)
        for step in 5_000_000_000, 7:
            src = {
                "w": me.array(values, 0),
                "scale": 3,
                "step": step * (1 - me.rank),
                "name": str(step),
            }
            with compilations() as compiled:
                result = me.transfer(
                    src, {"w": me.zeros_like(values, 1), "n": 0, "run": ""}, convert=convert
                )
            if me.rank == 1:
                assert (result["n"], result["run"]) == (step, str(step))
                assert_equal(result["w"], values * 3)
        assert not compiled


@over("shm")
def test_a_wrong_conversion_is_refused_and_consumes_nothing(pair):
    @pair.run
    def _(me):
        values = pattern(8)
        src, dst = me.array({"w": values}, 0), me.zeros_like({"w": values}, 1)
        for error, words, options in [
            (ZeroDivisionError, "zero", {"convert": lambda t: 1 / 0}),
            (ValueError, "'v'.*convert=", {"convert": lambda t: {"v": t["w"]}}),
            (ValueError, "'w'.*int8", {"convert": lambda t: {"w": t["w"].astype(jnp.int8)}}),
            (ValueError, "'w'.*shape", {"convert": lambda t: {"w": t["w"][:, None]}}),
            (TypeError, "function", {"convert": "bfloat16"}),
            *(
                (ValueError, "budget", {"convert": negate, "budget": b})
                for b in (0, -1, math.nan, "1", None)
            ),
        ]:
            with pytest.raises(error, match=words):
                jax_xhost.transfer(src, dst, **options)
        own = me.array({"w": values}, me.rank)
        with pytest.raises(ValueError, match="shares memory"):
            jax_xhost.transfer(own, own, convert=negate)
        with pytest.raises(TypeError, match="type str"):
            jax_xhost.transfer([src["w"], "a"], dst["w"], convert=lambda t: t[0] * t[1])
        assert_equal(own, [values])
        result = jax_xhost.transfer(src, dst, convert=negate)
        if me.rank == 1:
            assert_equal(result, [-values])
