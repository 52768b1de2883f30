"""The rules by which a publisher shares out its snapshots, without any process."""

import itertools

from jax_xhost._publishing._protocol import _messages as m
from jax_xhost._publishing._protocol._change_log import ChangeLog
from jax_xhost._publishing._protocol._grants import FAN_OUT, STALL_SECONDS, Attempt, Grants

EVERYONE = set(range(1000))
FIRST, SECOND, THIRD = range(3)
tickets = itertools.count(1)


def ask(grants, who, now=1.0, lends=False, paths="ab"):
    wish = m.Wish(m.Selection((m.Part(tuple(paths)),), (), 1.0), None, 60.0, lends, False)
    grants.ask(attempt := Attempt(who, 0, 1, wish, now))
    assert grants.next_to_grant(newcomers=True) is attempt
    grants.grant(attempt, next(tickets), EVERYONE, now)
    return attempt


def publish(grants, serial, now):
    """The snapshots that stay beside the new one."""
    grants.begin_publish(serial, now)
    grants.commit_publish(serial, (), ChangeLog(), now)
    return grants.snapshots.kept[:-1]


def depth(attempt):
    return 1 + depth(attempt.relay) if attempt.relay else 0


def test_the_oldest_fetch_that_moves_keeps_its_snapshot_even_after_a_restart():
    grants = Grants()
    assert publish(grants, 1, 1) == ()
    first = ask(grants, FIRST, 1)
    assert publish(grants, 2, 1) == (1,)
    ask(grants, SECOND, 2)
    assert publish(grants, 3, 2) == (1,)
    ask(grants, THIRD, 3)
    grants.end(first, whole=True)
    assert publish(grants, 4, 3) == (3,)
    ask(grants, SECOND, 3.5)
    assert publish(grants, 5, 3.5) == (4,)

    ask(grants, THIRD, 3.6).heard = 3 + STALL_SECONDS
    assert publish(grants, 6, 4 + STALL_SECONDS) == (5,)
    grants.free_spare(60)
    assert grants.snapshots.kept == (5, 6)
    grants.leave(THIRD)
    grants.free_spare(60)
    assert grants.snapshots.kept == (6,)


def test_the_snapshot_that_a_publish_is_to_reuse_is_neither_freed_nor_granted_meanwhile():
    grants = Grants()
    publish(grants, 1, 1)
    reader = ask(grants, FIRST)
    publish(grants, 2, 1)
    grants.end(reader, whole=True)
    assert grants.begin_publish(3, 50) == 1
    grants.free_spare(60)
    assert grants.snapshots.kept == (1, 2)
    grants.commit_publish(3, (), ChangeLog(), 60)

    assert grants.begin_publish(4, 61) == 3
    grants.ask(waiting := Attempt(SECOND, 0, 1, reader.wish, 61))
    assert grants.next_to_grant(newcomers=True) is None
    grants.abort_publish(overwritten=False, why="")
    assert grants.next_to_grant(newcomers=True) is waiting


def test_a_thousand_relays_form_a_tree_nine_deep_below_one_reader():
    grants = Grants()
    publish(grants, 1, 1)
    attempts = [ask(grants, who, lends=True) for who in EVERYONE]
    assert sum(not attempt.relay for attempt in attempts) == 1
    assert max(map(depth, attempts)) == 9 and max(len(a.readers) for a in attempts) == FAN_OUT


def test_no_fetch_reads_from_a_relay_that_lacks_its_paths_or_depends_on_a_failed_one():
    grants = Grants()
    publish(grants, 1, 1)
    root, child = ask(grants, FIRST, lends=True), ask(grants, SECOND, lends=True)
    assert child.relay is root and ask(grants, THIRD, paths="abc").relay is None
    again = ask(grants, FIRST, lends=True)
    assert again.relay is None
    assert ask(grants, SECOND, lends=True).relay is again
    assert ask(grants, SECOND, lends=True).relay is None


def test_a_relay_is_given_up_only_once_two_that_it_failed_have_fetched_elsewhere():
    grants = Grants()
    publish(grants, 1, 1)
    relay = ask(grants, FIRST, lends=True)
    for who, whole in (10, False), (11, False), (12, True), (12, True), (13, True):
        assert ask(grants, who).relay is relay
        again = ask(grants, who)
        assert again.relay is None
        grants.end(again, whole)
    assert ask(grants, 14).relay is None
