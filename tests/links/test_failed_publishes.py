"""A publish that fails announces nothing, and spoils as little as it can."""

import contextlib
import itertools
import sys

import jax.numpy as jnp
import numpy as np
import pytest

import jax_xhost
from conformance.test_staging_programs import device_held
from harness import MIB, assert_equal, holds, out_of_memory, over, stopwatch
from harness.member import SECRET
from harness.publishing import blank, meet, publish, spread, version_of, whole
from jax_xhost.cli.bench import _steps

pytestmark = over("link")


def too_large(tree):
    """It compiles, but no machine has the memory for its result."""
    return tree | {"more": jnp.broadcast_to(tree["b"][0, :2], (2**23, 2**23, 2))}


def test_a_publish_that_runs_out_of_memory_leaves_the_last_version_and_its_own_number(pair):
    @pair.run
    def _(me):
        with meet(me) as end:
            if me.job == 0:
                publish(me, end, 1)
                with pytest.raises(RuntimeError, match="memory"):
                    end.publish(me.array(version_of(2), 0), version=2, convert=too_large)
                me.tell("failed")
                me.hear("fetched")
                publish(me, end, 2)
                return me.hear("fetched again")
            me.hear("failed")
            whole(fetch := end.fetch(blank(me)))
            assert fetch.version == end.newest() == 1 and set(end.specs()) == {"a", "b"}
            me.tell("fetched")
            whole(end.fetch(blank(me), at_least=2))
            me.tell("fetched again")


def test_a_version_whose_computation_fails_later_spoils_no_other(trio):
    @trio.run
    def _(me):
        values = np.arange(64, dtype=np.float32)
        with meet(me) as end:
            for number in 1, 2, 3, 4:
                if me.job == 0:
                    leaf = me.array(values + number, 1)
                    with contextlib.ExitStack() as stack:
                        if number == 2 and holds(leaf):
                            stack.enter_context(_steps.one_queue())
                            stack.enter_context(device_held())  # Or publish might see it fail.
                            leaf = out_of_memory(leaf)
                        end.publish({"w": leaf}, version=number)
                else:
                    fetch = end.fetch({"w": me.zeros_like(values, 2)}, at_least=number)
                    if number == 2:
                        with pytest.raises(jax_xhost.TransferError, match="memory"):
                            fetch.wait()
                    else:
                        assert_equal(fetch.result(), {"w": values + number})
                me.barrier()


def interrupted_at(position, function):
    """Raises KeyboardInterrupt where the library calls a function for that time. Says if it has."""
    calls = itertools.count()

    def trace(frame, event, argument):
        if "jax_xhost" in frame.f_code.co_filename and next(calls) == position:
            raise KeyboardInterrupt

    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.mark.parametrize("victim", [0, 1])
def test_ctrl_c_anywhere_in_publish_announces_nothing_and_the_next_call_works(trio, victim):
    def attempt(me, publisher, position, number):
        """Whether it was interrupted, and whether it returned."""
        params = me.array(version_of(number), spread(me))
        try:
            hit = interrupted_at(
                position if me.rank == victim else -1,
                lambda: publisher.publish(params, version=number),
            )
        except (jax_xhost.TransferError, ValueError):
            return False, False
        return hit, not hit

    def look(me, subscriber):
        try:
            whole(fetch := subscriber.fetch(blank(me), timeout=0.3))
        except jax_xhost.TransferTimeout as error:
            return "lost" if "overwritten by a publish that failed" in str(error) else None
        return fetch.version

    def body(me):
        seen = set()
        with meet(me) as end:
            for number in (1, 2) * (me.job == 0):
                publish(me, end, number)
            # The first few calls come before a process has begun to take part.
            for number, position in zip(itertools.count(3), itertools.count(10, 7)):
                outcomes = me.gather(attempt(me, end, position, number) if me.job == 0 else None)
                found = None
                for _ in range(10):  # Its timeout is short, and the machine may be busy.
                    if found := me.gather(look(me, end) if me.job == 1 else None)[2]:
                        break
                assert found in (number - 1, "lost", number)
                if not outcomes[victim][0]:
                    return seen
                seen.add("old" if found == number - 1 else "new" if found == number else found)
                if found != number:
                    assert not outcomes[1 - victim][1]
                    if me.job == 0:
                        publish(me, end, number)
        return None

    assert {"old", "lost"} <= trio.run(body)[0]


def test_a_tree_that_is_too_large_to_describe_is_refused_at_once(pair):
    @pair.run
    def _(me):
        with meet(me) as end:
            if me.job == 0:
                publish(me, end, 1)
                leaf = me.array(version_of(2)["b"], 0)
                with pytest.raises(ValueError, match="bytes to describe"):
                    end.publish({str(n) * MIB: leaf for n in range(25)}, version=2)
                return me.barrier()
            rows = jnp.zeros(6_000_000, jnp.int8)
            elapsed = stopwatch()
            with pytest.raises(ValueError, match="bytes to describe"):
                end.fetch({"a": rows}, index=range(6_000_000), timeout=3).wait()
            assert not rows.is_deleted() and elapsed() < 20
            whole(end.fetch(blank(me)))
            return me.barrier()


def test_a_publisher_and_a_listener_tell_each_others_clients_what_they_are(pair):
    @pair.run
    def _(me):
        if me.job == 0:
            with (
                jax_xhost.Publisher("127.0.0.1:0", secret=SECRET) as publisher,
                jax_xhost.listen("127.0.0.1:0", secret=SECRET) as listener,
            ):
                me.gather((publisher.address, listener.address))
                return me.barrier()
        publisher, listener = me.gather()[0]
        with pytest.raises(jax_xhost.PeerError, match=r"is a Publisher.*Subscriber"):
            jax_xhost.connect(publisher, secret=SECRET)
        with (
            jax_xhost.Subscriber(listener, secret=SECRET) as subscriber,
            pytest.raises(jax_xhost.PeerError, match=r"is a Listener.*connect"),
        ):
            subscriber.fetch(blank(me)).wait()
        return me.barrier()
