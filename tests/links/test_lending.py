"""For how long a relay lends what it has fetched."""

import concurrent.futures
import contextlib
import random
import time

import jax
import pytest

import jax_xhost
from harness import MIB, eventually, increment, over
from harness.member import SECRET
from harness.publishing import blank, meet, publish, whole

SHAPES = {"a": (8, MIB // 32), "b": (8, MIB // 32)}
BYTES = 2 * MIB
pytestmark = over("link")


def relays(stack, address, count):
    made = (jax_xhost.Subscriber(address, secret=SECRET, relay=True) for _ in range(count))
    return list(map(stack.enter_context, made))


def copies_sent():
    eventually(lambda: not jax_xhost.stats()["pending"])
    return jax_xhost.stats()["bytes_sent"] / BYTES


@pytest.mark.parametrize("then", ["fetches into its spare", "fetches into them", "donates them"])
def test_a_relay_lends_arrays_until_they_are_used_again(pair, then):
    @pair.run
    def _(me):
        with meet(me) as end, contextlib.ExitStack() as stack:
            address = me.gather(getattr(end, "address", None))[0]
            if me.job == 0:
                publish(me, end, 1, SHAPES)
                me.barrier()
                assert copies_sent() == (1 if then == "fetches into its spare" else 7)
                return me.barrier()
            for subscriber in relays(stack, address, 7):
                weights = whole(subscriber.fetch(blank(me, SHAPES)), SHAPES)
                if then == "donates them":
                    jax.tree.map(increment, weights)
                else:
                    dsts = weights if then == "fetches into them" else blank(me, SHAPES)
                    stack.callback(subscriber.fetch(dsts, at_least=2).cancel)
            me.barrier()
            return me.barrier()


@pytest.mark.slow
def test_sixteen_samplers_in_the_documented_loop_cost_few_copies_a_version(pair):
    versions = 20

    def sample(me, subscriber, seed):
        dice, weights = random.Random(seed), blank(me, SHAPES)
        fetch = subscriber.fetch(blank(me, SHAPES))
        while True:
            time.sleep(dice.uniform(0.01, 0.2))  # It generates.
            if fetch.done(everywhere=True):
                weights, spare = whole(fetch, SHAPES), weights
                if fetch.version == versions:
                    return
                fetch = subscriber.fetch(spare, at_least=fetch.version + 1)

    def body(me):
        with meet(me) as end, contextlib.ExitStack() as stack:
            address = me.gather(getattr(end, "address", None))[0]
            if me.job == 1:
                with concurrent.futures.ThreadPoolExecutor(16) as pool:
                    list(pool.map(sample, [me] * 16, relays(stack, address, 16), range(16)))
                return me.barrier()
            for number in range(1, versions + 1):
                publish(me, end, number, SHAPES)
                eventually(lambda: sum(s.version == number for s in end.subscribers()) == 16)  # noqa: B023
            me.barrier()
            return copies_sent() / versions

    copies = pair.run(body)[0]
    print(f"{copies} copies a version")
    assert 1 <= copies <= 2.5
