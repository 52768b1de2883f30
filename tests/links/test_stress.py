"""A trainer that publishes as fast as it can, against samplers that suffer every kind of mishap.

Each job is started, stopped and killed from here, as a scheduler would. JAX_XHOST_TEST_FETCHES sets
the number of fetches, and JAX_XHOST_TEST_SEED the mishaps. With JAX_XHOST_TEST_SECONDS it runs that
long instead. The trainer and one sampler then live through the last two thirds, and must not grow,
though their garbage collectors are off.
"""

import collections
import gc
import itertools
import os
import random
import signal
import threading
import time

import jax
import numpy as np
import pytest

import jax_xhost
from harness import MIB, in_background, over, own_threads
from harness.group import free_address
from harness.member import SECRET
from harness.probes import status_bytes
from harness.publishing import spread
from jax_xhost._publishing._protocol import _selecting

FETCHES = int(os.environ.get("JAX_XHOST_TEST_FETCHES", 150))
SEED = int(os.environ.get("JAX_XHOST_TEST_SEED", 0))
SECONDS = float(os.environ.get("JAX_XHOST_TEST_SECONDS", 0))
SHAPES = {"a": (64, 2048), "b": (4, 8), "c": (32, 4096), "d": (16, 1024)}
MISHAPS = ["stop", "kill", "restart", None]
RUN = 10_000_000  # Each element is its version, plus this times the number of the trainer's run.


def record_usage(me, log):
    """Appends this process's descriptors, threads and resident bytes to a file, twice a second."""

    def record():
        while True:
            usage = len(os.listdir("/proc/self/fd")), len(own_threads()), status_bytes("VmRSS")
            with open(f"{log}.usage{me.rank}", "a") as file:
                print(*usage, file=file)
            time.sleep(0.5)

    gc.disable()
    threading.Thread(target=record, daemon=True).start()


def assert_flat(role, log):
    """Compares the least that it used in the second quarter of its life with that in the last."""
    for rank in 0, 1:
        lines = log.with_suffix(f".usage{rank}").read_text().split("\n")[:-1]
        quarters = np.array_split(np.array([line.split() for line in lines], int), 4)
        early, late = quarters[1].min(axis=0), quarters[3].min(axis=0)
        print(f"{role}, process {rank}: {early} to {late}, over {len(lines)} looks")
        assert (late - early <= [4, 0, 8 * MIB]).all()


def train(me, address, run, log):
    record_usage(me, log)
    params = me.array({k: np.full(s, run * RUN, np.int32) for k, s in SHAPES.items()}, spread(me))
    step = jax.jit(lambda p: jax.tree.map(lambda x: x + 1, p), donate_argnums=0)
    with jax_xhost.Publisher(address, secret=SECRET) as publisher:
        for version in itertools.count(1):  # So a restarted trainer repeats the numbers.
            params = jax.block_until_ready(step(params))
            publisher.publish(params | {"run": run}, version=version)


def sample(me, address, seed, log):
    """Appends a line for each fetch to a file of its own."""
    record_usage(me, log)
    _selecting.MIN_PART_BYTES = 1 << 18
    together, own = random.Random(seed), random.Random(f"{seed} {me.rank}")
    zeros = {k: np.zeros(s, np.int32) for k, s in SHAPES.items()}
    weights = me.array(zeros, spread(me, together.choice([("x",), (None, "x"), ()]))) | {"run": 0}
    subscriber = jax_xhost.Subscriber(address, secret=SECRET, relay=together.random() < 0.7)
    while True:
        time.sleep(own.choice([0, 0, 0, 0.02]))
        fetch, outcome = subscriber.fetch(weights, timeout=100), "cancelled"
        if own.random() < 0.05:
            time.sleep(own.random() / 100)
            fetch.cancel()
        try:
            weights = fetch.result()
        except jax_xhost.TransferError as error:
            if not error.cancelled:
                raise
            weights = error.dsts
        else:
            shards = [s.data for k in SHAPES for s in weights[k].addressable_shards]
            found = {int(value) for shard in shards for value in np.unique(np.array(shard))}
            assert found == {weights["run"] * RUN + fetch.version}, (found, fetch.version)
            outcome = str(*found)
        with open(f"{log}.{me.rank}", "a") as file:
            print(outcome, file=file)


@pytest.mark.slow
@over("link")
def test_every_fetch_is_one_whole_version_and_every_live_sampler_keeps_finishing(
    route, spawn, tmp_path
):
    address, dice, names, jobs = free_address(), random.Random(SEED), itertools.count(), {}

    def start(role, body, *args):
        group = spawn(route, jobs=[2])
        jobs[role] = group, in_background(group.call, body, address, *args, deadline=1e5), args[-1]

    def start_sampler(role):
        name = next(names)
        start(role, sample, 1000 * SEED + name, tmp_path / str(name))

    def send(role, number, ranks=(0, 1)):
        for rank in ranks:
            jobs[role][0]._processes[rank].popen.send_signal(number)

    def lines(log, rank=0):
        path = log.with_suffix(f".{rank}")
        return path.read_text().split("\n")[:-1] if path.exists() else []

    def finished(log):
        return sum(line != "cancelled" for line in lines(log))

    def stacks():
        for role in jobs:
            send(role, signal.SIGUSR1)
        time.sleep(1)
        return "".join(
            f"\n{role}:\n{process.new_output()[-9000:]}"
            for role, (group, _, _) in jobs.items()
            for process in group._processes
        )

    def await_progress():
        logs = [jobs[role][2] for role in samplers]
        goals, deadline = [finished(log) + 5 for log in logs], time.monotonic() + 60
        while any(finished(log) < goal for log, goal in zip(logs, goals, strict=True)):
            for _, outcome, _ in jobs.values():
                assert not outcome.done(), outcome.result()
            assert time.monotonic() < deadline, f"a sampler has stopped finishing: {stacks()}"
            time.sleep(0.05)

    samplers, runs = ["first", "second"], itertools.count(2)
    began = time.monotonic()
    start("trainer", train, 1, tmp_path / "trainer1")
    for role in samplers:
        start_sampler(role)
    mishaps, suffered = MISHAPS[:3], collections.Counter()
    while mishaps or (
        time.monotonic() < began + SECONDS
        if SECONDS
        else sum(finished(log) for log in tmp_path.glob("*.0")) < FETCHES
    ):
        await_progress()
        role = dice.choice(samplers)
        weights = [20, 5, 3, 30] if SECONDS else [20, 2, 1, 60]
        mishap = mishaps.pop() if mishaps else dice.choices(MISHAPS, weights)[0]
        if SECONDS and time.monotonic() > began + SECONDS / 3 and mishap in ("kill", "restart"):
            mishap, role = "kill", samplers[-1]
        suffered[mishap] += 1
        match mishap:
            case "stop":
                ranks = dice.choice([(0,), (1,), (0, 1)])
                send(role, signal.SIGSTOP, ranks)
                time.sleep(dice.choices([0.05, 0.5, 4], [10, 3, 1])[0])
                send(role, signal.SIGCONT, ranks)
            case "kill":
                send(role, signal.SIGKILL)
                start_sampler(role)
            case "restart":
                send("trainer", signal.SIGKILL)
                start("trainer", train, run := next(runs), tmp_path / f"trainer{run}")
    await_progress()
    for role in jobs:
        send(role, signal.SIGKILL)

    logs = list(tmp_path.glob("*.0"))
    for log in logs:
        assert all(a == b for a, b in zip(lines(log, 0), lines(log, 1), strict=False))
    seen = [int(line) // RUN for log in logs for line in lines(log) if line != "cancelled"]
    assert len(set(seen)) > 1
    print(f"{len(seen)} fetches by {len(logs)} samplers from {len(set(seen))} runs of the trainer")
    print(dict(suffered))
    for role in ("trainer", samplers[0]) if SECONDS else ():
        assert_flat(role, jobs[role][2])
