"""Two hosts with firewalls, NAT or only IPv6 between them. One way through is enough."""

import itertools
import logging
import re
import shutil
import time

import pytest

import jax_xhost
from harness import MIB, assert_equal, captured_logs, eventually, over, pattern
from harness.member import SECRET
from harness.network import TwoHosts
from harness.publishing import blank, publish, whole

LISTENER, PORTS = 7000, "7001-7002"
PRIVATE = "203.0.113.7"
STRIPED = {"JAX_XHOST_STRIPES": "2"}


@pytest.fixture
def hosts():
    if not shutil.which("nft"):
        pytest.skip("needs nftables")
    with TwoHosts() as hosts:
        yield hosts


def swap(me, first=0, lead=0.1):
    """Large enough for stripes. Rank `first` starts early, so that its dial is already stuck."""
    values = pattern(MIB + 1, "uint32")
    for sender in first, 1 - first:
        src, dst = me.array(values, sender), me.zeros_like(values, 1 - sender)
        me.barrier()
        time.sleep(lead * (me.rank != first and sender == first))
        # Sooner than a stuck dial ends by itself.
        result = me.transfer(src, dst, timeout=lead + 5)
        if me.rank != sender:
            assert_equal(result, values)
    assert list(jax_xhost.stats()["transports"].values()) == ["tcp"]


def connect(me, listen_on="0.0.0.0", dial=None):
    """Links the ranks, if they are separate jobs. Returns the listener's address."""
    if not me.route.link:
        return None
    if me.job == 0:
        with jax_xhost.listen(f"{listen_on}:{LISTENER}", secret=SECRET) as listener:
            me.gather(listener.address)
            me.link = listener.accept()
            return listener.address
    address = me.gather()[0]
    me.link = jax_xhost.connect(dial or address, secret=SECRET)
    return address


def afresh(me, route, body, settings):
    me.route = route
    defaults = {"ports": "", "advertise": "", "interface": "", "encrypt": False, "timeout": 30}
    jax_xhost.configure(**defaults | {name: values[me.rank] for name, values in settings.items()})
    body(me)
    me.barrier()
    jax_xhost.shutdown()


def works(first=0, lead=0.1):
    def body(me):
        connect(me)
        swap(me, first, lead)

    return body


@over("tcp", "link-tcp")
def test_through_firewalls(route, hosts, spawn):
    group = spawn(route, **hosts.placement(), env=STRIPED)
    group.call(lambda me: None)  # JAX's own connection is made.

    def run(body, **settings):
        group.call(afresh, route, body, settings)

    for closed in 0, 1:
        hosts.rules(1 - closed)
        for verdict, encrypt in ("drop", False), ("drop", True), ("reject", False):
            hosts.firewall(closed, LISTENER, verdict)
            run(works(first=1 - closed), encrypt=[encrypt] * 2)

    for host in 0, 1:
        hosts.firewall(host, f"{LISTENER}, {PORTS}")

    def with_stripes(me):
        with captured_logs(logging.DEBUG) as logs:
            works()(me)
            eventually(lambda: sum("added a stripe" in text for text in logs) == 4)

    run(with_stripes, ports=[PORTS] * 2)

    hosts.firewall(1, verdict="reject")

    def neither_can_dial(me):
        connect(me)
        theirs, ours = (f"{hosts.addresses[rank]}:7100" for rank in (1 - me.rank, me.rank))
        obstacle = f"{theirs}: {['a firewall refuses it', 'no answer'][me.rank]}.*{ours}"
        tags = map(str, itertools.count())

        def explanation():
            """None for a timeout that comes before the peer has an address to dial."""
            with pytest.raises(jax_xhost.TransferTimeout) as caught:
                me.move(pattern(8), tag=next(tags), timeout=0.5).wait()
            return re.search(obstacle, str(caught.value)) and caught

        eventually(explanation).match("JAX_XHOST_PORTS.*JAX_XHOST_INTERFACE.*JAX_XHOST_ADVERTISE")

    run(neither_can_dial, ports=[7100] * 2)


@over("link-tcp")
def test_a_publisher_through_firewalls(route, hosts, spawn):
    group = spawn(route, **hosts.placement())

    def fetches(me):
        address = f"{hosts.addresses[0]}:{LISTENER}"
        if me.job == 0:
            with jax_xhost.Publisher(address, secret=SECRET) as publisher:
                publish(me, publisher, 1)
                return me.barrier()
        with jax_xhost.Subscriber(address, secret=SECRET, relay=True) as subscriber:
            whole(subscriber.fetch(blank(me), timeout=20))
            assert list(jax_xhost.stats()["transports"].values()) == ["tcp"]
            return me.barrier()

    for closed in 0, 1:
        hosts.rules(1 - closed)
        hosts.firewall(closed, LISTENER, "drop")
        group.call(afresh, route, fetches, {"encrypt": [closed == 0, False]})
    for host in 0, 1:
        hosts.firewall(host, f"{LISTENER}, {PORTS}")
    group.call(afresh, route, fetches, {"ports": [PORTS] * 2})


@over("link-tcp")
def test_a_link_through_nat_and_over_ipv6_alone(route, hosts, spawn):
    group = spawn(route, **hosts.placement(), env=STRIPED)
    public, _ = hosts.addresses

    def run(body, **settings):
        group.call(afresh, route, body, settings)

    # The connecting job has a private address, which on the other host means that host itself.
    for host in 0, 1:
        hosts.ip(host, f"address add {PRIVATE}/32 dev lo")
    hosts.ip(1, f"route add {public}/32 dev {hosts.interface} src {PRIVATE}")
    hosts.rules(1, postrouting=f"oifname {hosts.interface} masquerade")

    def late_sampler(me):
        connect(me, public)
        assert me.rank or me.link.peer.startswith(PRIVATE)
        swap(me, lead=3.5)  # After so long, refusals are taken for the end of a process.

    run(late_sampler)

    # Now the listening job is private too, and has some ports forwarded.
    hosts.rules(0, prerouting=f"tcp dport {{ {LISTENER}, {PORTS} }} dnat ip to {PRIVATE}")

    def forwarded(me):
        assert connect(me, PRIVATE) == f"{public}:{LISTENER}"
        swap(me)

    run(forwarded, ports=[PORTS, ""], interface=[PRIVATE, ""], advertise=[public, ""])

    for host in 0, 1:
        hosts.rules(host)
        hosts.ip(host, "-4 address flush scope global")
        hosts.ip(host, f"address add 2001:db8::{host + 1}/64 dev {hosts.interface} nodad")

    for everywhere in "[::]", "":

        def ipv6(me, everywhere=everywhere):
            assert connect(me, everywhere) == f"[2001:db8::1]:{LISTENER}"
            swap(me)

        run(ipv6)


@over("link-tcp")
def test_a_sampler_on_the_trainers_first_host_connects_through_loopback(route, hosts, spawn):
    def body(me):
        me.route = route
        values = pattern(8)
        for everywhere in "0.0.0.0", "[::]":
            address = connect(me, everywhere, dial=f"127.0.0.1:{LISTENER}")
            assert address == f"{hosts.addresses[0]}:{LISTENER}"
            for sender, receiver in (1, 2), (2, 1):
                result = me.transfer(me.array(values, sender), me.zeros_like(values, receiver))
                if me.rank == receiver:
                    assert_equal(result, values)
            if me.rank == 2:
                assert sorted(jax_xhost.stats()["transports"].values()) == ["shm", "tcp"]
            me.barrier()
            me.link.close()

    spawn(route, jobs=[2, 1], **hosts.placement([0, 1, 0])).call(body)
