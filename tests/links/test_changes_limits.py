"""What sending changes may hold, and hold up, while a sampler is stopped or a device is busy."""

import contextlib
import threading
import time
from unittest import mock

import numpy as np
import pytest

import jax_xhost
from conformance.test_staging_programs import device_held
from harness import MIB, assert_equal, eventually, over, pattern
from harness.changes import changed
from harness.publishing import meet
from jax_xhost._publishing._changes import _codec, _programs
from jax_xhost._publishing._changes._history import LeafHistory
from jax_xhost._publishing._changes._sending import ChangeSender
from jax_xhost.cli.bench import _steps


def versions(leaves, elements, share):
    first = {f"w{i}": pattern(elements, np.int32, i) for i in range(leaves)}
    return first, {path: changed(x, share, 1) for path, x in first.items()}


def start_one_behind(me, end, first, second):
    """Job 0 has published both versions. The others get the first, which is returned."""
    weights = None
    if me.job == 0:
        end.publish(me.array(first, me.rank), version=1)
    else:
        weights = end.fetch(me.zeros_like(first, me.rank)).result()
    me.barrier()
    if me.job == 0:
        end.publish(me.array(second, me.rank), version=2)
    return weights


@over("link")
def test_a_stopped_sampler_holds_two_parts_and_no_other_sampler_until_it_is_cut_off(spawn, route):
    def bytes_held():
        return sum(each["bytes"] for each in jax_xhost.stats()["pending"])

    def train(me, publisher, second):
        stopped, changed_in = threading.Event(), LeafHistory.changed_in
        asked = threading.Event()

        def once_stopped(*arguments):
            asked.set()
            stopped.wait()
            return changed_in(*arguments)

        with mock.patch.object(LeafHistory, "changed_in", once_stopped):
            me.tell("ready")
            asked.wait()
            me.stop(1)
            stopped.set()
        try:
            me.tell("stopped")
            me.hear("fetched")
            part = second["w0"].size * 0.25 * 5  # A change takes 5 bytes.
            # The other sampler's last acknowledgement may still be on its way.
            eventually(lambda: len({each["peer"] for each in jax_xhost.stats()["pending"]}) == 1)
            eventually(lambda: bytes_held() > part)
            assert bytes_held() < 2.5 * part
            publisher.publish(me.array(second, 0), version=3)
            with mock.patch("jax_xhost._publishing._protocol._grants.Grants._readers") as readers:
                readers.return_value = []  # As when another fetch has a better claim.
                publisher.publish(me.array(second, 0), version=4)
            eventually(lambda: not bytes_held(), timeout=10)
        finally:
            me.resume(1)

    def body(me):
        first, second = versions(8, MIB // 2, 0.25)
        with meet(me, history=4) as end:
            weights = start_one_behind(me, end, first, second)
            if me.job == 0:
                train(me, end, second)
            else:
                me.hear("ready" if me.job == 1 else "stopped")
                assert_equal(end.fetch(weights, at_least=2).result(), second)
                if me.job == 2:
                    me.tell("fetched")
            me.barrier()

    spawn(route, jobs=[1, 1, 1]).run(body)


@over("link")
def test_a_sender_that_is_stopped_between_two_leaves_sends_nothing_of_their_part(pair):
    @pair.run
    def _(me):
        first, second = versions(2, 4096, 0.01)
        find = ChangeSender._changed

        def stop_after_the_first(sender, part):
            for each in find(sender, part):
                yield each
                sender.stop()

        with (
            meet(me, history=1) as end,
            mock.patch.object(_codec, "_MAX_PARTS", 1),
            mock.patch.object(ChangeSender, "_changed", stop_after_the_first),
        ):
            weights = start_one_behind(me, end, first, second)
            if me.job == 1:
                fetch = end.fetch(weights, at_least=2, timeout=0.3)
                with pytest.raises(jax_xhost.TransferTimeout) as caught:
                    fetch.wait()
                assert_equal(caught.value.dsts, first)
            me.barrier()


@over("link-staged")
def test_all_fetches_together_queue_few_reads_on_a_busy_trainer(pair):
    @pair.run
    def _(me):
        first, second = versions(4, 1 << 16, 0.25)
        elements = 1024  # In a launch, of which each leaf then needs 16.
        with (
            _steps.one_queue(),
            meet(me, history=1) as end,
            mock.patch.object(_programs, "MAX_ELEMENTS", elements),
        ):
            weights = start_one_behind(me, end, first, second)
            if me.job == 1:
                me.hear("held")
                fetches = [end.fetch({path: x}, at_least=2) for path, x in weights.items()]
                for fetch, path in zip(fetches, weights, strict=True):
                    assert_equal(fetch.result(), {path: second[path]})
                assert not jax_xhost.stats()["repaired"]
            else:
                with (
                    device_held(),
                    mock.patch.object(_programs, "_run", wraps=_programs._run) as run,
                ):
                    me.tell("held")
                    eventually(lambda: run.call_count >= 16)
                    time.sleep(0.5)
                    assert [call.args[2].size for call in run.call_args_list] == [elements] * 16
            me.barrier()


@contextlib.contextmanager
def compiling_held():
    released, coordinates = threading.Event(), _programs._coordinates

    def once_released(*arguments):
        released.wait()
        return coordinates(*arguments)

    _programs._write_program.cache_clear()
    with mock.patch.object(_programs, "_coordinates", once_released):
        try:
            yield
        finally:
            released.set()


@over("link-staged")
@pytest.mark.parametrize("held", [device_held, compiling_held])
def test_a_fetch_keeps_its_timeout_while_its_changes_cannot_be_written(pair, held):
    @pair.run
    def _(me):
        first, second = versions(4, 1 << 16, 0.6)  # More launches than a device's queue holds.
        with _steps.one_queue(), meet(me, history=1) as end:
            weights = start_one_behind(me, end, first, second)
            me.barrier()
            if me.job == 1:
                with contextlib.ExitStack() as stack:
                    with end._loop._lock:  # So that it neither asks nor counts the time yet.
                        fetch = end.fetch(weights, at_least=2, timeout=2)
                        eventually(fetch._local.destinations.is_ready)
                        stack.enter_context(held())
                    with pytest.raises(jax_xhost.TransferTimeout, match="no more bytes") as caught:
                        fetch.wait(timeout=15)
                for path, x in caught.value.dsts.items():
                    assert np.all((np.asarray(x) == first[path]) | (np.asarray(x) == second[path]))
                assert_equal(end.fetch(caught.value.dsts, at_least=2).result(), second)
            me.barrier()
