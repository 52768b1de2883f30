"""configure(), the environment that it overrides, and the choice of transport and interface."""

import logging
import math
import os
from unittest import mock

import pytest

import jax_xhost
from harness import assert_equal, over, pattern, stopwatch
from harness.network import needs_ipv6

VALUES = pattern(8)


def exchange(me):
    """Makes a transfer and shuts down; returns the transport and the host that were used."""
    transfer = me.move(VALUES, timeout=60)
    transfer.wait()
    if me.rank == 1:
        assert_equal(transfer.result(), VALUES)
    stats = jax_xhost.stats()
    jax_xhost.shutdown()
    return stats["transports"][1 - me.rank], stats["listen_address"].rsplit(":", 1)[0]


def time_to_give_up(me, **options):
    elapsed = stopwatch()
    with pytest.raises(jax_xhost.TransferTimeout):
        me.move(VALUES, tag=f"only rank {me.rank} uses this", **options).wait()
    seconds = elapsed()
    me.barrier()
    jax_xhost.shutdown()
    return seconds


def test_configure_overrides_the_environment(spawn):
    env = {
        "JAX_XHOST_TRANSPORT": "tcp",
        "JAX_XHOST_INTERFACE": "127.0.0.2",
        "JAX_XHOST_TIMEOUT": "0.2",
        "JAX_XHOST_LOG": "debug",
    }
    group = spawn("shm", env=env)

    @group.call
    def _(me):
        assert exchange(me) == ("tcp", "127.0.0.2")
        assert logging.getLogger("jax_xhost").isEnabledFor(logging.DEBUG)
        assert 0.2 <= time_to_give_up(me) < 10

        jax_xhost.configure(transport="shm")
        assert exchange(me) == ("shm", "127.0.0.2")
        jax_xhost.configure(interface="lo", timeout=0.6)
        assert exchange(me) == ("shm", "127.0.0.1")
        assert 0.6 <= time_to_give_up(me) < 10

        jax_xhost.configure(timeout=math.inf)
        assert 0.2 <= time_to_give_up(me, timeout=0.2) < 10

    assert all("tcp" in text for text in group.output.values()), "debug logs name the transport"


def test_no_setting_is_needed_over_ipv6(spawn):
    needs_ipv6()

    @spawn("shm", hosts="::1").call
    def _(me):
        assert jax_xhost.stats()["listen_address"] is None
        assert exchange(me) == ("shm", "[::1]")
        jax_xhost.configure(transport="tcp")
        assert exchange(me) == ("tcp", "[::1]")


@over("shm")
@pytest.mark.parametrize("insisting", [0, 1])
def test_one_end_asking_for_tcp_is_enough(pair, insisting):
    @pair.run
    def _(me):
        if me.rank == insisting:
            jax_xhost.configure(transport="tcp")
        assert exchange(me)[0] == "tcp"


@over("shm")
def test_ends_that_insist_on_different_transports_are_told_so(pair):
    @pair.run
    def _(me):
        jax_xhost.configure(transport=["shm", "tcp"][me.rank])
        with pytest.raises(jax_xhost.PeerError, match=r"shm|shared memory"):
            me.move(VALUES).wait()


@over("shm")
def test_the_transport_cannot_change_under_running_connections(pair):
    @pair.run
    def _(me):
        me.greet()
        with pytest.raises((RuntimeError, ValueError), match="shutdown"):
            jax_xhost.configure(transport="tcp")
        jax_xhost.configure(timeout=50)
        me.greet()


def test_a_bad_setting_is_named_and_consumes_nothing(spawn):
    @spawn("shm", 1).call
    def _(me):
        src, dst = me.array(VALUES, 0), me.zeros_like(VALUES, 0)
        for name, value in [
            ("JAX_XHOST_TRANSPORT", "pigeon"),
            ("JAX_XHOST_INTERFACE", "no-such-nic"),
            ("JAX_XHOST_TIMEOUT", "soon"),
            ("JAX_XHOST_TIMEOUT", "-3"),
            ("JAX_XHOST_LOG", "loud"),
            ("JAX_XHOST_STRIPES", "17"),
        ]:
            with mock.patch.dict(os.environ, {name: value}):
                with pytest.raises(ValueError, match=f"(?i){value}") as caught:
                    jax_xhost.transfer(src, dst)
                caught.match(f"(?i){name.removeprefix('JAX_XHOST_')}")
                assert not dst.is_deleted()
            jax_xhost.shutdown()

        for name, value in [
            ("transport", "nccl"),
            ("transport", "pigeon"),
            ("timeout", -3),
            ("timeout", math.nan),
        ]:
            with pytest.raises(ValueError, match=f"(?i){name}.*{value}"):
                jax_xhost.configure(**{name: value})
        assert_equal(jax_xhost.transfer(src, dst), VALUES)
