"""Real publishers and subscribers, one of which sends messages that were changed at random.

JAX_XHOST_TEST_FETCHES sets the number of fetches, and JAX_XHOST_TEST_SEED the changes.
"""

import contextlib
import os
import random

import pytest

import jax_xhost
from harness import captured_logs, over
from harness.member import SECRET
from harness.publishing import blank, meet, publish, whole
from harness.spoiling import spoilt
from jax_xhost._link._wire import Wire
from jax_xhost._publishing._protocol import _codec, _messages

FETCHES = int(os.environ.get("JAX_XHOST_TEST_FETCHES", 24))
SEED = int(os.environ.get("JAX_XHOST_TEST_SEED", 0))
pytestmark = over("link")


@contextlib.contextmanager
def spoiling_messages():
    """Spoils a quarter of what this process tells other jobs. It gives the list of those."""
    dice, send, changed = random.Random(SEED), Wire.send, []

    def send_badly(wire, body):
        with contextlib.suppress(_messages.ProtocolError):  # The handshake's are left alone.
            message = _codec.decode(body, _messages.Message)
            if dice.random() < 0.25:
                changed.append(body := spoilt(message, dice))
        send(wire, body)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Wire, "send", send_badly)
        yield changed


@pytest.mark.parametrize("faulty", [0, 1], ids=["publisher", "subscriber"])
def test_a_peer_that_sends_spoilt_messages_breaks_only_its_own_fetches(trio, faulty):
    def fetch_and_ask(me, address):
        with jax_xhost.Subscriber(address, secret=SECRET, relay=True) as subscriber:
            for index in None, {"a": list(range(8)), "b": slice(None)}:
                with contextlib.suppress(jax_xhost.TransferError):
                    subscriber.fetch(blank(me), index=index, timeout=0.1).wait()
            with contextlib.suppress(jax_xhost.TransferError):
                weights = subscriber.fetch(timeout=0.1).result()
                subscriber.fetch(weights, timeout=0.1).wait()  # It asks only for changes.
            jax_xhost.configure(timeout=0.1)
            with contextlib.suppress(jax_xhost.TransferError):
                subscriber.specs()
            jax_xhost.configure(timeout=30)

    def body(me):
        with meet(me, history=2) as end, captured_logs() as logs:
            address = me.gather(getattr(end, "address", None))[0]
            if me.job == 0:
                publish(me, end, 1)
            else:
                whole(end.fetch(blank(me)))
                end.close()
            me.barrier()
            with spoiling_messages() if me.job == faulty else contextlib.nullcontext([]) as changed:
                for _ in range(me.job * FETCHES // 3):
                    fetch_and_ask(me, address)
                me.barrier()
            me.barrier()
            if me.job == 0:
                publish(me, end, 2)
            else:
                with jax_xhost.Subscriber(address, secret=SECRET) as subscriber:
                    whole(subscriber.fetch(blank(me), at_least=2))
            me.barrier()
            assert not [text for text in logs if "internal error" in text]
            return len(changed)

    assert sum(trio.run(body, deadline=60 + FETCHES)) >= FETCHES // 8
