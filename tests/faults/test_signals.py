"""A signal handler may use the library, wherever in one of its calls the signal arrives."""

import contextlib
import itertools
import pathlib
import signal
import sys

import pytest

import jax_xhost
from harness import assert_equal, increment, over, pattern

PACKAGE = str(pathlib.Path(jax_xhost.__file__).parent)
# Inside a job, the first is large enough to be borrowed, and the second is read during its call.
FIRST, SECOND = pattern(8192, seed=1), pattern(8, seed=2)


def with_signal(nth, handler, function):
    """Calls `function`, and sends this process SIGUSR2 at the library's nth call or return.

    Those are the places where Python runs signal handlers. If there are not that many, the signal
    is sent afterwards. Returns whether there were, and the function's result.
    """
    places = itertools.count()

    def profile(frame, event, argument):
        in_library = frame.f_code.co_filename.startswith(PACKAGE)
        if in_library and event in ("call", "return", "c_return") and next(places) == nth:
            signal.raise_signal(signal.SIGUSR2)

    previous = signal.signal(signal.SIGUSR2, lambda number, frame: handler())
    try:
        sys.setprofile(profile)
        result = function()
        sys.setprofile(None)
        arrived_within = next(places) > nth
        if not arrived_within:
            signal.raise_signal(signal.SIGUSR2)
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGUSR2, previous)
    return arrived_within, result


def sweep(me, interrupted, beside, rank):
    """Runs `interrupted(me, nth)` on `rank` and `beside(me, nth)` on the other, for every nth."""
    for nth in itertools.count():
        arrived_within = (interrupted if me.rank == rank else beside)(me, nth)
        if not me.gather(arrived_within)[rank]:
            break
    assert nth > 5, "the signal hardly ever arrived within the library"


@over("shm", "link")
@pytest.mark.parametrize("rank", [0, 1], ids=["sender", "receiver"])
def test_a_handler_may_start_a_transfer_and_wait_for_it(pair, rank):
    def finish(me, transfer, values):
        transfer.wait()
        if me.rank == 1:
            assert_equal(transfer.result(), values)
        return True

    def interrupted(me, nth):
        handled = []
        arrived_within, _ = with_signal(
            nth,
            lambda: handled.append(finish(me, me.move(SECOND, tag="handler"), SECOND)),
            lambda: finish(me, me.move(FIRST), FIRST),
        )
        assert handled == [True]
        return arrived_within

    def beside(me, nth):
        first, second = me.move(FIRST), me.move(SECOND, tag="handler")
        finish(me, first, FIRST)
        finish(me, second, SECOND)

    @pair.run
    def _(me):
        me.greet()
        sweep(me, interrupted, beside, rank)


@over("shm")
def test_a_handler_may_shut_down_while_transfers_are_being_released(pair):
    """The second send ends during the handler, which may have interrupted the first's release."""

    def interrupted(me, nth):
        first, second = me.move(FIRST), me.move(SECOND, tag="second")

        def shut_down():
            me.tell(f"signal {nth}")
            jax_xhost.shutdown()

        arrived_within, _ = with_signal(nth, shut_down, first.wait)
        assert first.done() and second.done()
        return arrived_within

    def beside(me, nth):
        first = me.move(FIRST)
        me.hear(f"signal {nth}")
        assert_equal(me.move(SECOND, tag="second").result(), SECOND)
        assert_equal(first.result(), FIRST)
        jax_xhost.shutdown()

    pair.run(sweep, interrupted, beside, 0)


@over("shm")
@pytest.mark.parametrize(
    ("values", "index"),
    [(FIRST, None), (SECOND, None), (FIRST, [5, 1])],
    ids=["borrowed", "small", "indexed"],
)
def test_a_source_that_is_donated_during_its_call_arrives_unchanged_or_raises(pair, values, index):
    wanted = values if index is None else values[index]

    def transfer(src, dst, nth):
        with contextlib.suppress(RuntimeError, ValueError):  # The source was already deleted.
            return jax_xhost.transfer(src, dst, src_index=index, tag=str(nth))

    def attempt(me, nth):
        src, dst = me.array(values, (0, 0)), me.zeros_like(wanted, (0, 1))
        return with_signal(
            nth, lambda: increment(src).block_until_ready(), lambda: transfer(src, dst, nth)
        )

    @pair.run
    def _(me):
        arrivals = 0
        for nth in itertools.count() if me.rank == 0 else ():
            arrived_within, result = attempt(me, nth)
            if result is not None:
                assert_equal(result, wanted)
                arrivals += 1
            if not arrived_within:
                assert arrivals > 5
                break
