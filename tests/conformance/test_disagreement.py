"""Processes that see one call differently get the right values or an error, never stale ones."""

import jax.numpy as jnp
import numpy as np
import pytest

import jax_xhost
from harness import assert_equal, over, uncommitted
from jax_xhost import MismatchError

pytestmark = over("shm", "nccl")


def full(value):
    return np.full(4, value, np.float32)


def sides_as_seen(me, way):
    """Rank 0 sends to rank 1 in the view of one of the two; the other sees no such thing."""
    src, dst = me.array(full(0), 0), me.array(full(-1), 1)
    return {
        "uncommitted source": (jnp.zeros(4), dst),
        "uncommitted destination": (src, uncommitted(full(-1))),
        "source on its own device": (me.array(full(0), me.rank), dst),
        "destination on its own device": (src, me.array(full(-1), me.rank)),
        "source on a third process": (me.array(full(0), 2 * me.rank), dst),
    }[way]


def expect_mismatch(transfer):
    with pytest.raises(MismatchError, match="not making the same call") as caught:
        transfer.wait()
    assert "uncommitted" in str(caught.value) and "same shardings" in str(caught.value)


@pytest.mark.parametrize("earlier_calls", [0, 3])
@pytest.mark.parametrize(
    "way",
    [
        "uncommitted source",
        "uncommitted destination",
        "source on its own device",
        "destination on its own device",
        "source on a third process",
    ],
)
def test_a_turn_that_only_one_end_took_is_not_paired_with_a_later_call(trio, way, earlier_calls):
    @trio.run
    def _(me):
        me.greet(0, 1, tag="first contact")
        me.greet(2, 1, tag="first contact")
        if me.rank == 2:
            me.barrier()
            return

        def start(src, dst):
            return jax_xhost.start_transfer(src, dst, tag="weights")

        for _ in range(earlier_calls):
            start(me.array(full(7), 0), me.array(full(-1), 1)).wait()
        stray = start(*sides_as_seen(me, way))
        if me.rank == ("source" not in way):
            expect_mismatch(stray)
            with pytest.raises(MismatchError):
                start(me.array(full(1), 0), me.array(full(-1), 1))
        else:
            expect_mismatch(start(me.array(full(1), 0), me.array(full(-1), 1)))
            if way == "source on a third process":
                assert stray.cancel() is not None
            else:
                assert_equal(stray.result(), full(0))
        me.barrier()


def test_an_uncommitted_source_is_noticed_in_a_loop_too(pair):
    @pair.run
    def _(me):
        me.greet()
        dst, received = me.array(full(-1), 1), []
        with pytest.raises(MismatchError, match="uncommitted"):
            for src in jnp.zeros(4), *(me.array(full(n), 0) for n in (1, 2, 3)):
                dst = jax_xhost.transfer(src, dst)
                jax_xhost.synchronize()
                received += [float(dst[0])] if me.rank else []
        assert received == ([0] if me.rank else [])


def test_an_uncommitted_side_works_where_the_other_end_names_its_device(pair):
    @pair.run
    def _(me):
        for n in range(3):
            src = me.spec(full(n), 0) if me.rank else uncommitted(full(n))
            dst = uncommitted(full(-1)) if me.rank else me.spec(full(n), 1)
            result = me.transfer(src, dst)
            if me.rank == 1:
                assert_equal(result, full(n))


@pytest.mark.parametrize("everyone_calls", [False, True])
def test_copies_within_a_process_mix_with_transfers_of_the_same_arrays(trio, everyone_calls):
    @trio.run
    def _(me):
        for turn in range(18):
            sender, receiver = divmod(turn % 9, 3)
            if everyone_calls or me.rank in (sender, receiver):
                result = me.transfer(me.array(full(turn), sender), me.array(full(-1), receiver))
            if me.rank == receiver:
                assert_equal(result, full(turn))


@pytest.mark.parametrize("committed", [False, True])
def test_one_process_may_fill_a_destination_itself_between_transfers_into_it(pair, committed):
    @pair.run
    def _(me):
        dst = me.array(full(-1), 1)
        for n in range(3):
            if me.rank == 1:
                dst = me.transfer(me.array(full(9), 1) if committed else uncommitted(full(9)), dst)
                assert_equal(dst, full(9))
            dst = me.transfer(me.array(full(n), 0), dst)
            if me.rank == 1:
                assert_equal(dst, full(n))
