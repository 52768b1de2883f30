"""Faults in the middle of a streamed conversion."""

import jax
import jax.numpy as jnp
import pytest
from test_deadlines import interrupted

import jax_xhost
from harness import DEFAULT, HOST, MIB, assert_equal, eventually, over, pattern
from jax_xhost import PeerError, TransferError, TransferTimeout

# The last is more than a ring or a socket holds.
VALUES = [pattern(size * MIB // 4, seed=seed) for seed, size in enumerate([1, 1, 1, 1, 48])]


def negate(tree):
    return jax.tree.map(jnp.negative, tree)


def start(me, in_fourth_batch=None, sender=0, receiver=1, **options):
    """A transfer of five batches. The function runs in the sender, inside the fourth's program."""

    def convert(tree):
        results = negate(tree[:3])
        if in_fourth_batch:
            tree[3] = jax.pure_callback(lambda x: (in_fourth_batch(), x)[1], tree[3], tree[3])
        return results + negate(tree[3:])

    src, dst = me.array(VALUES, sender), me.zeros_like(VALUES, receiver)
    return me.start(src, dst, convert=convert, budget=MIB, **options)


def check_aftermath(me, **options):
    """Nothing is pending or unreported, the channel has failed, and no later match has shifted."""
    jax_xhost.synchronize()
    with pytest.raises(TransferError):
        me.move(VALUES, **options).wait()
    me.barrier()
    me.start_afresh()
    transfer = start(me, **options)
    transfer.wait()
    if me.rank == 1:
        assert_equal(transfer.result(), [-v for v in VALUES])


@over(*DEFAULT, "tcp-striped")
def test_a_late_batch_that_fails_is_heard_of_at_once(pair):
    @pair.run
    def _(me):
        if me.rank == 0:
            with pytest.raises(Exception, match="division by zero") as caught:
                start(me, lambda: 1 / 0)
            assert not isinstance(caught.value, TransferError)
        else:
            transfer = start(me, lambda: 1 / 0)
            with pytest.raises(PeerError, match="making its sources failed"):
                transfer.wait(timeout=20)
            assert transfer.progress()[0] >= 2 * MIB or me.route.transport == "nccl"
        check_aftermath(me)


@over("shm", "nccl")
def test_a_process_that_converts_for_itself_gets_its_destinations_back(route, shared_group):
    @shared_group(route, 1).run
    def _(me):
        with pytest.raises(TransferError, match="making its sources failed") as caught:
            start(me, lambda: 1 / 0, receiver=(0, 1))
        assert "division by zero" in str(caught.value.__cause__)
        assert_equal(caught.value.dsts[0], -VALUES[0])


@over("shm", "nccl", "link")
@pytest.mark.parametrize("victim", ["sender", "receiver"])
def test_a_kill(route, spawn, victim):
    def body(me):
        def midway():
            me.tell("midway")
            me.hear("killed")

        if victim == "sender":
            transfer = start(me, midway, sender=1, receiver=0)
            me.hear("midway")
            me.kill(1)
        elif me.rank == 1:
            start(me, midway)
            me.hear("the end")
        else:
            transfer = start(me, lambda: me.kill(1))
        with pytest.raises(PeerError):
            transfer.wait(timeout=20)

    spawn(route).run(body)


def test_a_cancel_frees_a_sender_that_waits_for_room(pair):
    @pair.run
    def _(me):
        me.greet()
        if me.rank == 1:
            assert start(me, tag="t").cancel() is not None
            me.tell("cancelled")
            me.hear("failed")
        else:
            me.hear("cancelled")
            with pytest.raises(PeerError) as caught:
                start(me, tag="t").wait()
            assert caught.value.cancelled
            me.tell("failed")
        check_aftermath(me, tag="t")


@over(*HOST, "link")
def test_a_cancel_between_batches_is_too_late_and_harms_nothing(pair):
    @pair.run
    def _(me):
        transfer = start(me, lambda: (me.tell("midway"), me.hear("tried")))
        if me.rank == 1:
            me.hear("midway")
            eventually(lambda: transfer.progress()[0])  # Its batches may still be in a socket.
            assert transfer.cancel() is None
            me.tell("tried")
            assert_equal(transfer.result(), [-v for v in VALUES])


def test_a_receiver_that_stops_gives_a_timeout(pair):
    @pair.run
    def _(me):
        me.greet()
        me.barrier()
        if me.rank == 0:
            with pytest.raises(TransferTimeout):
                start(me, lambda: me.stop(1), timeout=1).wait()
            me.resume(1)
        else:
            with pytest.raises(TransferError):
                start(me, lambda: None).wait()
        check_aftermath(me)


def test_a_batch_that_takes_too_long_gives_a_timeout(pair):
    @pair.run
    def _(me):
        me.greet()
        with pytest.raises(PeerError if me.rank == 0 else TransferTimeout):
            start(me, lambda: me.hear("timed out"), timeout=[60, 1][me.rank]).wait()
        if me.rank == 1:
            me.tell("timed out")
        check_aftermath(me)


def test_ctrl_c_while_it_waits_for_room_fails_the_transfer_on_both_ends(pair):
    @pair.run
    def _(me):
        me.greet()
        if me.rank == 0:
            with interrupted():
                start(me)
            me.tell("interrupted")
        else:
            me.hear("interrupted")
            with pytest.raises(PeerError):
                start(me).wait(timeout=20)
        check_aftermath(me)


@over("link")
def test_a_process_that_knows_of_a_failure_still_joins_the_others_collectives(trio):
    @trio.run
    def _(me):
        values = pattern((4, 8)) >> 8
        src = me.array([values] * 2, me.sharding([0, 1], ["x"]))

        def convert(tree):
            return [x.sum(axis=0) for x in tree]

        if me.rank == 0:  # So that only its channel has failed when the next call begins.
            with pytest.raises(TransferTimeout):
                me.link.send(src, timeout=0.01).wait()
        if me.rank < 2:
            with pytest.raises(TransferTimeout):
                me.link.send(src, convert=convert, budget=1, timeout=1).wait()
            assert int(src[0].max()) == values.max()
        me.barrier()
