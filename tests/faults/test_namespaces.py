"""Two hosts, as far as the network can tell: a real interface, a slow wire, and a cut one."""

import pytest

import jax_xhost
from harness import MIB, assert_equal, eventually, over, pattern, pointers, stopwatch
from harness.network import TwoHosts

TIMEOUT = 2.5


@pytest.fixture
def hosts():
    with TwoHosts() as hosts:
        yield hosts


def finds_its_way(me, hosts):
    # Nothing is set: shared memory is out of reach, and the route gives the interface.
    jax_xhost.configure(transport="rdma" if me.route.transport == "rdma" else "auto")
    values = pattern(3 * MIB)
    for sender in 0, 1:
        dst = me.zeros_like(values, 1 - sender)
        before = pointers(dst)
        result = me.transfer(me.array(values, sender), dst)
        if me.rank != sender:
            assert_equal(result, values)
            assert pointers(result) == before
    stats = jax_xhost.stats()
    assert list(stats["transports"].values()) == [me.route.transport]
    if not me.link:
        assert stats["listen_address"].startswith(f"{hosts.addresses[me.rank]}:")


def slow_but_moving(me, hosts):
    large, small = pattern(2 * MIB), pattern(8)
    sides = [(me.array(values, 0), me.zeros_like(values, 1)) for values in (large, small)]
    me.move(large).wait()
    me.move(small).wait()
    if me.rank == 0:
        hosts.limit_rate("24mbit")
    me.barrier()
    # The large one takes 2.8 s, and the small one waits behind it through no fault of the peer's.
    elapsed = stopwatch()
    transfers = [me.start(src, dst, timeout=TIMEOUT) for src, dst in sides]
    jax_xhost.synchronize()
    assert elapsed() > TIMEOUT
    if me.rank == 1:
        assert_equal([transfer.result() for transfer in transfers], [large, small])


def cut_in_mid_payload(me, hosts):
    me.greet()
    values = pattern(2 * MIB)
    src, dst = me.array(values, 0), me.zeros_like(values, 1)
    before = pointers(dst)
    me.barrier()
    elapsed = stopwatch()
    transfer = me.start(src, dst, timeout=TIMEOUT)
    if me.rank == 1:
        eventually(lambda: transfer.progress()[0])
        hosts.cut()
    with pytest.raises(jax_xhost.TransferTimeout) as caught:
        transfer.wait()
    assert TIMEOUT <= elapsed() < 20
    if me.rank == 1:
        assert 0 < transfer.progress()[0] < values.nbytes
        assert pointers(caught.value.dsts) == before


@over("tcp", "link-tcp")
def test_across_a_wire_that_is_fast_then_slow_then_cut(route, hosts, spawn):
    group = spawn(route, **hosts.placement())
    for stage in finds_its_way, slow_but_moving, cut_in_mid_payload:
        group.run(stage, hosts)
