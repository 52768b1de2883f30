"""Drawn calls give the values that NumPy and jax.jit give, or the error that the docs promise.

JAX_XHOST_TEST_CALLS sets how many calls are made, rounded up to whole sequences, and
JAX_XHOST_TEST_SEED the first sequence's seed. `make test-differential` sets both.
"""

import collections
import math
import os

import pytest

from differential import drawing
from differential.contract import fault_of
from differential.running import run_sequences
from harness import over, random_pauses

CALLS = int(os.environ.get("JAX_XHOST_TEST_CALLS", "280"))
FIRST_SEED = int(os.environ.get("JAX_XHOST_TEST_SEED", "0"))
SEEDS = range(FIRST_SEED, FIRST_SEED + math.ceil(CALLS / drawing.CALLS_PER_SEQUENCE))

# New processes for each batch give back the memory of the programs that were compiled.
SEEDS_PER_BATCH = 70
BATCHES = [SEEDS[at : at + SEEDS_PER_BATCH] for at in range(0, len(SEEDS), SEEDS_PER_BATCH)]
PATCHING_SEED = 2  # Not every seed draws a fetch that gets changes. This one does.

# Most of the time goes into compiling tiny programs, which need no optimizing.
QUICK_COMPILING = {
    "XLA_FLAGS": "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
}


def run_with_pauses(me, seeds):
    with random_pauses():
        return run_sequences(me, seeds)


@pytest.mark.slow
@over("link")
@pytest.mark.parametrize("seeds", BATCHES, ids=lambda seeds: f"seeds {seeds[0]} to {seeds[-1]}")
def test_each_call_gives_the_right_values_or_the_documented_error(route, spawn, seeds):
    group = spawn(route, processes=3, devices=2, env=QUICK_COMPILING)
    deadline = 120 + 30 * len(seeds)
    [tally, *_], patched = zip(*group.run(run_sequences, seeds, deadline=deadline), strict=True)
    print(f"{tally.total()} calls passed: {dict(tally)}; patched, by process: {patched}")
    assert any(patched) or PATCHING_SEED not in seeds
    assert tally.total() == len(seeds) * drawing.CALLS_PER_SEQUENCE
    # Once more for a seed of each way, now that their programs are compiled.
    group.run(run_with_pauses, seeds[:3], deadline=deadline)


def test_the_drawing_uses_every_change_and_mostly_draws_sound_calls():
    drawn = [step for seed in range(28) for step in drawing.sequence(seed)]
    assert {name for name, _ in drawn} >= {change.__name__ for change in drawing.CHANGES}
    outcomes = collections.Counter((call.way, fault_of(call) is None) for _, call in drawn)
    for way in "job", "link", "fetch":
        assert 0 < outcomes[way, False] < outcomes[way, True] / 4
