"""What `Link.close()` does with a receive whose sender has called, before the two have agreed."""

import contextlib
import math
import time
from unittest import mock

import pytest

import jax_xhost
from harness import assert_equal, eventually, over, pattern
from jax_xhost._base import _abi
from jax_xhost._runtime import _session
from jax_xhost._runtime._late_binding import LateBinding
from jax_xhost._runtime._turn import Turn

pytestmark = over("link")
VALUES = pattern(8)


def wait_until_matched(transfer):
    eventually(lambda: transfer._turn.event.wait(_abi.MET, 0) is True)


@contextlib.contextmanager
def slow_to_agree():
    """Yields a function. A send agrees only a moment after it is passed to that, which waits."""
    bind, may_bind = LateBinding.bind_if_possible, []

    def bind_if_allowed(binding):
        if binding._event in may_bind:
            bind(binding)

    def finish(transfer):
        time.sleep(0.2)
        may_bind.append(transfer._turn.event)
        transfer._turn.advance()
        transfer.wait()

    with mock.patch.object(LateBinding, "bind_if_possible", bind_if_allowed):
        yield finish


def close_patiently(link):
    with mock.patch.object(_session, "_AGREEMENT_SECONDS", 60):
        link.close()


@pytest.mark.parametrize("template", [True, False], ids=["into dsts", "without a template"])
def test_a_matched_receive_arrives_though_its_sender_is_slow_to_agree(pair, template):
    @pair.run
    def _(me):
        if me.rank == 0:
            with slow_to_agree() as finish:
                transfer = me.link.send(me.array(VALUES, 0))
                me.hear("closing")
                return finish(transfer)
        transfer = me.link.receive(me.zeros_like(VALUES, 1)) if template else me.link.receive()
        wait_until_matched(transfer)
        me.tell("closing")
        close_patiently(me.link)
        assert_equal(transfer.result(), VALUES)


def test_a_receive_that_is_matched_while_closing_waits_for_an_earlier_one_arrives(pair):
    @pair.run
    def _(me):
        if me.rank == 0:
            with slow_to_agree() as finish:
                early = me.link.send(me.array(VALUES, 0), tag="early")
                me.hear("waiting for the device")
                late = me.link.send(me.array(VALUES, 0))
                me.hear("closing")
                finish(early)
                return finish(late)

        def wait_for_device(turn):
            if turn is early._turn:
                me.tell("waiting for the device")
                wait_until_matched(late)
                me.tell("closing")
            bind_when_free(turn)

        bind_when_free = Turn.bind_when_free
        early = me.link.receive(me.zeros_like(VALUES, 1), tag="early")
        late = me.link.receive(me.zeros_like(VALUES, 1))
        wait_until_matched(early)
        with mock.patch.object(Turn, "bind_when_free", wait_for_device):
            close_patiently(me.link)
        assert_equal(late.result(), VALUES)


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
