"""What has failed or been dropped keeps no memory, descriptor or thread."""

import gc
import pickle

import jax
import numpy as np
import pytest

import jax_xhost
from harness import MIB, assert_equal, eventually, over, own_threads, pattern, resources

pytestmark = over("shm")
VALUES = pattern(MIB // 4)


def live_bytes():
    gc.collect()
    return sum(x.nbytes for x in jax.live_arrays() if x.sharding.addressable_devices)


@over("shm", "link")
def test_an_error_pickles_to_its_type_and_text_without_its_destinations(pair):
    @pair.run
    def _(me):
        values = VALUES[me.rank :]
        with pytest.raises(jax_xhost.MismatchError) as caught:
            me.move(values).wait()
        error, pickled = caught.value, pickle.dumps(caught.value)
        copy = pickle.loads(pickled)
        assert (type(copy), str(copy), copy.peer) == (type(error), str(error), error.peer)
        assert len(pickled) < 4096 and copy.dsts is None
        if me.rank == 1:
            assert_equal(error.dsts, np.zeros_like(values))


@over("shm", "link")
@pytest.mark.parametrize("polled", [True, False], ids=["polled", "never looked at"])
def test_receives_that_timed_out_and_were_dropped_give_up_their_destinations(pair, polled):
    @pair.run
    def _(me):
        me.greet()
        if me.rank == 1:
            before = live_bytes()
            transfers = [me.move(VALUES, tag=str(n), timeout=0.01) for n in range(100)]
            if polled:
                eventually(lambda: all(transfer.done() for transfer in transfers))
            eventually(lambda: not jax_xhost.stats()["pending"])
            transfers.clear()
            kept = 0 if polled else 4  # A few stay for the errors that synchronize() raises.
            eventually(lambda: live_bytes() - before <= kept * MIB, timeout=10)
            handed_back = 0
            for _ in range(100):
                with pytest.raises(jax_xhost.TransferTimeout) as caught:
                    jax_xhost.synchronize()
                handed_back += caught.value.dsts is not None
            assert handed_back == kept
        me.barrier()


@pytest.mark.slow
def test_memory_stops_rising_however_many_shapes_are_sent(route, spawn):
    def body(me):
        def send(lengths):
            for length in lengths:
                values = np.ones(length, np.int32)
                jax_xhost.transfer(me.array(values, 0), me.zeros_like(values, (0, 1)))
            return resources().memory

        full = send(range(1, 401))
        return send(range(401, 1201)) - full

    [rise] = spawn(route, 1, 2).run(body, deadline=900)
    assert rise < 40 * MIB


@over("link")
def test_a_dropped_link_closes_once_its_transfers_have_ended(pair):
    @pair.run
    def _(me):
        me.link.close()
        eventually(lambda: not own_threads())  # The kernel lists a joined thread a bit longer.
        before = resources()
        me.open_link()
        if me.rank == 1:
            me.hear("dropped")
        transfer = me.move(VALUES)
        me.link = None
        gc.collect()
        if me.rank == 0:
            me.tell("dropped")
        transfer.wait()
        if me.rank == 1:
            assert_equal(transfer.result(), VALUES)
        eventually(lambda: own_threads() == before.threads, timeout=10)
        assert resources().descriptors == before.descriptors
