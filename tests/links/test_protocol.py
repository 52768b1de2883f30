"""The rules of publishing without sockets or threads: under seeded schedules, and fuzzed.

JAX_XHOST_TEST_SCHEDULES sets the number of schedules, and JAX_XHOST_TEST_SEED the first seed.
"""

import collections
import os
import random

import pytest

from harness import simulation
from harness.spoiling import spoilt
from jax_xhost._publishing._protocol import _bases, _change_log, _codec, _grants, _snapshot_store
from jax_xhost._publishing._protocol import _messages as m

SCHEDULES = int(os.environ.get("JAX_XHOST_TEST_SCHEDULES", 400))
SEED = int(os.environ.get("JAX_XHOST_TEST_SEED", 0))


def test_every_schedule_keeps_the_promises():
    seen = sum(map(simulation.run_schedule, range(SEED, SEED + SCHEDULES)), collections.Counter())
    print(dict(seen))
    mishaps = {"cancelled", "timeout", "refused", "failed publish", "repaired"}
    assert set(seen) == {"direct", "relayed", "patched", *mishaps}


def _favour_the_youngest_fetch(patch):
    grant = _grants.Grants.grant

    def grant_as_oldest(grants, attempt, ticket, relays, now):
        attempt.since = -now
        grant(grants, attempt, ticket, relays, now)

    patch.setattr(_grants.Grants, "grant", grant_as_oldest)


def _leave_readers_on(patch):
    patch.setattr(_snapshot_store._Read, "has_ended", lambda read: True)


def _free_during_a_publish(patch):
    free_spare = _grants.Grants.free_spare

    def free_at_any_time(grants, now):
        if grants.snapshots.publishing:
            grants._change(older=0)
        free_spare(grants, now)

    patch.setattr(_grants.Grants, "free_spare", free_at_any_time)


def _trust_every_patch(patch):
    patch.setattr(_bases, "spoilt_paths", lambda patches, totals: ())


def _send_one_version_too_few(patch):
    def shorter(base, versions, digests):
        return _bases.Patch(base, max(versions - 1, 0), digests)

    patch.setattr(_change_log, "Patch", shorter)


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (_favour_the_youngest_fetch, "never finishes"),
        (_leave_readers_on, "would have to wait|writes what it lends|not whole"),
        (_free_during_a_publish, "hold different|needlessly"),
        (_trust_every_patch, "not whole"),
        (_send_one_version_too_few, "had to be repaired"),
    ],
)
def test_the_schedules_notice_a_broken_rule(monkeypatch, spoil, complaint):
    spoil(monkeypatch)
    with pytest.raises(AssertionError, match=complaint):
        for seed in range(400):
            simulation.run_schedule(seed)


def test_a_spoilt_message_is_refused_or_obeyed_and_raises_nothing_else():
    """Real messages, changed a little, reach both leaders in the states that a schedule leaves."""
    outcomes = collections.Counter()
    for seed in range(SEED, SEED + SCHEDULES // 4):
        world, sent = simulation.World(seed), {m.FromSubscriber: [], m.FromPublisher: []}
        world.carry = lambda message, kind: sent.get(kind, []).append(message) or message  # noqa: B023
        world.storm()
        for kind, messages in sent.items():
            for message in world.dice.sample(messages, min(len(messages), 40)):
                data = spoilt(message, world.dice)
                try:
                    obey(world, kind, _codec.decode(data, kind))
                    outcomes["obeyed"] += 1
                except m.ProtocolError:
                    outcomes["refused"] += 1
    print(dict(outcomes))
    assert min(outcomes["obeyed"], outcomes["refused"]) > SCHEDULES // 4


def obey(world, kind, message):
    """Only the leaders' own work is done. The simulated links would object to a lying peer."""
    coordinator = world.trainer.leader
    if kind is m.FromSubscriber:
        for number in list(coordinator._subscribers)[:1]:
            coordinator.from_subscriber(number, message, world.now)
        while coordinator.step(world.now):
            pass
        coordinator.tick(world.now)
    else:
        for sampler in [each for each in world.samplers if each.connection][:1]:
            sampler.leader.from_publisher(message, world.now)
            sampler.leader.step(world.now)
            sampler.leader.tick(world.now)


def test_bytes_that_are_no_message_are_refused():
    dice = random.Random(SEED)
    garbage = [dice.randbytes(dice.randrange(40)) for _ in range(2000)]
    for data in b"[" * 100_000, b'["Moving", [' + b"9" * 5000 + b"]]", b"[[], []]", b"7", *garbage:
        with pytest.raises(m.ProtocolError):
            _codec.decode(data, m.FromSubscriber)
