"""configure(), the environment that it overrides, and the choice of transport and interface."""

import logging
import math
import os
from unittest import mock

import pytest

import jax_xhost
from harness import assert_equal, captured_logs, over, pattern, stopwatch
from harness.network import answer_to, free_ports, needs_ipv6
from jax_xhost._base import _settings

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
        for change in {"transport": "tcp"}, {"encrypt": True}, {"ports": 1}, {"advertise": "a"}:
            with pytest.raises((RuntimeError, ValueError), match="shutdown"):
                jax_xhost.configure(**change)
        jax_xhost.configure(timeout=50)
        me.greet()


@over("tcp")
def test_fixed_ports_are_shared_out_used_again_at_once_and_can_run_out(pair):
    ports = free_ports(2)

    @pair.run
    def _(me):
        jax_xhost.configure(ports=ports, advertise="localhost")
        for _ in range(2):
            me.greet()
            port = int(jax_xhost.stats()["listen_address"].rsplit(":", 1)[1])
            assert sorted(me.gather(port).values()) == sorted(ports)
            answer_to(f"127.0.0.1:{port}", b"?")  # Whoever hangs up first is left in TIME_WAIT.
            jax_xhost.shutdown()
            me.barrier()

        jax_xhost.configure(ports=ports[0])
        if me.rank == 0:
            me.move(VALUES, 0, 0).wait()
        me.barrier()
        if me.rank == 1:
            with pytest.raises(RuntimeError, match=r"already in use; JAX_XHOST_PORTS lists 1"):
                me.move(VALUES, 1, 1)
        me.barrier()
        jax_xhost.shutdown()
        jax_xhost.configure(ports="", advertise="")


@pytest.fixture
def read(monkeypatch):
    """Returns a function that gives the settings under some more variables."""

    def read(**variables):
        with mock.patch.dict(os.environ, variables):
            _settings.current.cache_clear()
            return _settings.current()

    monkeypatch.setattr(_settings, "_configured", {})
    yield read
    _settings.current.cache_clear()


@pytest.mark.parametrize(
    ("field", "forms", "value", "wrong"),
    [
        ("encrypt", ["1", " TRUE ", "Yes", "on", True, 1], True, ["2", "tls", 1.5]),
        ("encrypt", ["0", "False", "no", "OFF", False], False, []),
        (
            "ports",
            ["7001-7003", " 7001 - 7002, 7003,", "7001 7002 7003 7001", range(7001, 7004)],
            (7001, 7002, 7003),
            ["0", "65536", "7001-", "-7001", "7001-7002-7003", "http", True, [7001.5]],
        ),
        ("advertise", [" Trainer-0.example "], "trainer-0.example", ["a b", "a:1", "tcp://a"]),
        ("advertise", ["[FD00::1]", "fd00::1"], "fd00::1", ["[::1]:1", "::", "0.0.0.0", "1.2.3"]),
    ],
)
def test_network_settings_take_what_people_type(read, field, forms, value, wrong):
    for form in forms:
        assert _settings.parse(**{field: form}) == {field: value}
        if isinstance(form, str):
            assert getattr(read(**{f"JAX_XHOST_{field.upper()}": form}), field) == value
    for form in wrong:
        with pytest.raises(ValueError, match=f"{field} is .*; use"):
            jax_xhost.configure(**{field: form})


def test_rdma_cannot_be_encrypted(read):
    with pytest.raises(ValueError, match=r"rdma.*encrypted"):
        read(JAX_XHOST_TRANSPORT="rdma", JAX_XHOST_ENCRYPT="1")
    jax_xhost.configure(encrypt=True)
    with pytest.raises(ValueError, match=r"rdma.*encrypted"):
        jax_xhost.configure(transport="rdma")
    assert read().transport == "auto"


def test_an_unknown_variable_gets_one_warning_that_names_the_nearest(read):
    wrong = {"JAX_XHOST_ENCRYPTION": "ENCRYPT", "JAX_XHOST_PORT": "PORTS", "jax_xhost_log": "LOG"}
    wrong["JAX_XHOST_NCCL_MAX_CTA"] = "NCCL_MAX_CTAS"
    fine = ["TEST_SEED", "NCCL_MAX_CTAS", "PJRT_PLUGIN", "BENCH_SECRET"]
    variables = dict.fromkeys([*wrong, *(f"JAX_XHOST_{name}" for name in fine)], "private")
    with captured_logs() as logs:
        for _ in range(2):
            assert not read(**variables, JAX_XHOST_STRIPES="2").encrypt
    for (name, nearest), message in zip(wrong.items(), logs, strict=True):
        assert f"'{name}'" in message and message.endswith(f"JAX_XHOST_{nearest}?")
        assert "private" not in message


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
            ("JAX_XHOST_ENCRYPT", "maybe"),
            ("JAX_XHOST_PORTS", "7016-7001"),
            ("JAX_XHOST_ADVERTISE", "host:7001"),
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
