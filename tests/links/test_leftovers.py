"""What publishers, subscribers and links leave after a close, a failure, Ctrl-C or a fork."""

import contextlib
import gc
import multiprocessing
import os
import pathlib
import signal
import threading
import time
import warnings

import jax
import pytest

import jax_xhost
from harness import KIB, captured_logs, eventually, over, own_threads, random_pauses, resources
from harness.group import free_address
from harness.member import SECRET
from harness.probes import lasting_descriptors
from harness.publishing import blank, meet, publish, whole

pytestmark = over("link")


@contextlib.contextmanager
def no_garbage_collector():
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def listening_ports():
    rows = [
        line.split()
        for table in ("tcp", "tcp6")
        if (path := pathlib.Path("/proc/self/net", table)).exists()
        for line in path.read_text().splitlines()[1:]
    ]
    own = {target for _, target in lasting_descriptors()}
    return {row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}


def test_a_crowd_of_subscribers_costs_the_trainer_no_thread_and_no_port(spawn, route):
    count = int(os.environ.get("JAX_XHOST_TEST_CROWD", 40))

    def measure(publisher, subscribers):
        eventually(
            lambda: [s.version for s in publisher.subscribers()] == [1] * subscribers, 600, 0.1
        )
        links = publisher._loop.member.links
        eventually(lambda: not links.numbers(), interval=0.1)  # Idle ones are kept for a while.
        return resources(), listening_ports()

    def body(me):
        with meet(me) as end, contextlib.ExitStack() as stack:
            address = me.gather(getattr(end, "address", None))[0]
            if me.job == 0:
                publish(me, end, 1)
                one, ports = measure(end, 1)
                me.barrier()
                many, later_ports = measure(end, count)
                me.barrier()
                descriptors = (len(many.descriptors) - len(one.descriptors)) / (count - 1)
                memory = (many.memory - one.memory) / (count - 1)
                print(
                    f"{descriptors:.2f} descriptors and {memory / KIB:.1f} KiB each; {many.threads}"
                )
                assert (many.threads, later_ports) == (one.threads, ports)
                assert descriptors <= 4 and memory <= 100 * KIB
                return me.barrier()
            dsts = whole(end.fetch(blank(me)))
            me.barrier()
            for _ in range(count - 1):
                subscriber = stack.enter_context(jax_xhost.Subscriber(address, secret=SECRET))
                dsts = whole(subscriber.fetch(dsts))
            me.barrier()
            # Before the publisher closes, or a thousand threads would redial and fight for the GIL.
            stack.close()
            return me.barrier()

    spawn(route, jobs=[2, 1]).call(body, deadline=600)


def test_no_thread_outlives_a_close_and_the_process_exits_well(spawn, route):
    def body(me):
        def python_threads():
            return {each for each in threading.enumerate() if each.name.startswith("jax_xhost")}

        before = python_threads()
        for _ in range(6):
            with random_pauses(), meet(me, relay=True) as end, contextlib.ExitStack() as stack:
                address = me.gather(getattr(end, "address", None))[0]
                if me.job == 0:
                    publish(me, end, 1)
                else:
                    more = [
                        jax_xhost.Subscriber(address, secret=SECRET, relay=True) for _ in "1234"
                    ]
                    for fetch in [
                        s.fetch(blank(me)) for s in (end, *map(stack.enter_context, more))
                    ]:
                        whole(fetch)
                me.barrier()  # The subscribers leave just as the publisher closes.
                time.sleep(0.005 * (me.job == 0))
            assert python_threads() == before

    assert spawn(route).run_and_exit(body) == [0, 0]


def test_departed_subscribers_leave_no_descriptors_to_the_garbage_collector(pair):
    @pair.run
    def _(me):
        with no_garbage_collector(), meet(me) as end:
            address, counts = me.gather(getattr(end, "address", None))[0], []
            if me.job == 0:
                publish(me, end, 1)
            else:
                end.specs()  # It has then opened all that it keeps.
            for _ in range(2):
                for _ in range(5 * me.job):
                    with jax_xhost.Subscriber(address, secret=SECRET) as other:
                        whole(other.fetch(blank(me)))
                me.barrier()
                if me.job == 0:
                    eventually(lambda: len(end.subscribers()) == 1)
                time.sleep(0.2)
                counts.append(len(lasting_descriptors()))
                me.barrier()
            assert counts[0] == counts[1]


@pytest.mark.parametrize("asked", [True, False], ids=["error caught", "never asked"])
def test_a_failed_fetch_that_is_dropped_frees_its_destinations(pair, asked):
    @pair.run
    def _(me):
        with meet(me) as end, no_garbage_collector(), captured_logs():
            if me.job == 1:
                before = sum(array.nbytes for array in jax.live_arrays())
                fetch = end.fetch(blank(me), timeout=0.1)
                eventually(fetch.done)
                if asked:
                    with contextlib.suppress(jax_xhost.TransferTimeout):
                        fetch.wait()
                del fetch
                eventually(lambda: sum(x.nbytes for x in jax.live_arrays()) <= before)
                if not asked:
                    with pytest.raises(jax_xhost.TransferTimeout):
                        jax_xhost.synchronize()
            me.barrier()


@pytest.mark.parametrize("kind", ["Publisher", "Subscriber", "listen"])
def test_ctrl_c_while_opening_leaves_no_thread(pair, kind):
    @pair.run
    def _(me):
        if me.job == 1:
            return
        start, before = threading.Thread.start, own_threads()

        def start_and_interrupt(thread):
            start(thread)
            if threading.current_thread() is threading.main_thread():
                raise KeyboardInterrupt

        address = free_address()
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(threading.Thread, "start", start_and_interrupt)
            getattr(jax_xhost, kind)(address, secret=SECRET)
        eventually(lambda: own_threads() == before)
        jax_xhost.listen(address, secret=SECRET).close()


def test_a_forked_child_is_told_that_it_cannot_wait_and_may_close(pair):
    def in_child(me, end, fetch):
        signal.alarm(10)
        if fetch:
            with pytest.raises(RuntimeError, match="forked child"):
                fetch.result()
        end.close()
        me.link.close()

    @pair.run
    def _(me):
        with meet(me) as end:
            fetch = end.fetch(blank(me)) if me.job else None
            if me.job == 0:
                eventually(end.subscribers)
            me.barrier()
            child = multiprocessing.get_context("fork").Process(
                target=in_child, args=(me, end, fetch)
            )
            with warnings.catch_warnings(action="ignore"):  # JAX warns of every fork.
                child.start()
            child.join()
            assert child.exitcode == 0
            me.barrier()
            whole(fetch) if fetch else publish(me, end, 1)
            me.barrier()
