"""A cancelled request is routine: both ends can tell it from a failure, and it leaves little."""

import logging

import jax
import pytest

import jax_xhost
from harness import MIB, captured_logs, eventually, over, pattern, resources

VALUES = pattern(8)


@pytest.mark.parametrize("cancelling", [0, 1], ids=["sender", "receiver"])
def test_both_ends_know_a_cancellation_and_log_it_at_debug_level_only(pair, cancelling):
    @pair.run
    def _(me):
        me.greet(tag="first contact")
        with captured_logs(logging.INFO) as logs:
            if me.rank == cancelling:
                transfer = me.move(VALUES, tag="request")
                assert transfer.cancel() is not None
            me.barrier()
            with pytest.raises(jax_xhost.TransferError) as caught:
                if me.rank != cancelling:
                    transfer = me.move(VALUES, tag="request")
                    eventually(transfer.done)  # Nobody is waiting when it fails.
                transfer.wait()
            assert caught.value.cancelled is True
            assert isinstance(caught.value, jax_xhost.PeerError) == (me.rank != cancelling)
            with pytest.raises(jax_xhost.TransferError) as caught:
                me.move(VALUES, tag="request").wait()
            assert caught.value.cancelled is True
        assert logs == []
        me.barrier()


@over("shm", "link")
def test_other_errors_are_not_cancellations(pair):
    @pair.run
    def _(me):
        with pytest.raises(jax_xhost.MismatchError) as caught:
            me.move(VALUES.view(("int32", "uint32")[me.rank]), tag="unlike").wait()
        assert caught.value.cancelled is False
        if me.rank == 1:
            with pytest.raises(jax_xhost.TransferTimeout) as caught:
                me.move(VALUES, tag="late", timeout=0.01).wait()
        me.barrier()
        if me.rank == 0:
            with pytest.raises(jax_xhost.PeerError) as caught:
                me.move(VALUES, tag="late").wait()
        assert caught.value.cancelled is False
        me.barrier()


@pytest.mark.slow
@over("shm", "link")
def test_50_000_cancelled_tags_take_little_memory_and_stay_cancelled(pair):
    @pair.run
    def _(me):
        src, dst = me.array(VALUES, 0), me.zeros_like(VALUES, 1)
        if me.rank == 1 and not me.link:
            src = jax.ShapeDtypeStruct(src.shape, src.dtype, sharding=src.sharding)

        def abandon(requests):
            nonlocal dst
            for request in requests if me.rank == 1 else ():
                dst = me.start(src, dst, tag=f"request {request:036}").cancel()
            me.greet(tag="all has been said")
            return resources().memory

        before, after = abandon(range(1000)), abandon(range(1000, 51_000))
        assert after - before < 4 * MIB
        with pytest.raises(jax_xhost.TransferError) as caught:
            me.transfer(src, dst, tag=f"request {0:036}")
        assert caught.value.cancelled
        me.barrier()
