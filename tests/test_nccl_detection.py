"""The simulator notices when the production path is disturbed, so its silence means something."""

import gc

import pytest

import jax_xhost
import sim
from harness import KIB, assert_equal, eventually, pattern


def seen(text):
    return [violation for violation in sim.violations() if text in violation]


@pytest.mark.parametrize(
    ("rank", "nth", "what"),
    [
        (0, 1, "ncclSend is not ordered after the array's producer"),
        (1, 1, "ncclRecv is not ordered after the array's producer"),
        (1, 2, "the compute stream is not ordered after the writes"),
    ],
    ids=["source", "destination", "hand-back"],
)
def test_a_dropped_stream_wait(nccl_pair, rank, nth, what):
    @nccl_pair.run
    def _(me):
        me.greet()
        values = pattern(KIB)
        src, dst = me.array(values, 0), me.zeros_like(values, 1)
        if me.rank == rank:
            sim.drop("cuStreamWaitEvent", nth)
            sim.pause()  # Or the product could see the work end, and need no wait.
        transfer = me.start(src, dst)
        if "compute" in what:
            transfer.result()
        sim.resume()
        transfer.wait()
        assert bool(seen(what)) == (me.rank == rank)


def test_an_early_release(nccl_pair):
    @nccl_pair.run
    def _(me):
        me.greet()
        values = pattern(KIB)
        src, dst = me.array(values, 0), me.zeros_like(values, 1)
        if me.rank == 0:
            transfer = me.start(src, dst)
            assert sim.violations() == []
            from sim.seam import Loan

            (loan,) = (held for held in gc.get_objects() if type(held) is Loan)
            loan.end()
            assert seen("early release")
        me.barrier()
        (transfer if me.rank == 0 else me.start(src, dst)).wait()


def test_a_swapped_launch_order_of_equal_sizes_swaps_the_values(nccl_pair):
    @nccl_pair.run
    def _(me):
        me.greet()
        values = [pattern(KIB, seed=1), pattern(KIB, seed=2)]
        sim.reverse_groups(me.rank == 0)
        result = me.transfer(me.array(values, 0), me.zeros_like(values, 1))
        if me.rank == 1:
            assert_equal(result, values[::-1])


def test_a_swapped_launch_order_of_unequal_sizes_ends_in_an_error(nccl_pair):
    @nccl_pair.run
    def _(me):
        me.greet()
        before = sim.counter("size_mismatches")
        sim.reverse_groups(me.rank == 0)
        with pytest.raises(jax_xhost.TransferError):
            me.move([pattern(KIB), pattern(2 * KIB)], timeout=20).wait()
        if me.rank == 1:
            eventually(lambda: sim.counter("size_mismatches") == before + 1)
