"""Calls match in order on each channel, and channels do not hold each other up."""

import time

import pytest

import jax_xhost
from harness import EVERY, HOST, IN_JOB, MIB, assert_equal, in_background, over, pattern, stopwatch

CHANNEL_CAPACITY = 1024


@over(*EVERY)
@pytest.mark.parametrize("first", [0, 1], ids=["sender-first", "receiver-first"])
@pytest.mark.parametrize("tag", [None, "t"])
def test_calls_match_in_the_order_made(pair, first, tag):
    @pair.run
    def _(me):
        me.greet(tag=tag)
        # Small ones must not overtake the large ones between them.
        values = [pattern(8 if n % 5 else MIB + 1, seed=n) for n in range(16)]
        if me.rank != first:
            me.hear("started")
        transfers = [me.move(v, tag=tag) for v in values]
        me.tell("started")
        if me.rank == 1:
            for transfer, expected in reversed(list(zip(transfers, values, strict=True))):
                assert_equal(transfer.result(), expected)


@over(*EVERY)
def test_tags_match_in_any_order(pair):
    @pair.run
    def _(me):
        me.greet()
        me.greet(tag="first contact")
        tags = [None, "a", "A", "a ", "a/b", "a\0b", "запрос", "x" * 1024, "é" * 512]
        values = {tag: pattern(8, seed=n) for n, tag in enumerate(tags)}
        order = tags[::-1] if me.rank else tags
        transfers = {tag: me.move(values[tag], tag=tag) for tag in order}
        if me.rank == 1:
            for tag in tags:
                assert_equal(transfers[tag].result(), values[tag])


@over(*EVERY)
@pytest.mark.parametrize("sends_first", [True, False], ids=["sends-first", "receives-first"])
def test_the_two_directions_are_independent(pair, sends_first):
    @pair.run
    def _(me):
        me.greet()
        values = [pattern(3 * MIB, seed=rank) for rank in range(2)]
        peer = 1 - me.rank
        order = [me.rank, peer] if sends_first else [peer, me.rank]
        transfers = {sender: me.move(values[sender], sender, 1 - sender) for sender in order}
        assert_equal(transfers[peer].result(), values[peer])


@over(*IN_JOB)
def test_a_one_forward_one_backward_schedule(trio):
    @trio.run
    def _(me):
        for stage in range(2):
            me.greet(stage, stage + 1)
        batches, last = 6, me.size - 1

        def step(batch, direction):
            before, after = me.rank - direction, me.rank + direction
            if 0 <= before <= last:
                values = pattern(MIB // 4, seed=[batch, before, me.rank])
                assert_equal(me.move(values, before, me.rank).result(), values)
            if 0 <= after <= last:
                me.move(pattern(MIB // 4, seed=[batch, me.rank, after]), me.rank, after).result()

        ahead = last - me.rank
        for tick in range(batches + ahead):
            if tick < batches:
                step(tick, +1)
            if tick >= ahead:
                step(tick - ahead, -1)


@pytest.mark.parametrize("early", [0, 1], ids=["send", "receive"])
@pytest.mark.parametrize("tag", [None, "late"])
def test_an_unmatched_transfer_holds_up_no_other_channel(pair, early, tag):
    @pair.run
    def _(me):
        me.greet()
        me.greet(tag="first contact")
        large, small = pattern(3 * MIB), pattern(8)
        if me.rank == early:
            late = me.move(large, tag=tag)
        for sender, other_tag in [(0, "other"), (1, tag)]:
            transfer = me.move(small, sender, 1 - sender, tag=other_tag)
            transfer.wait()
            if me.rank != sender:
                assert_equal(transfer.result(), small)
        if me.rank == early:
            assert not late.done()
        me.barrier()
        if me.rank != early:
            late = me.move(large, tag=tag)
        if me.rank == 1:
            assert_equal(late.result(), large)


@over(*IN_JOB)
def test_an_absent_peer_holds_up_no_other_peer(trio):
    @trio.run
    def _(me):
        me.greet(0, 1)
        values = pattern(3 * MIB)
        if me.rank == 1:
            me.hear("served")
        results = {rank: me.move(values, 0, rank) for rank in (1, 2)}
        if me.rank:
            assert_equal(results[me.rank].result(), values)
        if me.rank == 2:
            me.tell("served")


def test_a_call_that_moves_no_bytes_still_takes_its_turn(pair):
    @pair.run
    def _(me):
        me.greet()
        with pytest.raises(jax_xhost.MismatchError):
            me.move(pattern(8 if me.rank else 0)).wait()


def test_threads_with_their_own_tags(pair):
    @pair.run
    def _(me):
        def converse(thread):
            for step in range(25):
                values = pattern(8 if step % 5 else MIB // 4, seed=[thread, step])
                sender = (thread + step) % 2
                result = me.move(values, sender, 1 - sender, tag=f"thread {thread}").result()
                if me.rank != sender:
                    assert_equal(result, values)

        for future in [in_background(converse, thread) for thread in range(4)]:
            future.result()


def test_a_full_channel_makes_the_next_send_wait(pair):
    @pair.run
    def _(me):
        me.greet(tag="full")
        values = pattern(8)
        src, dst = me.array(values, 0), me.spec(values, 1)
        if me.rank == 0:
            for _ in range(CHANNEL_CAPACITY):
                me.start(src, dst, tag="full")
            extra = in_background(me.start, src, dst, tag="full")
            time.sleep(0.2)
            assert not extra.done()
        me.move(values, tag="another").wait()
        if me.rank == 0:
            extra.result().wait()
        else:
            transfers = [me.start(src, dst, tag="full") for _ in range(CHANNEL_CAPACITY + 1)]
            assert_equal(transfers[-1].result(), values)


@over(*HOST)
def test_a_send_waits_for_room_only_until_its_timeout(pair):
    @pair.run
    def _(me):
        me.greet()
        if me.rank == 0:
            src, dst = me.array(pattern(8), 0), me.spec(pattern(8), 1)
            held = [me.start(src, dst) for _ in range(CHANNEL_CAPACITY)]
            elapsed = stopwatch()
            with pytest.raises(jax_xhost.TransferTimeout):
                me.transfer(src, dst, timeout=0.3)
            assert 0.3 <= elapsed() < 20
            for transfer in held:
                if transfer.cancel() is None:
                    with pytest.raises(jax_xhost.TransferError):
                        transfer.wait()


def test_receives_are_not_capped(pair):
    @pair.run
    def _(me):
        me.greet(tag="many")
        values = [pattern(8, seed=n % 7) for n in range(CHANNEL_CAPACITY + 10)]
        srcs, dst = me.array(values[:7], 0), me.spec(values[0], 1)
        if me.rank == 0:
            me.hear("posted")
        transfers = [me.start(srcs[n % 7], dst, tag="many") for n in range(len(values))]
        me.tell("posted")
        if me.rank == 1:
            assert_equal([transfer.result() for transfer in transfers], values)
