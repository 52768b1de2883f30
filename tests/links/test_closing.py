"""What `Link.close()` does with a receive whose sender has called, before the two have agreed."""

import math
import threading
import time
from unittest import mock

import pytest

import jax_xhost
from harness import assert_equal, eventually, over, pattern
from jax_xhost._base import _abi
from jax_xhost._runtime import _session
from jax_xhost._runtime._late_binding import LateBinding

pytestmark = over("link")
VALUES = pattern(8)


def wait_until_matched(transfer):
    eventually(lambda: transfer._turn.event.wait(_abi.MET, 0) is True)


@pytest.mark.parametrize("template", [True, False], ids=["into dsts", "without a template"])
def test_a_matched_receive_arrives_though_its_sender_is_slow_to_agree(pair, template):
    def send_slowly(me):
        bind, may_bind = LateBinding.bind_if_possible, threading.Event()
        with mock.patch.object(
            LateBinding, "bind_if_possible", lambda self: bind(self) if may_bind.is_set() else None
        ):
            transfer = me.link.send(me.array(VALUES, 0))
            me.hear("closing")
            time.sleep(0.2)
            may_bind.set()
            transfer._turn.advance()
            transfer.wait()

    @pair.run
    def _(me):
        if me.rank == 0:
            return send_slowly(me)
        transfer = me.link.receive(me.zeros_like(VALUES, 1)) if template else me.link.receive()
        wait_until_matched(transfer)
        me.tell("closing")
        me.link.close()
        assert_equal(transfer.result(), VALUES)


def test_closing_does_not_wait_for_a_process_of_its_own_job_that_never_calls(trio):
    @trio.run
    def _(me):
        if me.rank == 1:
            return me.hear("closed")
        transfer = me.move(VALUES, 2, me.sharding([0, 1], ["x"]), timeout=math.inf)
        if me.rank == 0:
            wait_until_matched(transfer)
            with mock.patch.object(_session, "_AGREEMENT_SECONDS", 0.2):
                me.link.close()
            me.tell("closed")
        with pytest.raises(jax_xhost.TransferError, match="closed the link"):
            transfer.wait()
