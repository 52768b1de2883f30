"""The harness itself: a suite that cannot fail would prove nothing."""

import os
import socket
import time

import jax
import numpy as np
import pytest

from harness import assert_equal, compilations, over, pattern
from harness.arrays import place
from harness.network import free_ports


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        (lambda: np.testing.assert_equal(1, 2), "rank 0 raised"),
        (lambda: os._exit(3), "rank 0 died:\nstatus 3"),
        (lambda: time.sleep(60), "rank 0 still running"),
    ],
    ids=["raises", "dies", "hangs"],
)
def test_a_faulty_body_fails_the_test(spawn, fault, report):
    group = spawn("shm", 1)
    group.call(lambda me: None)
    with pytest.raises(pytest.fail.Exception, match=report):
        group.call(lambda me: fault(), deadline=2 if "running" in report else 60)


@over("shm")
def test_ranks_hear_each_other(trio):
    def body(me):
        me.tell(me.rank, 10 * me.rank)
        return me.gather(me.hear((me.rank + 1) % 3))

    assert trio.run(body) == [{0: 10, 1: 20, 2: 0}] * 3


def test_one_wrong_bit_is_seen():
    values = pattern(1000, np.float32)
    array = place(values, jax.sharding.make_single_device_sharding(jax.devices("cpu")[0]))
    assert_equal(array, values)
    values.view(np.uint8)[1234] ^= 1
    with pytest.raises(AssertionError, match="from byte 1234 to byte 1234"):
        assert_equal(array, values)


def test_compilations_are_seen():
    double = jax.jit(lambda x: 2 * x)
    for expected in 1, 0:
        with compilations() as compiled:
            double(np.float32(1))
        assert len(compiled) == expected


def test_a_free_port_is_kept_for_its_server():
    ports = free_ports(1) + free_ports(1)
    for port in ports:
        with socket.socket() as stranger, pytest.raises(OSError, match="already in use"):
            stranger.bind(("127.0.0.1", port))
        socket.create_server(("127.0.0.1", port)).close()
