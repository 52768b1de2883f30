"""When the two ends disagree both are told, nothing is written, and no later call is shifted."""

import jax
import numpy as np
import pytest

import jax_xhost
from harness import (
    EVERY,
    IN_JOB,
    MIB,
    assert_equal,
    captured_logs,
    eventually,
    over,
    pattern,
    pointers,
    stopwatch,
)
from jax_xhost import MismatchError, PeerError, TransferError, TransferTimeout

A, B = pattern((4, 6), seed=1), pattern((4, 6), seed=2)

# name: (the sender's tree, the receiver's, what both must be shown)
DISAGREEMENTS = {
    "path": ({"a": A, "kernel": B}, {"a": A, "weight": B}, ["kernel", "weight"]),
    "extra leaf": ({"a": A, "surplus": B}, {"a": A}, ["surplus"]),
    "missing leaf": ({"a": A}, {"a": A, "surplus": B}, ["surplus"]),
    "shape": ({"a": A, "kernel": B}, {"a": A, "kernel": B.T}, ["kernel", r"4, ?6", r"6, ?4"]),
    "size": ({"kernel": pattern(8)}, {"kernel": pattern(3 * MIB)}, ["kernel", str(3 * MIB)]),
    "dtype": (
        {"a": A, "kernel": B},
        {"a": A, "kernel": B.view(np.float32)},
        ["kernel", "int32", "float32"],
    ),
}


def expect_failure(me, error, src, dst, old, **options):
    """The call must raise `error`, which names the peer and hands back the same memory."""
    before = pointers(dst)
    with pytest.raises(error) as caught:
        me.transfer(src, dst, **options)
    caught.match(r"127\.0\.0\.1" if me.link else f"process {1 - me.rank}")
    if before:
        assert pointers(caught.value.dsts) == before
        assert jax.tree.structure(caught.value.dsts) == jax.tree.structure(dst)
        if me.route.transport != "nccl":
            assert_equal(caught.value.dsts, old)
    return caught


def mismatch(me, **options):
    """Starts a call whose two ends differ in dtype."""
    return me.move(A.view(np.uint32) if me.rank else A, **options)


def test_the_error_types():
    assert issubclass(TransferError, RuntimeError)
    assert all(issubclass(e, TransferError) for e in (MismatchError, PeerError, TransferTimeout))
    assert issubclass(TransferTimeout, TimeoutError)


@over("shm", "nccl", "link")
@pytest.mark.parametrize("case", DISAGREEMENTS)
def test_both_ends_are_shown_both_views(pair, case):
    @pair.run
    def _(me):
        *trees, words = DISAGREEMENTS[case]
        old = jax.tree.map(np.ones_like, trees[me.rank])
        caught = expect_failure(
            me, MismatchError, me.array(trees[me.rank], 0), me.array(old, 1), old
        )
        for word in words:
            caught.match(word)


@over("shm", "nccl")
@pytest.mark.parametrize("side", ["source", "destination"])
@pytest.mark.parametrize("difference", ["spec", "device order"])
def test_the_ends_disagree_on_a_sharding(pair, side, difference):
    @pair.run
    def _(me):
        def sharding(rank, disputed):
            devices, spec = [(rank, 0), (rank, 1)], ["x"]
            if disputed and me.rank == 1:
                spec = [None, "x"] if difference == "spec" else spec
                devices = devices[::-1] if difference == "device order" else devices
            return me.sharding(devices, spec)

        src = me.array({"kernel": A}, sharding(0, side == "source"))
        dst = me.array({"kernel": B}, sharding(1, side == "destination"))
        expect_failure(me, MismatchError, src, dst, {"kernel": B}).match("kernel")


@over("shm", "nccl")
@pytest.mark.parametrize(
    "options",
    [
        ({"accumulate": True}, {}),
        ({"src_index": [0], "dst_index": [0]}, {"src_index": [0], "dst_index": [0], "axis": 1}),
        ({"src_index": [0, 1]}, {"dst_index": [0, 1, 2]}),
        ({"src_index": [0, 1], "dst_index": [0, 1]}, {"src_index": [1, 0], "dst_index": [0, 1]}),
        ({"src_index": [0, 1], "dst_index": [2, 3]}, {"src_index": [0, 1], "dst_index": [3, 2]}),
    ],
    ids=["accumulate", "axis", "count", "src_index", "dst_index"],
)
def test_the_ends_disagree_on_an_option(pair, options):
    @pair.run
    def _(me):
        new, old = pattern((4, 4), seed=1), pattern((4, 4), seed=2)
        src, dst = me.array(new, 0), me.array(old, 1)
        expect_failure(me, MismatchError, src, dst, old, **options[me.rank])


@over(*EVERY)
@pytest.mark.parametrize("refusing", [0, 1], ids=["sender", "receiver"])
@pytest.mark.parametrize("greeted", [False, True], ids=["first-contact", "later"])
def test_a_refusal_reaches_the_peer_and_shifts_nothing(pair, refusing, greeted):
    @pair.run
    def _(me):
        if greeted:
            me.greet()
        src, dst = me.array({"kernel": A}, 0), me.array({"kernel": B}, 1)
        if me.rank == refusing:
            [src, dst][me.rank]["kernel"].delete()
            with pytest.raises(ValueError, match="kernel"):
                me.start(src, dst)
        else:
            elapsed = stopwatch()
            expect_failure(me, PeerError, src, dst, {"kernel": B}).match("(?s)kernel.*deleted")
            assert elapsed() < 20
        with pytest.raises(TransferError):
            me.move({"kernel": A}).wait()


def test_a_retry_after_a_refusal_never_meets_the_refused_calls_partner(pair):
    @pair.run
    def _(me):
        me.greet(tag="t")
        if me.rank == 0:
            src = me.array(A, 0)
            src.delete()
            with pytest.raises(ValueError):
                me.start(src, me.spec(A, 1), tag="t")
            with pytest.raises(TransferError):
                try:
                    retry = me.move(A, tag="t")
                finally:
                    me.tell("retried")
                retry.wait()
        else:
            me.hear("retried")
            expect_failure(me, PeerError, me.spec(A, 0), me.array(B, 1), B, tag="t")


@over("shm", "nccl", "link")
def test_both_ends_refuse_for_their_own_reasons_and_go_on(pair):
    @pair.run
    def _(me):
        sides = me.array(A, 0), me.array(B, 1)
        sides[me.rank].delete()
        with pytest.raises(ValueError):
            me.start(*sides)
        result = me.move(A).result()
        if me.rank == 1:
            assert_equal(result, A)


@pytest.mark.parametrize("tag", [None, "t"])
def test_a_failed_channel_fails_every_call_until_both_start_afresh(pair, tag):
    @pair.run
    def _(me):
        with pytest.raises(MismatchError):
            mismatch(me, tag=tag).wait()
        # One end at a time: neither may need the other's call to learn of it.
        for rank in 0, 1, 0, 1:
            if me.rank == rank:
                dst = me.array(B, 1)
                with pytest.raises(TransferError) as caught:
                    me.transfer(me.array(A, 0), dst, tag=tag)
                assert not isinstance(caught.value, TransferTimeout)
                if me.rank == 1:
                    assert_equal(dst, B)
            me.barrier()

        # An untagged failure may abort the NCCL communicator of its direction.
        others = [(1, tag)] if me.route.transport == "nccl" else [(1, tag), (0, "other")]
        for sender, other_tag in others:
            result = me.move(A, sender, 1 - sender, tag=other_tag).result()
            if me.rank != sender:
                assert_equal(result, A)

        me.start_afresh()
        result = me.move(A, tag=tag).result()
        if me.rank == 1:
            assert_equal(result, A)


@over("shm", "link")
@pytest.mark.parametrize("reporter", ["wait", "synchronize", "shutdown", "next call"])
def test_an_error_that_nobody_waits_for_is_logged_and_then_raised_once(pair, reporter):
    @pair.run
    def _(me):
        with captured_logs() as logs:
            transfer = mismatch(me)
            eventually(lambda: any("uint32" in message for message in logs))
        assert transfer.done()
        dst = me.array(B, 1)
        me.barrier()
        with pytest.raises(MismatchError, match="uint32"):
            {
                "wait": transfer.wait,
                "synchronize": jax_xhost.synchronize,
                "shutdown": jax_xhost.shutdown,
                "next call": lambda: me.start(me.array(A, 0), dst),
            }[reporter]()
        if me.rank == 1:
            assert_equal(dst, B)
        jax_xhost.synchronize()


@over(*IN_JOB)
def test_an_error_after_result_has_returned_has_no_destinations(pair):
    @pair.run
    def _(me):
        me.greet()
        if me.rank == 1:
            me.hear("returned")
        transfer = mismatch(me)
        if me.rank == 0:
            transfer.result()
            me.tell("returned")
        with pytest.raises(MismatchError) as caught:
            transfer.result() if me.rank else transfer.wait()
        assert (caught.value.dsts is None) == (me.rank == 0)


@over(*IN_JOB)
def test_disagreeing_on_who_takes_part_is_a_timeout(trio):
    @trio.run
    def _(me):
        me.greet(0, 2)
        me.greet(0, 1)
        me.barrier()
        if me.rank != 2:
            with pytest.raises(TransferTimeout):
                me.move(A, 0, 1 if me.rank else 2, timeout=0.3).wait()


@over("shm", "link")
def test_a_peers_text_is_escaped_in_errors_and_logs(pair):
    @pair.run
    def _(me):
        name = "plain" if me.rank else "evil\x1b[2J\r\nERROR forged\u202e"
        with captured_logs() as logs:
            transfer = me.move({name: A}, tag="t")
            eventually(lambda: logs)
        with pytest.raises(MismatchError, match="evil") as caught:
            transfer.wait()
        if me.rank == 1:
            for text in str(caught.value), *logs:
                assert not any(raw in text for raw in ("\x1b", "\r", "\nERROR", "\u202e")), text
