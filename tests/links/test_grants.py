"""The rules by which a publisher shares out its snapshots, without any process."""

import math

from jax_xhost._link._grants import FAN_OUT, Grants, Request
from jax_xhost._link._line import STALL_SECONDS


def ask(grants, who, now=1.0, relay=None, paths="ab"):
    grants.ask(Request(who, 0, 1, -math.inf, frozenset(paths), relay, 60, now))
    (request,) = grants.grant(now)
    return request


def depth(request):
    return 1 + depth(request.source) if request.source else 0


def test_the_oldest_fetch_that_moves_keeps_its_snapshot_even_after_a_restart():
    grants = Grants()
    assert grants.publish(1, 1) == []
    ask(grants, "first", 1)
    assert grants.publish(2, 1) == [1]
    ask(grants, "second", 2)
    assert grants.publish(3, 2) == [1]
    ask(grants, "third", 3)
    grants.end("first", 0, True)
    assert grants.publish(4, 3) == [3]
    ask(grants, "second", 3.5)
    assert grants.publish(5, 3.5) == [4]

    ask(grants, "third", 3.6)
    grants.moving("third", 0, 3 + STALL_SECONDS)
    assert grants.publish(6, 4 + STALL_SECONDS) == [5]
    assert not grants.spent()
    grants.leave("third")
    assert (grants.spent(), grants.spent()) == (5, 0)


def test_a_thousand_relays_form_a_tree_nine_deep_below_one_reader():
    grants = Grants()
    grants.publish(1, 1)
    requests = [ask(grants, object(), relay="here") for _ in range(1000)]
    assert sum(not r.source for r in requests) == 1
    assert max(map(depth, requests)) == 9 and max(len(r.readers) for r in requests) == FAN_OUT


def test_no_fetch_reads_from_a_relay_that_lacks_its_paths_or_depends_on_a_failed_one():
    grants = Grants()
    grants.publish(1, 1)
    root, child = ask(grants, "root", relay="r"), ask(grants, "child", relay="c")
    assert child.source is root and ask(grants, "wider", paths="abc").source is None
    again = ask(grants, "root", relay="r")
    assert again.source is None
    assert ask(grants, "child", relay="c").source is again
    assert ask(grants, "child", relay="c").source is None
