"""Stops rank 1 in the middle of a fetch from rank 0, however fast the bytes would move.

The version must be one leaf that is larger than a connection's buffers.
"""

import threading
from unittest import mock

import jax_xhost
from harness import eventually
from jax_xhost._runtime import _session
from jax_xhost._runtime._call_transfer import turn_of
from jax_xhost._runtime._late_binding import LateBinding


def stop_in_mid_fetch(me, publish):
    """For rank 0. It calls `publish`, and sends no byte of that version until rank 1 is stopped."""
    stopped, bind = threading.Event(), LateBinding.bind_if_possible
    with mock.patch.object(LateBinding, "bind_if_possible", lambda x: stopped.is_set() and bind(x)):
        publish()
        me.hear("ready for bytes")
        me.stop(1)
        stopped.set()

    def has_moved():
        for session in _session.background:
            for turn in session.pending.copy().values():
                turn.advance()
        return any(each["moved"] for each in jax_xhost.stats()["pending"])

    eventually(has_moved)


def offer_to_be_stopped(me, fetch):
    """For rank 1. Returns the fetch."""
    eventually(lambda: any(turn_of(each).event.bound for each in fetch._local.transfers))
    me.tell("ready for bytes")
    return fetch
