"""A receive or send that spins for a dead peer must end, and leave the GPU usable."""

import dataclasses
import signal

import numpy as np
import pytest

import jax_xhost
from harness import MIB, increment, over, pattern

pytestmark = over("nccl")


@pytest.mark.parametrize("victim", [0, 1], ids=["sender", "receiver"])
def test_killing_the_peer_ends_in_an_error_and_the_process_exits(route, spawn, victim):
    # Two jobs, because within one JAX itself waits for the dead process at exit.
    group = spawn(dataclasses.replace(route, link=True))

    def body(me):
        me.greet()
        if me.rank == victim:
            me.hear("never")
        transfer = me.move(pattern(4 * MIB), timeout=30)
        me.kill(victim)
        with pytest.raises(jax_xhost.PeerError):
            transfer.wait()
        assert int(increment(me.array(np.int32(1), me.rank))) == 2

    statuses = group.run_and_exit(body)
    assert (statuses[victim], statuses[1 - victim]) == (-signal.SIGKILL, 0)
