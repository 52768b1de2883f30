"""What counts towards a fetch's timeout, and what does not."""

import ctypes
import time

import numpy as np
import pytest

import jax_xhost
from conformance.test_staging_programs import device_held
from harness import eventually, over, slow_copy
from harness.publishing import blank, meet, publish
from jax_xhost._publishing._data_links import SessionLink
from jax_xhost._publishing._protocol import _messages as m
from jax_xhost._publishing._protocol._fetch_leader import FetchLeader
from jax_xhost.cli.bench import _steps


class EndlessReceive:
    """Its bytes move steadily, as the core's do whoever holds the GIL."""

    def __init__(self, rate):
        self._rate, self._began = rate, time.monotonic()

    def done(self):
        return False

    def progress(self):
        return int((time.monotonic() - self._began) * self._rate), 10**12

    def result(self):
        raise jax_xhost.PeerError("the link has closed")


@over("link")
@pytest.mark.parametrize("moving", [1, 2], ids=["in process 0", "in process 1"])
def test_a_fetch_that_moves_survives_a_long_hold_of_the_gil(shared_group, route, moving):
    @shared_group(route, 3, jobs=[1, 2]).run
    def _(me):
        with meet(me) as end, pytest.MonkeyPatch.context() as patch:
            if me.job == 0:
                publish(me, end, 1)
                return me.barrier()
            dsts = end.fetch(blank(me)).result()  # So that nothing remains to be compiled.
            rate = 1000 if me.rank == moving else 0
            patch.setattr(SessionLink, "receive", lambda *_: EndlessReceive(rate))
            fetch = end.fetch(dsts, timeout=1)
            if me.rank == moving:
                me.tell("moving", eventually(lambda: fetch.progress()[0]))
            if me.rank == 1:
                me.hear("moving")
                ctypes.PyDLL(None).usleep(2_500_000)  # PyDLL keeps the GIL.
                time.sleep(0.5)
                assert not fetch.done()
            return me.barrier()


@over("link")
def test_waiting_for_destinations_that_are_being_computed_counts(pair):
    @pair.run
    def _(me):
        values = np.zeros(64, np.float32)
        with meet(me) as end:
            if me.job == 0:
                end.publish({"w": me.array(values, 0)}, version=1)
                return me.barrier()
            dsts = end.fetch({"w": me.array(values, 1)}).result()
            with _steps.one_queue(), device_held():
                fetch = end.fetch({"w": slow_copy(dsts["w"], 1)}, timeout=0.01)
                with pytest.raises(jax_xhost.TransferTimeout, match="still uses its destinations"):
                    fetch.wait()
            return me.barrier()


def test_an_attempt_need_not_get_further_than_one_from_a_relay_did():
    leader = FetchLeader(1, "trainer")
    leader.connected(m.Route("", "", encrypt=False))
    leader.from_publisher(m.Welcome("trainer"), 0)
    wish = m.Wish(m.Selection((m.Part(("w",)),), (), 1.0), None, 5.0, lends=False, on_gpu=False)
    leader.from_member(m.Started(0, 0, wish.timeout, wish, None), 0)
    now = 0
    for attempt, relayed, moved, seconds in (1, True, 800, 1), (2, False, 750, 7):
        assert leader.step(now)
        leader.from_publisher(m.Grant(0, attempt, attempt, 7, attempt, relayed), now)
        now += seconds
        leader.from_member(m.Outcome(0, attempt, 0, moved, relayed, m.Failure("broken", "")), now)
    assert leader.step(now)
    assert isinstance(leader.outbox[-1][1], m.Ask)
