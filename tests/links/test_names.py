"""What jobs call each other, and what their errors say."""

import os
import re
import socket

import pytest

import jax_xhost
from harness import eventually, over, pattern
from harness.member import SECRET
from harness.publishing import blank, publish, whole

pytestmark = over("link")


def fail_a_channel(me, link, tag):
    with pytest.raises(jax_xhost.MismatchError) as caught:
        if me.job == 0:
            link.send(me.array(pattern(8), 0), tag=tag).wait()
        else:
            link.receive(me.zeros_like(pattern(9), me.rank), tag=tag).wait()
    return caught.value


def test_an_error_on_a_link_names_its_peer_by_one_address(pair):
    @pair.run
    def _(me):
        with pytest.raises(jax_xhost.TransferTimeout) as caught:
            me.link.receive(0, tag=f"unanswered {me.job}", timeout=0.1).wait()
        assert set(re.findall(r"127\.0\.0\.1:\d+", str(caught.value))) == {me.link.peer}
        assert caught.value.peer == me.link.peer


def test_a_failed_channel_of_a_link_advises_another_tag(pair):
    @pair.run
    def _(me):
        fail_a_channel(me, me.link, "spoilt")
        assert "use another tag" in str(fail_a_channel(me, me.link, "spoilt"))
        me.barrier()


def test_linked_jobs_call_each_other_by_name(trio):
    @trio.run
    def _(me):
        pids = me.gather(os.getpid())
        assert me.link.peer_name == f"{socket.gethostname()}:{pids[2 - 2 * me.job]}"
        if me.job == 0:
            with jax_xhost.listen("127.0.0.1:0", secret=SECRET, name=f"trainer {me.rank}") as end:
                me.gather(end.address)
                link = end.accept()
        else:
            link = jax_xhost.connect(me.gather()[0], secret=SECRET, name="sampler\n")
        with link:
            assert link.peer_name == ["sampler\\n", "trainer 0"][me.job]
            transfer = link.receive(0)
            assert {entry["peer_name"] for entry in jax_xhost.stats()["pending"]} == {
                link.peer_name
            }
            me.barrier()
            link.send(0).wait(), transfer.wait()
            with pytest.raises(jax_xhost.TransferTimeout, match=re.escape(link.peer_name)):
                link.receive(0, tag=f"unanswered {me.job}", timeout=0.1).wait()
            me.barrier()


def test_publishers_and_subscribers_call_each_other_by_name(trio):
    @trio.run
    def _(me):
        if me.job == 0:
            with jax_xhost.Publisher("127.0.0.1:0", secret=SECRET, name="trainer") as publisher:
                publish(me, publisher, 4)
                me.gather(publisher.address)
                [info] = eventually(lambda: [s for s in publisher.subscribers() if s.version])
                address, version = info
                assert (info.name, info.address, version) == ("sampler 7", address, 4)
                assert address.startswith("127.0.0.1:")
                return me.barrier()
        address = me.gather()[0]
        with jax_xhost.Subscriber(address, secret=SECRET, name="sampler 7") as subscriber:
            dsts = whole(subscriber.fetch(blank(me)))
            assert {entry["peer_name"] for entry in jax_xhost.stats()["recent"]} == {"trainer"}
            with pytest.raises(jax_xhost.TransferTimeout, match="from trainer") as caught:
                subscriber.fetch(dsts, at_least=5, timeout=0.1).wait()
            assert caught.value.peer == address
            return me.barrier()


@pytest.mark.parametrize("make", ["listen", "connect", "Publisher", "Subscriber"])
def test_a_wrong_name_is_refused(make):
    for name, kind in (7, TypeError), ("", ValueError), ("x" * 101, ValueError):
        with pytest.raises(kind, match="name must"):
            getattr(jax_xhost, make)("127.0.0.1:1", secret=SECRET, name=name)
