"""Subscribers that pass a version on."""

import pytest

import jax_xhost
from harness import MIB, eventually, over
from harness.member import SECRET
from harness.publishing import blank, meet, publish, whole
from jax_xhost._publishing._protocol import _grants, _selecting

SHAPES = {f"layer{n}": (8, MIB // 4) for n in range(8)}
BYTES = 64 * MIB
pytestmark = over("link-tcp")


def test_six_relays_with_other_shardings_cost_the_publisher_at_most_two_copies(trio):
    def body(me):
        with pytest.MonkeyPatch.context() as patch, meet(me, relay=True) as end:
            patch.setattr(_selecting, "MIN_PART_BYTES", MIB)
            patch.setattr(_grants, "STALL_SECONDS", 30)
            address = me.gather(getattr(end, "address", None))[0]
            if me.job == 0:
                me.hear("asked")
                publish(me, end, 1, SHAPES)
                me.hear("fetched")
                eventually(lambda: not jax_xhost.stats()["pending"])
                sent = jax_xhost.stats()["bytes_sent"]
                me.tell(f"counted {me.rank}")
                return sent
            more = [jax_xhost.Subscriber(address, secret=SECRET, relay=True) for _ in range(5)]
            specs = [("x",), (None, "x"), ()] * 2
            fetches = [
                s.fetch(blank(me, SHAPES, p)) for s, p in zip([end, *more], specs, strict=True)
            ]
            me.tell("asked")
            for fetch in fetches:
                whole(fetch, SHAPES)
            me.tell("fetched")
            me.hear("counted 0"), me.hear("counted 1")
            return 0

    assert BYTES <= sum(trio.run(body)) <= 2 * BYTES


@pytest.mark.parametrize("fate", ["killed", "stopped", "closes"])
def test_a_relay_passes_on_what_it_has_so_far_and_its_loss_costs_only_time(route, spawn, fate):
    def body(me):
        jax_xhost.configure(transport="tcp", timeout=60)
        _selecting.MIN_PART_BYTES = MIB
        _grants.STALL_SECONDS = 30
        with meet(me, relay=True) as end:
            if me.job == 0:
                # The last leaf comes late, so that the relay stays midway.
                store, last = end._loop.member.store, {}
                put = store.put
                store.put = lambda key, leaves, whole, history: (
                    last.update(layer7=leaves.pop("layer7")),
                    put(key, leaves, False),
                )
                publish(me, end, 1, SHAPES)
                me.hear("lost")
                end._loop.between_steps(lambda: put(1, last, True))
                me.hear("fetched")
                return end._release()
            if me.job == 2:
                fetch = end.fetch(blank(me, SHAPES))
                eventually(lambda: fetch.progress()[0])
                me.tell("lends")
                me.hear("midway")
                if fate == "closes":
                    end.close()
                    me.tell("closed")
                return me.hear("fetched")
            me.hear("lends")
            fetch = end.fetch(blank(me, SHAPES))
            eventually(lambda: fetch.progress()[0] == BYTES * 7 // 8)
            assert fetch._local.grant.relayed
            me.tell("midway")
            {"killed": me.kill, "stopped": me.stop}.get(fate, lambda _: me.hear("closed"))(2)
            if fate == "stopped":
                _grants.STALL_SECONDS = 1
            me.tell("lost")
            whole(fetch, SHAPES)
            assert fetch._local.grant.attempt == 2
            if fate == "stopped":
                me.resume(2)
            me.tell("fetched")

    spawn(route, jobs=[1, 1, 1]).call(body)
