"""Seeded multi-process programs, compared with a model of the contract.

A program is a list of steps, each a transfer that goes well or has one thing wrong with it. Every
process starts its steps in an order of its own, which keeps only the order within each channel, and
its threads pause at random.
JAX_XHOST_TEST_PROGRAMS sets how many programs run on each route, and JAX_XHOST_TEST_SEED the first.
"""

import collections
import dataclasses
import itertools
import os
import random
import time

import numpy as np
import pytest

import jax_xhost
from harness import (
    IN_JOB,
    MIB,
    SIZES,
    assert_equal,
    over,
    pattern,
    pointers,
    random_pauses,
    uncommitted,
)
from jax_xhost import MismatchError, PeerError, TransferError, TransferTimeout

PROGRAMS = int(os.environ.get("JAX_XHOST_TEST_PROGRAMS", "60"))
FIRST_SEED = int(os.environ.get("JAX_XHOST_TEST_SEED", "0"))

FLAWS = {None: 40, "mismatch": 1, "one refuses": 2, "both refuse": 2, "one cancels": 3}
# Each process puts one side on a device of its own, so the culprit sees a copy and takes no turn.
DISAGREEMENTS = {"uncommitted": 1, "own device": 1}
OLD = 0xA5


@dataclasses.dataclass(frozen=True)
class Step:
    number: int
    sender: int
    receiver: int
    tag: str | None
    size: int
    flaw: str | None
    culprit: int  # the end that refuses, cancels, or sees a copy

    @property
    def channel(self):
        return self.sender, self.receiver, self.tag


def generate(seed, processes, flaws):
    rng = random.Random(seed)
    directions = list(itertools.permutations(range(processes), 2))
    channels = [(*rng.choice(directions), rng.choice([None, "a", "b"])) for _ in range(4)]
    steps = []
    for _ in range(rng.randint(1, 12)):
        sender, receiver, tag = rng.choice(channels)
        (size,) = rng.choices(SIZES, [3 if size < MIB - 1 else 1 for size in SIZES])
        (flaw,) = rng.choices(list(flaws), list(flaws.values()))
        culprit = rng.choice([sender, receiver])
        step = Step(len(steps), sender, receiver, tag and f"{tag}{seed}", size, flaw, culprit)
        steps.append(step)
        if flaw in DISAGREEMENTS:  # The call that the stray turn would be paired with.
            steps.append(dataclasses.replace(step, number=len(steps), flaw=None))
    return steps


def own_order(steps, rank, rng):
    queues = collections.defaultdict(collections.deque)
    turns = [step.channel for step in steps if rank in (step.sender, step.receiver)]
    for step in steps:
        queues[step.channel].append(step)
    rng.shuffle(turns)
    return [queues[channel].popleft() for channel in turns]


def pause(rng):
    if rng.random() < 0.3:
        time.sleep(rng.choice([0, 0.0002, 0.002, 0.01]))


class Call:
    """One end of a step. `outcome` is "ok", "refused", "cancelled", or an error's type."""

    def __init__(self, me, step, seed, rng):
        self.me, self.step, self.transfer, self.outcome = me, step, None, None
        self.receiving = me.rank == step.receiver
        dtype = np.int8 if step.flaw == "mismatch" and self.receiving else np.uint8
        self.values = pattern(step.size, dtype, [seed, step.number])
        self.old = np.full(step.size, OLD, np.uint8).view(dtype)
        sides = [me.spec(self.values, rank) for rank in (step.sender, step.receiver)]
        sides[self.receiving] = me.array(self.old if self.receiving else self.values, me.rank)
        if step.flaw in DISAGREEMENTS:
            side = step.culprit == step.sender
            held = self.old if side else self.values
            sides[side] = (
                uncommitted(held) if step.flaw == "uncommitted" else me.array(held, me.rank)
            )
        own = sides[self.receiving]
        self.own, self.pointers = own, pointers(own)
        guilty = me.rank == step.culprit
        if step.flaw == "both refuse" or (step.flaw == "one refuses" and guilty):
            own.delete()
        try:
            if step.flaw == "own device":  # Only its place in the program gives this one away.
                self.transfer = jax_xhost.start_transfer(*sides, tag=step.tag)
            else:
                self.transfer = me.start(*sides, tag=step.tag)
        except ValueError:
            self.outcome = "refused"
        except TransferError as error:
            self.failed(error)
        if self.transfer and step.flaw == "one cancels" and guilty:
            pause(rng)
            self.cancel()

    def cancel(self):
        returned = self.transfer.cancel()
        if returned is not None:
            self.outcome = "cancelled"
            if self.receiving:
                assert_equal(returned, self.old)

    def failed(self, error):
        self.outcome, self.message = type(error), str(error)
        if self.receiving and self.step.flaw not in ("one refuses", "both refuse"):
            assert pointers(error.dsts) == self.pointers
            if self.me.route.transport != "nccl":
                assert_equal(error.dsts, self.old)

    def finish(self):
        if self.outcome is None:
            try:
                self.transfer.wait()
            except TransferError as error:
                self.failed(error)
            else:
                self.outcome = "ok"
                result = self.transfer.result() if self.receiving else self.own
                assert_equal(result, self.values)
                assert pointers(result) == self.pointers


def judge(steps, outcomes, nccl):
    """The model. `outcomes[rank][number]` is what that rank saw. Returns the failed channels."""
    errors = {MismatchError, PeerError, TransferError}
    failed = set()
    # An aborted NCCL communicator may take along any transfer in its direction.
    flawed = {s.channel[:2] for s in steps if nccl and s.flaw not in (None, "both refuse")}
    for step in steps:
        ends = step.culprit, step.sender + step.receiver - step.culprit
        seen = culprit, other = tuple(outcomes[rank][step.number] for rank in ends)
        if step.flaw in DISAGREEMENTS:
            assert culprit == "ok" and other in errors, f"{step} gave {seen}"
            failed.add(step.channel)
            continue
        refusals = {"both refuse": (True, True), "one refuses": (True, False)}
        refusing = refusals.get(step.flaw, (False, False))
        # On a failed channel a call fails, unless its own end refuses or cancels it first.
        failure = all(
            outcome in errors or outcome == ("refused" if refuses else "cancelled")
            for outcome, refuses in zip(seen, refusing, strict=True)
        )
        expected = {
            None: ("ok", "ok"),
            "mismatch": (MismatchError, MismatchError),
            "one refuses": ("refused", PeerError),
            "both refuse": ("refused", "refused"),
            "one cancels": ("cancelled", PeerError) if culprit == "cancelled" else ("ok", "ok"),
        }[step.flaw]
        if step.channel in failed:
            assert failure, f"{step} on a failed channel gave {seen}"
        elif seen != expected:
            # The abort may fall between the two ends' completions.
            aborted = failure or (expected == ("ok", "ok") and set(seen) <= {"ok", *errors})
            assert step.channel[:2] in flawed and aborted, f"{step} gave {seen}, not {expected}"
        if {culprit, other} & errors:
            failed.add(step.channel)
    return failed


def run_programs(me, seeds):
    with random_pauses():
        me.start_afresh()
        return sum(tallies(me, seeds), collections.Counter())


def tallies(me, seeds):
    nccl, fresh = me.route.transport == "nccl", True
    flaws = FLAWS if me.route.link else FLAWS | DISAGREEMENTS
    for seed in seeds:
        if fresh and nccl:
            for ranks in itertools.combinations(range(me.size), 2):
                me.greet(*ranks)
        steps, rng = generate(seed, me.size, flaws), random.Random(f"{seed} {me.rank}")
        try:
            calls = []
            for step in own_order(steps, me.rank, rng):
                pause(rng)
                calls.append(Call(me, step, seed, rng))
            for call in rng.sample(calls, len(calls)):
                call.finish()
            jax_xhost.synchronize()
            outcomes = me.gather({call.step.number: call.outcome for call in calls})
            failed = judge(steps, outcomes, nccl)
        except Exception as error:
            error.add_note("\n".join([f"program {seed}:", *map(str, steps)]))
            for call in calls:
                error.add_note(f"{call.step.number}: {call.outcome} {getattr(call, 'message', '')}")
            raise
        yield collections.Counter(getattr(c.outcome, "__name__", c.outcome) for c in calls)
        fresh = any(tag is None or nccl for _, _, tag in failed)
        if fresh:
            me.start_afresh()


@over(*IN_JOB, "tcp-striped", "link")
def test_random_programs_follow_the_model(route, shared_group):
    seeds = range(FIRST_SEED, FIRST_SEED + PROGRAMS)
    group = shared_group(route, 2 if route.link or route.stripes else 3)
    tally = sum(group.run(run_programs, seeds, deadline=120 + 2 * PROGRAMS), collections.Counter())
    print(dict(tally))
    if PROGRAMS >= 60:
        assert {"ok", "refused", "PeerError", "MismatchError"} <= set(tally)


@pytest.mark.parametrize(
    ("flaws", "sender_saw", "receiver_saw"),
    [
        ([None], [TransferTimeout], ["ok"]),
        (["mismatch"], ["ok"], ["ok"]),
        (["one refuses", None], ["refused", "ok"], [PeerError, "ok"]),
        (["both refuse", None], ["refused", PeerError], ["refused", PeerError]),
        (["one cancels"], ["cancelled"], ["ok"]),
        (["uncommitted", None], ["ok", "ok"], ["ok", PeerError]),
        (["own device", None], ["ok", "ok"], [MismatchError, MismatchError]),
    ],
)
def test_the_model_rejects_what_the_contract_forbids(flaws, sender_saw, receiver_saw):
    steps = [Step(number, 0, 1, None, 1, flaw, 0) for number, flaw in enumerate(flaws)]
    with pytest.raises(AssertionError):
        judge(steps, [sender_saw, receiver_saw], nccl=False)
