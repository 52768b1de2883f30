"""What somebody between the two ends can see and do. All traffic passes a relay on loopback."""

import contextlib
import types

import numpy as np
import pytest

import jax_xhost
from harness import MIB, assert_equal, eventually, in_background, over, pattern
from harness.member import SECRET
from harness.network import Relay, free_ports

pytestmark = over("encrypted", "link-encrypted")

TAG, PATH = "a-tag-to-hide", "a_path_to_hide"
PAYLOAD = np.frombuffer(b"weights to hide!" * (MIB // 4), np.uint32)  # Large enough for stripes.


@contextlib.contextmanager
def relayed(me, encrypt=(True, True), alter=lambda data: data):
    """Rank 1 hosts the relays. Nobody can dial rank 0, so it is the client of every connection."""
    jax_xhost.shutdown()
    port = me.gather(free_ports(1)[0])[1]
    jax_xhost.configure(
        encrypt=encrypt[me.rank],
        ports=["", port][me.rank],
        advertise=["127.0.0.3", "127.0.0.2"][me.rank],
    )
    relays = types.SimpleNamespace(data=None, set_up=None)
    with contextlib.ExitStack() as stack:
        if me.rank == 1:
            relays.data = stack.enter_context(
                Relay(f"127.0.0.1:{port}", alter, f"127.0.0.2:{port}")
            )
        if me.route.link:
            set_up = me.gather(f"127.0.0.1:{free_ports(1)[0]}")[0]
            if me.rank == 0:
                with jax_xhost.listen(set_up, secret=SECRET) as listener:
                    me.barrier()
                    me.link = listener.accept()
            else:
                me.barrier()
                relays.set_up = stack.enter_context(Relay(set_up))
                me.link = jax_xhost.connect(relays.set_up.address, secret=SECRET)
            assert me.link._session.encrypted == any(encrypt)
        me.barrier()
        yield relays
        me.barrier()
    with contextlib.suppress(jax_xhost.TransferError):
        jax_xhost.shutdown()
    jax_xhost.configure(encrypt=True, ports="", advertise="")


def move(me, relays, striped):
    """A first large transfer asks for the stripes, and a second one uses them."""
    result = me.move({PATH: PAYLOAD}, tag=TAG).result()
    if me.rank == 1:
        assert_equal(result, {PATH: PAYLOAD})
        if striped:
            eventually(lambda: relays.data.connections == 3)
    me.greet()


@pytest.mark.parametrize("encrypt", [(True, False), (False, True), (False, False)], ids=str)
def test_a_relay_sees_nothing_if_either_end_asks(pair, route, encrypt):
    @pair.run
    def _(me):
        with relayed(me, encrypt) as relays:
            for _ in range(2):
                move(me, relays, route.stripes)
            # Inside a job, paths travel only to explain a difference.
            with pytest.raises(jax_xhost.MismatchError):
                me.transfer(me.array({PATH: pattern(3)}, 0), me.zeros_like({PATH: pattern(4)}, 1))
        if me.rank == 1:
            seen = relays.data.from_client + relays.data.from_server
            assert len(seen) > 2 * PAYLOAD.nbytes
            for text in b"weights to hide!", TAG.encode(), PATH.encode(), b"JAXXHOST":
                assert (text in seen) != any(encrypt), text
            if route.link:
                for seen in relays.set_up.from_client, relays.set_up.from_server:
                    assert (b" tcp " in seen) != any(encrypt), "the cards"


@pytest.mark.parametrize("after", [MIB, PAYLOAD.nbytes - 100], ids=["early", "last"])
@pytest.mark.parametrize("warm", [False, True], ids=["first-transfer", "later-transfer"])
def test_a_flipped_byte_is_an_error(pair, route, warm, after):
    @pair.run
    def _(me):
        left = None

        def flip(data):
            nonlocal left
            if left is None:
                return data
            data = bytearray(data)
            if left < len(data):
                data[left] ^= 1
            left = left - len(data) if left >= len(data) else None
            return data

        with relayed(me, alter=flip) as relays:
            move(me, relays, route.stripes) if warm else me.greet()
            left = after
            me.barrier()
            with pytest.raises(jax_xhost.TransferError) as caught:
                me.move(PAYLOAD, timeout=30).wait()
            if me.rank == 1:
                caught.match("altered on the way")
                got = np.asarray(caught.value.dsts).view(np.uint8)
                assert ((got == 0) | (got == PAYLOAD.view(np.uint8))).all()


def accept_nobody(me):
    """Calls `accept` in rounds, until the other job gathers a true value at the end of one."""
    with jax_xhost.listen("127.0.0.1:0", secret=SECRET) as listener:
        me.gather(listener.address)
        enough = False
        while not enough:
            with pytest.raises(jax_xhost.TransferTimeout):
                listener.accept(timeout=0.3)
            enough = me.gather()[1]
        me.barrier()  # A relay may still be dialling.


@over("link-encrypted")
def test_a_relay_cannot_turn_encryption_off(pair):
    @pair.run
    def _(me):
        jax_xhost.configure(encrypt=me.job == 1)
        if me.job == 0:
            accept_nobody(me)
        else:

            def was_altered():
                with pytest.raises(jax_xhost.TransferTimeout):
                    jax_xhost.connect(relay.address, secret=SECRET, timeout=0.3)
                return me.gather(b"true, " in relay.from_client)[1]

            with Relay(me.gather()[0], lambda data: data.replace(b"true, ", b"false,")) as relay:
                eventually(was_altered)
            me.barrier()
        jax_xhost.configure(encrypt=True)


@pytest.mark.parametrize("rdma", [0, 1])
def test_a_peer_on_rdma_is_refused(pair, route, rdma):
    @pair.run
    def _(me):
        if me.rank == rdma:
            jax_xhost.configure(transport="rdma", encrypt=False)
        if not route.link:
            with pytest.raises(jax_xhost.PeerError, match=r"rdma.*cannot be encrypted"):
                me.move(pattern(8)).wait()
        elif me.job == 0:
            accept_nobody(me)
        else:
            connecting = in_background(jax_xhost.connect, me.gather()[0], secret=SECRET)
            eventually(lambda: me.gather(connecting.done())[1])
            me.barrier()
            with pytest.raises(ValueError, match=r"rdma.*cannot be encrypted"):
                connecting.result()
        me.barrier()
        jax_xhost.shutdown()
        jax_xhost.configure(transport="tcp", encrypt=True)
