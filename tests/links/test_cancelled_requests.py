"""A server's requests wait for receives and fetches, and are cancelled at random."""

import asyncio
import contextlib
import gc
import random

import jax

import jax_xhost
from harness import KIB, MIB, assert_equal, eventually, over, pattern, resources
from harness.publishing import meet

PAGES = pattern(256 * KIB // 4)
TASKS = 8


def prefill(me):
    """Answers each request on its own tag, until it is sent "end"."""
    pages = me.array(PAGES, 0)
    while (tag := me.link.receive(tag="requests").result()) != "end":
        with contextlib.suppress(jax_xhost.PeerError):
            me.link.send(pages, tag=tag).future()  # Which takes the error of a cancelled one.


async def requests(me, subscriber, numbers, endings):
    dice = random.Random(numbers.start)

    def start(number):
        template = {"dsts": me.zeros_like(PAGES, 1)} if dice.random() < 0.5 else {}
        if dice.random() < 0.5:
            return subscriber.fetch(**template)
        me.link.send(str(number), tag="requests")
        return me.link.receive(**template, tag=str(number))

    async def handle(numbers):
        for number in numbers:
            transfer = start(number)
            try:
                patience = dice.choice([0, dice.uniform(0, 0.02), None])
                async with asyncio.timeout(patience):
                    assert_equal(await transfer, PAGES)
                endings.add("delivered")
            except TimeoutError:
                stops = dice.random() < 0.5 and transfer.cancel() is not None
                endings.add("stopped" if stops else "left running")

    await asyncio.gather(*(handle(numbers[task::TASKS]) for task in range(TASKS)))


@over("link")
def test_they_leave_no_array_transfer_thread_or_descriptor(pair):
    def at_rest():
        jax_xhost.synchronize()
        eventually(lambda: not jax_xhost.stats()["pending"])
        # The publisher closes a fetch's links a few seconds after their last use.
        eventually(lambda: len(jax_xhost.stats()["transports"]) == 1, interval=0.05)

    def live_objects():
        gc.collect()
        kinds = jax_xhost.Transfer, asyncio.Future
        return len(jax.live_arrays()) + sum(issubclass(type(x), kinds) for x in gc.get_objects())

    @pair.run
    def _(me):
        with meet(me) as end:
            if me.job == 0:
                end.publish(me.array(PAGES, 0), version=1)
                prefill(me)
                return at_rest()
            endings, objects = set(), live_objects()
            asyncio.run(requests(me, end, range(100), endings))
            at_rest()
            before = resources()
            asyncio.run(requests(me, end, range(100, 500), endings))
            at_rest()
            eventually(lambda: live_objects() <= objects, timeout=10, interval=0.2)
            after = resources()
            assert endings == {"delivered", "stopped", "left running"}
            assert (after.threads, after.mappings) == (before.threads, before.mappings)
            assert len(after.descriptors) == len(before.descriptors)
            assert after.memory - before.memory < 16 * MIB  # The requests have moved 100 MiB.
            return me.link.send("end", tag="requests").wait()
