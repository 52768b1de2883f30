"""On a GPU, a program's first run waits for every kernel, and holds up all CUDA calls meanwhile."""

import pathlib
import sys
from unittest import mock

import pytest

import jax_xhost
import sim
from harness import KIB, assert_equal, eventually, in_background, pattern

EXAMPLES = pathlib.Path(__file__).parents[1] / "examples"
DEADLINE = 30


def start_loading():
    """Returns once the library's own thread is stuck behind the load."""
    blocked = sim.counter("blocked_calls")
    loading = in_background(sim.load_kernel)
    eventually(lambda: sim.counter("blocked_calls") > blocked or loading.done())
    return loading


@pytest.mark.parametrize("stuck", [0, 1], ids=["sender", "receiver"])
def test_a_deadline_ends_a_deadlock_inside_cuda(nccl_pair, stuck):
    def body(me):
        me.greet()
        if me.rank == stuck:
            with pytest.raises(jax_xhost.TransferTimeout):
                transfer = me.move(pattern(KIB), timeout=0.3)
                sim.load_kernel()
                transfer.wait()
        me.barrier()
        jax_xhost.shutdown()
        assert sim.leaks() == {}

    nccl_pair.run(body, deadline=DEADLINE)


def test_a_peer_that_leaves_ends_a_deadlock_inside_cuda(nccl_pair):
    def body(me):
        me.greet()
        if me.rank == 1:
            sim.silence_peers()
            transfer = me.move(pattern(KIB))
            loading = start_loading()
        me.barrier()
        if me.rank == 1:
            with pytest.raises(jax_xhost.PeerError):
                transfer.wait()
            loading.result()
        jax_xhost.shutdown()

    nccl_pair.run(body, deadline=DEADLINE)


def test_a_transfer_that_ends_meanwhile_does_not_block_the_deadlines(nccl_pair):
    # The engine drops that transfer's events when the peer acknowledges it.
    def body(me):
        me.greet()
        values = pattern(8)
        if me.rank == 0:
            sim.send_eagerly()
            sent = me.move(values)
            eventually(lambda: sent.progress() == (values.nbytes, values.nbytes))
            unmatched = me.move(values, 1, 0, timeout=2)
            loading = start_loading()
        me.barrier()
        if me.rank == 1:
            assert_equal(me.move(values).result(), values)
        else:
            loading.result()
            sent.wait()
            with pytest.raises(jax_xhost.TransferTimeout):
                unmatched.wait()
        me.barrier()

    nccl_pair.run(body, deadline=DEADLINE)


def test_the_pipeline_example_runs_its_programs_before_it_posts_receives(nccl_pair):
    @nccl_pair.run
    def _(me):
        with mock.patch.object(sys, "path", [*sys.path, str(EXAMPLES)]):
            import pipeline

        loads = sim.counter("kernel_loads")
        with mock.patch.multiple(pipeline, LAYERS=0, STEPS=2, MICROBATCHES=3), sim.lazy_loading():
            losses = pipeline.train(me.rank, 2)
        assert sim.counter("kernel_loads") > loads
        assert me.rank == 0 or losses[1] < losses[0]
