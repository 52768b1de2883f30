"""Waiting in a server: futures, `await`, and receives that do not wait for the device."""

import asyncio
import concurrent.futures
import gc
import threading
import weakref

import jax
import numpy as np
import pytest

import jax_xhost
from harness import assert_equal, captured_logs, eventually, over, pattern, pointers, slow_copy
from harness.member import SECRET
from harness.programs import out_of_memory
from jax_xhost._runtime import _lifecycle

pytestmark = over("shm", "link")
VALUES = pattern(8)


@over("shm", "link", "nccl", "staged")
def test_many_transfers_are_awaited_with_no_thread_for_each(pair):
    @pair.run
    def _(me):
        async def move_all():
            moves = [me.move(VALUES + n, tag=f"request {n}") for n in range(50)]
            gathered = asyncio.gather(*moves)
            await asyncio.sleep(0)
            running = set(threading.enumerate())
            me.tell("posted")
            return await gathered, running

        me.greet(tag="first contact")
        before = set(threading.enumerate())
        if me.rank == 0:
            me.hear("posted")
        results, threads = asyncio.run(move_all())
        assert threads <= before
        if me.rank == 1:
            assert_equal(results, [VALUES + n for n in range(50)])


def test_futures_complete_in_the_order_in_which_their_transfers_end(pair):
    @pair.run
    def _(me):
        if me.rank == 0:
            for n in 2, 0, 1:
                me.move(VALUES + n, tag=str(n)).future().result()
                me.hear(f"got {n}")
            return
        futures = {me.move(VALUES + n, tag=str(n)).future(): n for n in range(3)}
        order = []
        for future in concurrent.futures.as_completed(futures):
            order.append(futures[future])
            assert_equal(future.result(), VALUES + order[-1])
            me.tell(f"got {order[-1]}")
        assert order == [2, 0, 1]


def test_a_sends_future_waits_for_the_receiver(pair):
    @pair.run
    def _(me):
        if me.rank == 0:
            future = me.move(VALUES).future()
            assert not concurrent.futures.wait([future], timeout=0.1).done
            me.tell("waited")
            future.result()
        else:
            me.hear("waited")
            me.move(VALUES).wait()


def test_cancelling_the_task_or_the_future_leaves_the_transfer_running(pair):
    @pair.run
    def _(me):
        async def receive():
            transfer = me.move(VALUES)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(transfer, 0.01)
            future = transfer.future()
            assert future.cancel() and concurrent.futures.wait([future], timeout=0).done
            dropped = weakref.ref(future)
            del future
            gc.collect()
            assert dropped() is None and not transfer.done()
            me.tell("gave up twice")
            result = await transfer
            assert result is await transfer and result is transfer.result()
            return result

        if me.rank == 0:
            me.hear("gave up twice")
            me.move(VALUES).wait()
        else:
            assert_equal(asyncio.run(receive()), VALUES)


def test_a_future_has_the_error_which_is_then_neither_logged_nor_raised_again(pair):
    @pair.run
    def _(me):
        if me.rank == 0:
            me.hear("posted")
            with pytest.raises(jax_xhost.MismatchError):
                me.move(VALUES[1:]).wait()
            return
        with captured_logs() as logs:
            future = me.move(VALUES).future()
            me.tell("posted")
            error = future.exception()
        assert isinstance(error, jax_xhost.MismatchError) and not logs
        assert_equal(error.dsts, VALUES * 0)
        jax_xhost.synchronize()


@over("shm")
def test_an_error_is_not_logged_by_a_thread_that_pauses_while_another_delivers_it(pair):
    @pair.run
    def _(me):
        if me.rank == 0:
            me.hear("posted")
            with pytest.raises(jax_xhost.MismatchError):
                me.move(VALUES[1:]).wait()
            return
        session, recorded, delivered = _lifecycle.job(), threading.Event(), threading.Event()
        lock = session.ending

        class PausingLock:
            def __enter__(self):
                lock.acquire()

            def __exit__(self, *details):
                lock.release()
                if session.failures.oldest() and not recorded.is_set():
                    recorded.set()
                    delivered.wait(30)

        with captured_logs() as logs:
            transfer = me.move(VALUES)
            future = transfer.future()
            session.ending = PausingLock()
            me.tell("posted")
            assert recorded.wait(30)
            assert transfer.done() and isinstance(future.exception(), jax_xhost.MismatchError)
            delivered.set()
            session.close(flush=False)  # It joins the thread that paused.
        assert not logs


def test_cancelling_the_transfer_ends_its_future(pair):
    @pair.run
    def _(me):
        if me.rank == 1:
            transfer = me.move(VALUES, tag="unwanted")
            future = transfer.future()
            assert transfer.cancel() is not None
            assert future.exception().cancelled
        me.barrier()


@over("link")
def test_closing_a_link_ends_its_futures(pair):
    @pair.run
    def _(me):
        if me.rank == 1:
            futures = [me.move(VALUES).future(), me.link.receive(tag="any").future()]
            me.link.close()
            assert all(isinstance(f.exception(), jax_xhost.TransferError) for f in futures)
        me.barrier()


@over("shm")
def test_a_fetch_is_awaited_and_a_callback_may_start_the_next(route, shared_group):
    @shared_group(route, 1).run
    def _(me):
        async def fetch_twice(publisher, subscriber):
            first = subscriber.fetch(me.zeros_like(VALUES, 0))
            later = concurrent.futures.Future()
            first.future().add_done_callback(
                lambda _: later.set_result(subscriber.fetch(me.zeros_like(VALUES, 0), at_least=3))
            )
            publisher.publish(me.array(VALUES, 0), version=1)
            assert_equal(await first, VALUES)
            unfinished = (await asyncio.wrap_future(later)).future()
            subscriber.close()
            assert isinstance(unfinished.exception(), jax_xhost.TransferError)

        with (
            jax_xhost.Publisher("127.0.0.1:0", secret=SECRET) as publisher,
            jax_xhost.Subscriber(publisher.address, secret=SECRET) as subscriber,
        ):
            asyncio.run(fetch_twice(publisher, subscriber))


def while_computing(me, attempt):
    """A slow machine only needs a longer computation; a call that waits outlasts them all."""
    for steps in 1, 300, 3000, 30000:  # The first time compiles.
        if me.gather(attempt(steps))[1] and steps > 1:
            return
    raise AssertionError("the receive waited for the computation")


@over("shm", "link", "staged")
@pytest.mark.parametrize("allocated", [False, True], ids=["an array", "a spec"])
def test_a_receive_ends_while_an_unrelated_computation_runs(pair, allocated):
    @pair.run
    def _(me):
        def attempt(steps):
            if me.rank == 0:
                return me.move(VALUES).wait()
            dst = me.spec(VALUES, 1) if allocated else me.zeros_like(VALUES, 1)
            src, step = me.array(VALUES, 0), slow_copy(me.array(VALUES, 1), steps)
            result = me.start(src, dst).result()
            overlapped = not step.is_ready()
            assert_equal([result, step], [VALUES, VALUES])
            return overlapped

        while_computing(me, attempt)


@pytest.mark.parametrize("use", ["reads", "makes", "makes tied", "makes a slot"])
def test_a_receive_returns_while_a_computation_uses_its_destination(pair, use):
    @pair.run
    def _(me):
        count = 2 if use == "makes tied" else 1

        def attempt(steps):
            src, old = me.array(VALUES, 0), me.array(VALUES + 1, 1)
            if me.rank == 0:
                return me.start([src] * count, [old] * count).wait()
            before, step = pointers(old), slow_copy(old, steps)
            dst = old if use == "reads" else slow_copy(step, 1)
            dst = jax_xhost.recycle(dst) if use == "makes a slot" else dst
            future = me.start([src] * count, [dst] * count).future()
            returned = not step.is_ready()
            assert_equal([*future.result(), step], [*[VALUES] * count, VALUES + 1])
            assert use != "reads" or pointers(future.result()) == before
            return returned

        while_computing(me, attempt)
        assert jax_xhost.stats()["reallocated"] == 0


def test_a_receive_returns_at_once_though_numpy_can_see_one_of_its_destinations(pair):
    @pair.run
    def _(me):
        def attempt(steps):
            src, dst = me.array([VALUES] * 2, 0), me.array([VALUES + 1] * 2, 1)
            if me.rank == 0:
                return me.start(src, dst).wait()
            view, step = np.asarray(dst[0]), slow_copy(dst[1], steps)
            before = jax_xhost.stats()["reallocated"]
            transfer = me.start(src, dst)
            returned = not step.is_ready()
            assert dst[0].is_deleted()
            assert_equal([*transfer.result(), step], [VALUES, VALUES, VALUES + 1])
            assert (view == VALUES + 1).all() and jax_xhost.stats()["reallocated"] == before + 1
            return returned

        while_computing(me, attempt)


def test_two_handles_on_an_array_that_is_being_computed_are_a_tie(pair):
    @pair.run
    def _(me):
        for steps in 1, 1000:
            src, dst = me.array(VALUES, 0), me.array(VALUES + 1, 1)
            dsts = [dst, dst]
            if me.rank == 1:
                step = slow_copy(dst, steps)
                make = jax.make_array_from_single_device_arrays
                dsts = [step, make(step.shape, step.sharding, [step])]
            result = me.transfer([src, src], dsts)
            if me.rank == 1:
                assert_equal(result, [VALUES, VALUES])


@over("link")
def test_closing_waits_for_a_matched_receive_whose_destination_is_in_use(pair):
    @pair.run
    def _(me):
        me.greet()
        src, dst = me.array(VALUES, 0), me.array(VALUES + 1, 1)
        if me.rank == 0:
            transfer = me.start(src, dst)
            me.tell("sent")
            me.move(VALUES, 1, 0, tag="behind the description").wait()
            return transfer.wait()
        me.hear("sent")
        step = slow_copy(dst, 1000)
        transfer = me.start(src, dst)
        me.move(VALUES, 1, 0, tag="behind the description").wait()
        me.link.close()
        assert_equal([transfer.result(), step], [VALUES, VALUES + 1])


@over("shm")
def test_a_fetch_returns_while_a_computation_makes_its_destination(route, shared_group):
    @shared_group(route, 1).run
    def _(me):
        with (
            jax_xhost.Publisher("127.0.0.1:0", secret=SECRET) as publisher,
            jax_xhost.Subscriber(publisher.address, secret=SECRET) as subscriber,
        ):
            publisher.publish(me.array(VALUES, 0), version=1)
            for steps in 1, 300, 3000, 30000:
                step = slow_copy(me.array(VALUES + 1, 0), steps)
                fetch = subscriber.fetch(slow_copy(step, 1))
                returned = not step.is_ready()
                assert_equal([fetch.result(), step], [VALUES, VALUES + 1])
                if returned and steps > 1:
                    return
        raise AssertionError("the fetch waited for the computation")


def test_a_destination_whose_computation_fails_later_fails_the_receive_at_both_ends(pair):
    @pair.run
    def _(me):
        src, dst = me.array(VALUES, 0), me.zeros_like(VALUES, 1)
        # It is a refusal if the computation has failed before the call.
        errors = jax_xhost.TransferError, jax.errors.JaxRuntimeError
        with pytest.raises(errors, match=r"RESOURCE_EXHAUSTED|Out of memory"):
            me.start(src, out_of_memory(dst) if me.rank == 1 else dst).wait()
        eventually(lambda: not jax_xhost.stats()["pending"])
