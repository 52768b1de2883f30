"""listen, connect and close: addresses, order, timeouts and the secret."""

import contextlib
import gc
import logging
import time

import pytest

import jax_xhost
from harness import (
    MIB,
    assert_equal,
    captured_logs,
    eventually,
    in_background,
    over,
    own_threads,
    pattern,
    resources,
    stopwatch,
)
from harness.group import free_address
from harness.member import SECRET
from harness.network import Relay, answer_to, dial, needs_ipv6
from harness.probes import lasting_descriptors
from jax_xhost import PeerError, TransferError, TransferTimeout

pytestmark = over("link")

VALUES = pattern(8)


def use(me, link):
    """Job 0 sends over `link`, and job 1 receives."""
    if me.job == 0:
        link.send(me.array(VALUES, 0)).wait()
    else:
        assert_equal(link.receive(me.zeros_like(VALUES, 1)).result(), VALUES)


@contextlib.contextmanager
def listening(me, address="127.0.0.1:0", secret=SECRET):
    """Yields the listener's address in job 1; job 0 meanwhile accepts one link and uses it."""
    if me.job == 1:
        yield me.gather()[0]
        return
    with jax_xhost.listen(address, secret=secret) as listener:
        me.gather(listener.address)
        with listener.accept() as link:
            use(me, link)
        yield None


def join(me, address, secret=SECRET):
    with jax_xhost.connect(address, secret=secret) as link:
        use(me, link)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::1]"])
def test_addresses(pair, host):
    if ":" in host:
        needs_ipv6()

    @pair.run
    def _(me):
        with listening(me, f"{host}:0") as address:
            if address:
                port = int(address.rsplit(":", 1)[1])
                assert port != 0
                join(me, f"{host}:{port}")


def test_the_connecting_job_may_start_first(pair):
    address = free_address()

    @pair.run
    def _(me):
        if me.job == 1:
            join(me, address)
        else:
            time.sleep(0.3)
            with jax_xhost.listen(address, secret=SECRET) as listener, listener.accept() as link:
                assert listener.address == address
                use(me, link)


def test_accept_and_connect_time_out(pair):
    nobody = free_address()

    @pair.run
    def _(me):
        elapsed = stopwatch()
        with pytest.raises(TransferTimeout, match=r"127\.0\.0\.1"):
            if me.job == 0:
                with jax_xhost.listen("127.0.0.1:0", secret=SECRET) as listener:
                    listener.accept(timeout=0.3)
            else:
                jax_xhost.connect(nobody, secret=SECRET, timeout=0.3)
        assert 0.3 <= elapsed() < 10


@pytest.mark.parametrize("timeout", [0, 0.01])
@pytest.mark.parametrize("late", [0, 1])
def test_accept_can_be_polled_by_processes_that_are_far_apart(trio, late, timeout):
    @trio.run
    def _(me):
        if me.job == 1:
            with jax_xhost.connect(me.hear("address"), secret=SECRET) as link:
                assert_equal(link.receive(me.zeros_like(VALUES, 2)).result(), VALUES)
            polls = None
        else:
            with jax_xhost.listen("127.0.0.1:0", secret=SECRET) as listener:
                link, polls = None, 0
                while link is None:
                    polls += 1
                    assert polls < 200
                    time.sleep(0.05 * (me.rank == late))
                    with contextlib.suppress(TransferTimeout):
                        link = listener.accept(timeout=timeout)
                    if polls == 2:
                        me.tell("address", listener.address)
            with link:
                link.send(me.array(VALUES, 0)).wait()
        polls = me.gather(polls)
        assert polls[0] == polls[1] > 2


def test_wrong_arguments(pair):
    nobody = free_address()

    @pair.run
    def _(me):
        call = [jax_xhost.listen, jax_xhost.connect][me.job]
        with pytest.raises(TypeError, match="secret"):
            call(nobody)
        with pytest.raises((TypeError, ValueError), match="secret"):
            call(nobody, secret=None)
        for short in "fifteen letters", b"fifteen letters":
            with pytest.raises(ValueError, match="16") as caught:
                call(nobody, secret=short)
            assert "fifteen letters" not in str(caught.value)
        for address in "127.0.0.1", "127.0.0.1:port", "127.0.0.1:70000":
            with pytest.raises(ValueError, match="port"):
                call(address, secret=SECRET)


def test_a_wrong_secret_is_refused_and_the_listener_goes_on(pair):
    @pair.run
    def _(me):
        secret = b"sixteen bytes \xff\0"
        with listening(me, secret=secret) as address:
            if address:
                with pytest.raises(PeerError, match="secret"):
                    jax_xhost.connect(address, secret=secret[:-1] + b"\1")
                join(me, address, secret)


def test_the_secret_never_crosses_the_wire_or_reaches_a_log(pair):
    @pair.run
    def _(me):
        with captured_logs(logging.DEBUG) as logs, listening(me) as address:
            if address:
                with Relay(address) as relay:
                    join(me, relay.address)
                assert relay.from_client and relay.from_server
                for form in SECRET.encode(), SECRET.encode().hex().encode():
                    assert form not in relay.from_client + relay.from_server
        assert not any(SECRET in text for text in [*logs, repr(me.link), str(jax_xhost.stats())])


def test_strangers_and_replays_get_no_link_and_delay_nobody(pair):
    @pair.run
    def _(me):
        if me.job == 0:
            with jax_xhost.listen("127.0.0.1:0", secret=SECRET) as listener:
                me.gather(listener.address)
                for _ in range(2):
                    with listener.accept() as link:
                        use(me, link)
                with pytest.raises(TransferTimeout):
                    listener.accept(timeout=0.1)
            return
        address = me.gather()[0]
        with Relay(address) as relay:
            join(me, relay.address)
        answer_to(address, relay.from_client)
        for message in b"\xff" * MIB, *(pattern(999, "uint8", n).tobytes() for n in range(20)):
            answer_to(address, message)
        with contextlib.ExitStack() as stack:
            for length in range(200):
                stack.enter_context(dial(address)).sendall(relay.from_client[: length % 20])
            elapsed = stopwatch()
            join(me, address)
            assert elapsed() < 5


def test_close_flushes_sends(pair):
    @pair.run
    def _(me):
        values = pattern(3 * MIB)
        if me.job == 0:
            transfer = me.move(values)
            closing = in_background(me.link.close)
            time.sleep(0.1)
            assert not closing.done()
            me.tell("closing")
            closing.result()
            assert transfer.done()
        else:
            me.hear("closing")
            assert_equal(me.move(values).result(), values)


@pytest.mark.parametrize("closing", [0, 1], ids=["listener", "connector"])
def test_a_closed_link_fails_calls_on_both_ends(pair, closing):
    @pair.run
    def _(me):
        dst = me.array(VALUES, me.rank)
        if me.job == closing:
            me.hear("receiving")
            me.link.close()
            me.link.close()
            with pytest.raises((ValueError, TransferError), match="closed"):
                me.link.receive(dst)
            assert_equal(dst, VALUES)
        else:
            transfer = me.link.receive(dst)
            me.tell("receiving")
            with pytest.raises(PeerError) as caught:
                transfer.wait()
            assert_equal(caught.value.dsts, VALUES)


@pytest.mark.slow
def test_200_connects_and_closes_leak_nothing(pair):
    def body(me):
        with jax_xhost.listen("127.0.0.1:0", secret=SECRET) as listener:
            idle = own_threads()
            address = me.gather(listener.address)[0]

            def cycles(count):
                for _ in range(count):
                    if me.job == 1:
                        join(me, address)
                    else:
                        with listener.accept() as link:
                            use(me, link)
                me.barrier()
                eventually(lambda: own_threads() == idle)
                return resources()

            before, after = cycles(20), cycles(200)
        print(f"{before} to {after}")
        assert len(after.descriptors) <= len(before.descriptors)
        assert after.mappings <= before.mappings
        assert after.memory - before.memory < 2 * MIB

    pair.run(body, deadline=300)


def test_a_closed_link_has_no_descriptors_even_while_it_is_referenced(pair):
    @pair.run
    def _(me):
        kept, counts = [], []
        gc.disable()
        try:
            for _ in range(3):
                use(me, me.link)
                kept.append(me.link)
                me.start_afresh()
                use(me, me.link)
                counts.append(len(lasting_descriptors()))
                me.barrier()
        finally:
            gc.enable()
        assert counts == counts[:1] * 3
