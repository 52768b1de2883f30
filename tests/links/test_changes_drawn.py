"""Drawn histories of a trainer and a sampler. Every fetch gives a published version, bit for bit.

Every process draws the same for itself: trees, shardings, densities, gaps and mishaps. Two of the
jobs are the trainer and the sampler, and the others wait to take the place of one that is killed.

JAX_XHOST_TEST_ROUNDS sets the number of fetches, and JAX_XHOST_TEST_SEED what is drawn.
"""

import collections
import contextlib
import dataclasses
import itertools
import math
import os
import random
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_xhost
from conformance.test_values import DTYPES
from differential.test_differential import QUICK_COMPILING
from harness import assert_equal, eventually, holds, over, pattern
from harness.arrays import uncommitted
from harness.changes import changed
from harness.group import free_address
from harness.member import SECRET
from jax_xhost._publishing._changes._sending import ChangeSender

ROUNDS = int(os.environ.get("JAX_XHOST_TEST_ROUNDS", 60))
SEED = int(os.environ.get("JAX_XHOST_TEST_SEED", 0))
HISTORY = 4
JOBS = [2, 2, 1, 1]  # Their numbers of processes, each of which has two devices.
PATHS = "abcdef"
SHAPES = [(32, 260), (32, 260), (8, 12, 36), (4100,), (4, 4), (), (0, 8)]
SPECS = [(), ("x",), (None, "x"), (("x", "y"),), ("y", "x"), (None, None, ("y", "x"))]
ALL_DTYPES = [*DTYPES, *["bfloat16"] * 8, "int64", "float64", "complex128"]
DENSITIES = [0, 0, 0.0003, *[0.01] * 12, 0.05, 0.1, 0.4, 1]
MISHAPS = ["restart", "break", "break", "cancel", "close"]  # In mid-fetch.
# These take long or use up a job, so each happens once.
RARE_MISHAPS = ["kill the trainer", "kill the sampler", "time out"]


@dataclasses.dataclass(frozen=True)
class Placement:
    """It fits a job of any size."""

    kind: str  # "mesh", "reversed mesh", "last device" or "uncommitted".
    spec: tuple

    @classmethod
    def draw(cls, dice):
        kinds = ["mesh", "reversed mesh", "last device", "uncommitted"]
        return cls(dice.choices(kinds, [5, 2, 1, 1])[0], dice.choice(SPECS))

    def put(self, me, values):
        devices = [(rank, index) for rank in me.job_ranks for index in (0, 1)]
        if self.kind == "uncommitted":
            return uncommitted(values)
        if self.kind == "last device":
            return me.array(values, devices[-1])
        devices = devices[:: -1 if self.kind == "reversed mesh" else 1]
        return me.array(values, me.sharding(devices, self.spec[: values.ndim], (2, -1)))


class Story:
    """Every living process calls every method, and does the part that its job has."""

    def __init__(self, me, address, seed):
        self.me, self.address, self.dice = me, address, random.Random(seed)
        self.trainer, self.sampler, *self.spare_jobs = range(len(JOBS))
        self.values, self.sources, self.destinations = {}, {}, {}  # By path.
        self.published = {}  # By the trainer's run and the version.
        self.run = self.version = 0
        self.buffers = collections.deque([{}, {}])  # They are fetched into in turn.
        self.sent_parts = math.inf  # The trainer holds back the parts of the changes after these.
        self.end, self.seen = None, collections.Counter()
        for path in PATHS[:4]:
            self._draw_leaf(path)
        self._start_trainer()
        self._start_sampler()

    @property
    def trains(self):
        return self.me.job == self.trainer

    @property
    def samples(self):
        return self.me.job == self.sampler

    def _start_trainer(self):
        """It publishes the last run's numbers again, with values that differ only a little."""
        self.run, last, self.version = self.run + 1, self.version, max(self.version - 3, 0)
        if self.trains:
            self.end = jax_xhost.Publisher(self.address, secret=SECRET, history=HISTORY)
        for _ in range(max(last - self.version, 1)):
            self._publish()

    def _start_sampler(self):
        if self.samples:
            self.end = jax_xhost.Subscriber(self.address, secret=SECRET)

    def _draw_leaf(self, path):
        dice = self.dice
        dtype = jnp.dtype(dice.choice(ALL_DTYPES))
        self.values[path] = pattern(dice.choice(SHAPES), dtype, dice.getrandbits(32))
        self.sources[path], self.destinations[path] = Placement.draw(dice), Placement.draw(dice)

    def _change_tree(self):
        dice, path = self.dice, self.dice.choice(PATHS)
        if path not in self.values or dice.random() < 0.3:
            return self._draw_leaf(path)
        if len(self.values) > 3 and dice.random() < 0.3:
            del self.values[path]
        else:
            dice.choice([self.sources, self.destinations])[path] = Placement.draw(dice)

    def _publish(self):
        dice, self.version = self.dice, self.version + 1
        for path, values in self.values.items():
            self.values[path] = changed(values, dice.choice(DENSITIES), dice.getrandbits(32))
        self.published[self.run, self.version] = dict(self.values)
        memory = "host" if dice.random() < 0.1 else "device"
        if self.trains:
            tree = {path: self.sources[path].put(self.me, x) for path, x in self.values.items()}
            self.end.publish(tree | {"run": self.run}, version=self.version, memory=memory)

    def _dsts(self, paths):
        """The spare buffer's arrays, and new ones where those do not fit."""
        buffer, dsts = self.buffers[0], {"run": 0}
        for path in paths:
            values, placement = self.values[path], self.destinations[path]
            kind = values.shape, values.dtype, placement
            if path not in buffer or buffer[path][0] != kind:
                buffer[path] = kind, placement.put(self.me, np.zeros_like(values))
            dsts[path] = buffer[path][1]
        return dsts

    def _keep(self, dsts):
        for path in dsts.keys() - {"run"}:
            self.buffers[0][path] = self.buffers[0][path][0], dsts[path]

    def play(self, mishap):
        """One fetch, after a few versions."""
        dice = self.dice
        for _ in range(dice.choice([0, 1, 1, 1, 1, 2, 2, HISTORY + 1]) if not mishap else 1):
            if not mishap and dice.random() < 0.2:
                self._change_tree()
            self._publish()
        paths = [path for path in self.values if dice.random() < 0.9]
        self.buffers.rotate(dice.choice([0, 1]))
        self.sent_parts = 0 if mishap == "cancel" else dice.randint(1, 2) if mishap else math.inf
        self.me.barrier()

        fetch, before = None, jax_xhost.stats()["bytes_received"]
        if self.samples:
            timeout = 0.2 if mishap == "time out" else None
            fetch = self.end.fetch(self._dsts(paths), at_least=self.version, timeout=timeout)
        if mishap:
            self._suffer(mishap, fetch)
        if fetch:
            self._collect(fetch, mishap, before)
        self.me.barrier()
        self.sent_parts = math.inf
        if mishap in ("close", "kill the sampler"):
            self._start_sampler()

    def _suffer(self, mishap, fetch):
        me, dice = self.me, self.dice
        if fetch and mishap != "cancel":
            eventually(lambda: fetch.progress()[0] or fetch.done())
            time.sleep(0.03)  # For the parts that have come to be written.
            self.seen[f"{mishap} in mid-fetch"] += not fetch.done()
        me.barrier()
        canceller = dice.randrange(JOBS[self.sampler])
        match mishap:
            case "cancel" if fetch and jax.process_index() == canceller:
                self.seen["cancelled"] += fetch.cancel() is not None
            case "close" if fetch:
                self.end.close()
            case "break":  # The fetch starts again, over what it has written, for a later version.
                for _ in range(dice.randint(0, 3)):
                    self._publish()
                if self.trains:
                    self.end._loop.between_steps(self._break_links)
            case "restart":
                if self.trains:
                    self.end.__exit__(KeyboardInterrupt, KeyboardInterrupt(), None)
                self._start_trainer()
            case "kill the trainer":
                self.trainer = self._kill(self.trainer)
                self._start_trainer()
            case "kill the sampler":
                self.sampler = self._kill(self.sampler)
        me.barrier()
        if mishap != "time out":
            self.sent_parts = math.inf

    def _break_links(self):
        links = self.end._loop.member.links
        for number in links.numbers():
            links.break_off(number, "the test has broken it")

    def _kill(self, job):
        """Returns the job that takes its place."""
        counts, self.seen = self.me.gather(self.seen), collections.Counter()
        if self.me.rank == self.me.size - 1:  # It lives to the end, and so keeps the counts.
            self.seen = sum(counts.values(), self.seen)
            for rank in reversed(range(sum(JOBS[:job]), sum(JOBS[: job + 1]))):
                self.me.kill(rank)
        self.me.barrier()
        return self.spare_jobs.pop(0)

    def _collect(self, fetch, mishap, bytes_before):
        try:
            result = fetch.result()
        except jax_xhost.TransferError as error:
            assert mishap in ("cancel", "close", "time out"), error
            self.seen["failed"] += 1
            return self._keep(error.dsts)
        expected = self.published[result["run"], fetch.version]
        held = [path for path in result if holds(result[path])]
        assert_equal([result[path] for path in held], [expected[path] for path in held])
        self._keep(result)
        stats = jax_xhost.stats()
        assert not stats["repaired"], "a repair has hidden a fault in the changes"
        size = sum(result[path].addressable_shards[0].data.nbytes for path in held)
        small = stats["bytes_received"] - bytes_before < size / 4
        self.seen["mostly patched" if small else "mostly whole"] += 1


@contextlib.contextmanager
def holding_back(story):
    send = ChangeSender._send

    def send_when_allowed(sender, number, part):
        while number >= story.sent_parts and not sender._stopped:
            yield 0.002
        yield from send(sender, number, part)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ChangeSender, "_send", send_when_allowed)
        yield


def tell_story(me, address, seed, rounds):
    with jax.enable_x64(True):
        story = Story(me, address, seed)
        dice, mishaps = story.dice, itertools.cycle(MISHAPS)
        # Quiet rounds come before each, so that most find destinations that take changes.
        plan = {number: next(mishaps) for number in range(3, rounds, 4)}
        plan |= zip(dice.sample(sorted(plan)[5:], len(RARE_MISHAPS)), RARE_MISHAPS, strict=True)
        with holding_back(story):
            for number in range(rounds):
                try:
                    story.play(plan.get(number))
                except Exception as error:
                    error.add_note(f"in round {number} of the seed {seed}: {plan.get(number)}")
                    raise
        if story.end:
            story.end.close()
    return story.seen


@over("link", "link-staged")
def test_every_fetch_gives_a_published_version_whatever_has_happened(route, spawn):
    group = spawn(route, devices=2, jobs=JOBS, env=QUICK_COMPILING)
    rounds = max(ROUNDS * 2 // 3 if route.stages else ROUNDS, 32)
    results = group.run(tell_story, free_address(), SEED, rounds, deadline=120 + 3 * rounds)
    seen = sum(filter(None, results), collections.Counter())
    print(dict(seen))
    assert min(seen["mostly patched"], seen["mostly whole"]) >= rounds // 10
    assert seen["failed"] and sum(n for name, n in seen.items() if "mid-fetch" in name) >= 3
