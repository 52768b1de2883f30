"""Calls on a link: far ahead of the peer, from several threads, and from a signal handler."""

import signal

import numpy as np
import pytest

import jax_xhost
from harness import MIB, assert_equal, in_background, over, pattern, random_pauses
from harness.member import SECRET

pytestmark = over("link")


@pytest.mark.parametrize("early", [0, 1, 2], ids=["first sender", "second sender", "receiver"])
def test_one_process_may_run_many_distinct_trees_ahead(trio, early):
    @trio.run
    def _(me):
        trees = [{f"leaf {n}": pattern(8, seed=n)} for n in range(150)]
        if me.rank != early:
            me.hear("ahead")
        transfers = [me.move(tree, me.sharding([0, 1], ["x"]), 2) for tree in trees]
        if me.rank == early:
            me.tell("ahead")
        if me.rank == 2:
            assert_equal([transfer.result() for transfer in transfers], trees)


@pytest.mark.slow
def test_threads_that_share_a_tag_each_get_a_whole_array_of_their_own(pair):
    @pair.run
    def _(me):
        def work(thread):
            seen = []
            for n in range(100 * thread, 100 * thread + 50):
                values = np.full(MIB // 16, n, np.int32)
                result = me.move(values, src_index=slice(None)).result()
                if me.rank == 1:
                    (value,) = np.unique(result)
                    seen.append(value)
            return seen

        with random_pauses():
            me.start_afresh()
            seen = [thread.result() for thread in [in_background(work, n) for n in range(3)]]
        if me.rank == 1:
            assert sorted(np.concatenate(seen)) == [
                100 * t + n for t in range(3) for n in range(50)
            ]


def test_a_signal_handler_may_call_the_link_that_it_has_interrupted(pair):
    @pair.run
    def _(me):
        values, alarms, wanted = pattern(8), [], 200
        if me.rank == 1:

            def receive(tag, count):
                for _ in range(count):
                    assert_equal(me.move(values, tag=tag).result(), values)

            beside = in_background(receive, "alarm", wanted)
            while me.move(np.ones(1, bool)).result():
                pass
            beside.result()
            return

        def on_alarm(number, frame):
            me.link.send(source, tag="alarm").wait()
            alarms.append(jax_xhost.stats())
            signal.setitimer(signal.ITIMER_REAL, 0.0003 * (len(alarms) < wanted))

        source, more = me.array(values, 0), me.array(np.ones(1, bool), 0)
        previous = signal.signal(signal.SIGALRM, on_alarm)
        signal.setitimer(signal.ITIMER_REAL, 0.0003)
        while len(alarms) < wanted:
            me.link.send(more).wait()
        signal.signal(signal.SIGALRM, previous)
        me.move(np.zeros(1, bool))


def test_copies_that_a_link_makes_for_itself_are_not_counted(pair):
    @pair.run
    def _(me):
        values = pattern((8, 8))
        if me.rank == 1:
            me.hear("sent")
        transfer = me.start(me.array(values, 0), me.zeros_like(values[:2], 1), src_index=[5, 3])
        me.tell("sent")
        transfer.wait()
        stats = jax_xhost.stats()
        assert stats["transfers"] == len(stats["recent"]) == 1


def test_a_link_says_whom_it_joins_and_whether_it_is_open(pair):
    @pair.run
    def _(me):
        me.greet()
        link = me.link
        assert list(jax_xhost.stats()["transports"]) == [link.peer]
        assert repr(link) == f"<Link to {link.peer}, 1 process, open>" and not link.closed
        me.barrier()
        link.close()
        assert link.closed and repr(link).endswith("closed>")
        with jax_xhost.listen("127.0.0.1:0", secret=SECRET) as listener:
            assert repr(listener) == f"<Listener on {listener.address}, open>"
