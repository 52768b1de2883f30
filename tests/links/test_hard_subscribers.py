"""Subscribers that stop, crowd, or ask for the wrong thing."""

import concurrent.futures
import contextlib
import logging
import math
import sys
import threading
import time

import numpy as np
import pytest
from freezing import offer_to_be_stopped, stop_in_mid_fetch

import jax_xhost
from harness import MIB, captured_logs, eventually, over, random_pauses, stopwatch
from harness.member import SECRET
from harness.network import Relay, free_ports
from harness.publishing import blank, meet, publish, version_of, whole
from jax_xhost._publishing import _fetch_request
from jax_xhost._publishing._protocol import _messages

pytestmark = over("link")


def test_a_stopped_subscriber_holds_close_no_longer_than_the_publishers_timeout(pair):
    shapes = {"a": (64, MIB // 2)}

    def body(me):
        with meet(me) as end:
            if me.job == 1:
                fetch = offer_to_be_stopped(me, end.fetch(blank(me, shapes), timeout=math.inf))
                me.hear("closed")
                with pytest.raises(TimeoutError):
                    fetch.wait(timeout=0.2)
                end.close()
                with pytest.raises(jax_xhost.TransferError, match="closed"):
                    fetch.wait()
                return None
            stop_in_mid_fetch(me, lambda: publish(me, end, 1, shapes))
            jax_xhost.configure(timeout=1)
            elapsed = stopwatch()
            end.close()
            assert 1 <= elapsed() < 10
            me.resume(1)
            return me.tell("closed")

    pair.run(body)


@over("link-tcp")
def test_a_fetch_that_moves_in_one_process_alone_outlasts_its_timeout(spawn, route):
    shapes, ports = {"a": (12, MIB // 16)}, free_ports(2)

    def throttle(data):
        time.sleep(len(data) / MIB)
        return data

    def body(me):
        """Nobody can dial the trainer, and it reaches process 1 of the sampler only slowly."""
        jax_xhost.configure(transport="tcp", advertise=["127.0.0.3", "", "127.0.0.2"][me.rank])
        if me.job == 0:
            with jax_xhost.Publisher("127.0.0.1:0", secret=SECRET) as publisher:
                publish(me, publisher, 1, shapes)
                me.tell("port", publisher.address.rpartition(":")[2])
                return me.barrier()
        with contextlib.ExitStack() as stack:
            if me.rank == 2:
                jax_xhost.configure(ports=ports)
                for port in ports:
                    stack.enter_context(Relay(f"127.0.0.1:{port}", throttle, f"127.0.0.2:{port}"))
            with jax_xhost.Subscriber(f"127.0.0.1:{me.hear('port')}", secret=SECRET) as subscriber:
                dsts = me.zeros_like(version_of(0, shapes), 2)
                with pytest.raises(jax_xhost.TransferTimeout) as caught:  # This one compiles.
                    subscriber.fetch(dsts, at_least=2, timeout=0.01).wait()
                subscriber.specs()
                dsts, elapsed = caught.value.dsts, stopwatch()
                (fetch := subscriber.fetch(dsts, timeout=1.5)).wait()
                if me.rank == 2:
                    whole(fetch, shapes)
                assert elapsed() > 2.5
                return me.barrier()

    spawn(route, jobs=[1, 2]).call(body)


def test_eight_threads_fetch_from_one_subscriber_at_once(pair):
    @pair.run
    def _(me):
        with meet(me) as end:
            if me.job == 0:
                publish(me, end, 1)
                return me.barrier()

            def fetch_often(dsts):
                kept = []
                for _ in range(40):
                    kept.append(end.fetch(dsts))
                    dsts = whole(kept[-1])

            interval = sys.getswitchinterval()
            sys.setswitchinterval(1e-5)
            try:
                with concurrent.futures.ThreadPoolExecutor(8) as pool:
                    list(pool.map(fetch_often, [blank(me) for _ in range(8)]))
            finally:
                sys.setswitchinterval(interval)
            return me.barrier()


def test_a_publisher_admits_subscribers_after_a_thread_could_not_be_started(pair):
    @pair.run
    def _(me):
        if me.job == 1:
            with jax_xhost.Subscriber(me.hear("address"), secret=SECRET) as subscriber:
                whole(subscriber.fetch(blank(me), timeout=10))
            return me.tell("fetched")
        with (
            jax_xhost.Publisher("127.0.0.1:0", secret=SECRET) as publisher,
            pytest.MonkeyPatch.context() as patch,
            captured_logs(),
        ):
            publish(me, publisher, 1)
            start, failed = threading.Thread.start, []

            def fail_once(thread):
                if not failed:
                    failed.append(thread)
                    raise RuntimeError("can't start new thread")
                start(thread)

            patch.setattr(threading.Thread, "start", fail_once)
            me.tell("address", publisher.address)
            me.hear("fetched")
            assert failed


def test_a_request_for_too_many_parts_is_refused_and_holds_up_no_publish(pair):
    shapes = {f"leaf{n}": (2,) for n in range(1100)}

    def body(me):
        with meet(me) as end, pytest.MonkeyPatch.context() as patch, captured_logs() as logs:
            if me.job == 0:
                params = dict.fromkeys(shapes, me.array(np.zeros(2, np.int32), 0))
                end.publish(params, version=1)
                me.tell("published")
                eventually(lambda: any("broke the protocol" in text for text in logs), timeout=10)
                end.publish(params, version=2)
                return me.tell("published again")
            me.hear("published")
            selection = _messages.Selection((_messages.Part(()),), (), 1.0)
            object.__setattr__(selection, "parts", tuple(_messages.Part((p,)) for p in shapes))
            patch.setattr(_fetch_request.FetchRequest, "_select", lambda *_: selection)
            fetch = end.fetch(blank(me))
            me.hear("published again")
            assert fetch.cancel()
            return None

    pair.run(body)


def test_a_path_that_is_not_published_is_a_mismatch_and_breaks_no_connection(pair):
    @pair.run
    def _(me):
        with random_pauses(), meet(me) as end, captured_logs(logging.DEBUG) as logs:
            if me.job == 0:
                publish(me, end, 1)
                eventually(end.subscribers)
                [before] = end.subscribers()
                me.tell("connected")
                me.hear("done")
                assert [each.address for each in end.subscribers()] == [before.address]
            else:
                me.hear("connected")
                dsts = blank(me, {"a": (8, 64), "c": (8, 64)})
                for _ in range(100):
                    with pytest.raises(jax_xhost.MismatchError, match="not published") as caught:
                        end.fetch(dsts).wait()
                    dsts = caught.value.dsts
                me.tell("done")
            me.barrier()
            assert not [text for text in logs if "protocol" in text]


def test_a_send_that_is_slow_to_start_holds_up_no_publish(pair):
    """As when a subscriber's index has millions of rows."""

    @pair.run
    def _(me):
        with meet(me) as end, pytest.MonkeyPatch.context() as patch:
            if me.job == 1:
                me.hear("published")
                whole(fetch := end.fetch(blank(me)))
                assert fetch.version == 1
                return me.barrier()
            send, starting, published = jax_xhost.Link.send, threading.Event(), threading.Event()
            in_time = []

            def send_slowly(*args, **options):
                starting.set()
                in_time.append(published.wait(10))
                return send(*args, **options)

            patch.setattr(jax_xhost.Link, "send", send_slowly)
            publish(me, end, 1)
            me.tell("published")
            assert starting.wait(30)
            publish(me, end, 2)
            published.set()
            me.barrier()
            assert in_time == [True]
