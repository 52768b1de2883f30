"""One publisher and one subscriber."""

import gc
import os
import socket
import time

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from freezing import offer_to_be_stopped, stop_in_mid_fetch

import jax_xhost
from harness import (
    MIB,
    assert_equal,
    captured_logs,
    compilations,
    eventually,
    increment,
    over,
    pattern,
    pointers,
    resources,
)
from harness.group import free_address
from harness.member import SECRET
from harness.publishing import blank, meet, publish, spread, version_of, whole
from jax_xhost._publishing._protocol import _coordinator, _selecting

BACKENDS = ("link", "link-nccl", "link-staged", "nccl-cpu")
pytestmark = over("link")


def snapshots(publisher):
    store = publisher._loop.member.store
    return publisher._loop.between_steps(lambda: [store.leaves(key) for key in store.held()])


def is_awaited(publisher, at_least):
    status = publisher._loop.between_steps(publisher._loop.status)
    return any(fetch.at_least == at_least for each in status.subscribers for fetch in each.fetches)


@over(*BACKENDS)
def test_a_fetch_gives_the_newest_version_in_place_while_the_trainer_does_nothing(trio):
    @trio.run
    def _(me):
        with meet(me) as end:
            if me.job == 0:
                for number in (1, 2, 5):
                    params = me.array(version_of(number), spread(me))
                    end.publish(params, version=number)
                    jax.tree.map(increment, params)
                me.tell(f"published {me.rank}")
                me.hear("fetched")
                eventually(lambda: [each.version for each in end.subscribers()] == [5])
                assert "version 5, 1 subscribed" in repr(end)
                me.tell(f"seen {me.rank}")
                return
            me.hear("published 0")
            dsts = blank(me)
            before, fetch = pointers(dsts), end.fetch(dsts)
            assert isinstance(fetch, jax_xhost.Transfer)
            assert pointers(whole(fetch)) == before and fetch.version == end.newest() == 5
            assert fetch.done(everywhere=True) and fetch.cancel() is None
            me.tell("fetched")
            me.hear("seen 0"), me.hear("seen 1")


@pytest.mark.parametrize("short", [0, 1], ids=["publisher", "subscriber"])
def test_a_subscriber_gets_in_once_a_port_is_free(pair, short):
    @pair.run
    def _(me):
        jax_xhost.shutdown()
        with socket.create_server(("127.0.0.1", 0)) as taken, captured_logs() as logs:
            if me.job == short:
                jax_xhost.configure(ports=taken.getsockname()[1])
            try:
                with meet(me) as end:
                    if me.job == short:
                        eventually(lambda: any("JAX_XHOST_PORTS" in str(x) for x in logs))
                        taken.close()
                    if me.job == 0:
                        publish(me, end, 1)
                    else:
                        whole(end.fetch(blank(me), timeout=20))
                    me.barrier()
            finally:
                jax_xhost.shutdown()
                jax_xhost.configure(ports="")


@over("link", "link-nccl")
@pytest.mark.parametrize("memory", ["device", "host"])
def test_converted_trees_with_every_kind_of_leaf_arrive_from_reused_memory(pair, memory):
    def convert(tree):
        halves = tree["w"].astype(jnp.bfloat16)
        return tree | {"w": [halves[0], halves[1]]}

    @pair.run
    def _(me):
        w, tied = np.arange(256, dtype=np.float32).reshape(2, 8, 16), pattern(8)
        with meet(me) as end:
            if me.job == 0:
                one, key = me.array(tied, 0), jax.random.key(3)
                places = []
                for number in (1, 2, 3):
                    counts = np.array([number, 5_000_000_000])
                    tree = {"w": me.array(w + number, 0), "in": one, "out": one, "key": key}
                    tree |= {"step": 5_000_000_000 + number, "counts": counts, "name": "run"}
                    with compilations() as compiled:
                        end.publish(tree, version=number, convert=convert, memory=memory, budget=1)
                    counts[0] = -1
                    (held,) = jax.block_until_ready(snapshots(end))
                    assert (held["in"].sharding.memory_kind == "pinned_host") == (memory == "host")
                    places.append({held[p].unsafe_buffer_pointer() for p in ("w/0", "w/1", "in")})
                assert not compiled and places[0] == places[1] == places[2]
                me.tell("published")
                return me.hear("fetched")
            me.hear("published")
            specs = end.specs()
            assert set(specs) == {"w/0", "w/1", "in", "out", "key"}
            assert specs["w/1"] == jax.ShapeDtypeStruct((8, 16), jnp.bfloat16)
            assert specs["key"].dtype == jax.random.key(0).dtype
            one = me.zeros_like(tied, 1)
            dsts = {"w": me.spec([specs["w/0"], specs["w/1"]], 1), "in": one, "out": one}
            dsts |= {"key": jax.random.key(0), "step": 0, "counts": np.zeros(2), "name": ""}
            got = end.fetch(dsts, at_least=3).result()
            assert_equal(got["w"], list((w + 3).astype(ml_dtypes.bfloat16)))
            assert_equal(got["in"], tied)
            assert got["in"] is got["out"] and got["key"] == jax.random.key(3)
            assert (got["step"], got["name"]) == (5_000_000_003, "run")
            assert got["counts"].tolist() == [3, 5_000_000_000]
            me.tell("fetched")


@over("link", "link-staged")
def test_only_the_paths_and_rows_that_are_asked_for_move(trio):
    @trio.run
    def _(me):
        with meet(me) as end, pytest.MonkeyPatch.context() as patch:
            if me.job == 0:
                publish(me, end, 1)
                return me.hear("fetched")
            patch.setattr(_selecting, "MIN_PART_BYTES", 1)
            values = version_of(1)
            rows = {"a": values["a"][[7, 2, 2]], "b": values["b"][:, 4:]}
            index, axis = {"a": [7, 2, 2], "b": slice(4, None)}, {"a": 0, "b": 1}
            assert_equal(end.fetch(me.zeros_like(rows, 2), index=index, axis=axis).result(), rows)
            only = {"b": values["b"]}
            assert_equal(end.fetch(me.zeros_like(only, 2)).result(), only)
            moved = sum(x.nbytes for x in (*rows.values(), *only.values()))
            assert jax_xhost.stats()["bytes_received"] == moved
            me.tell("fetched")


def test_a_fetch_that_is_wrong_cancelled_or_late_spoils_nothing(shared_group, route):
    @shared_group(route, 3, jobs=[1, 2]).run
    def _(me):
        with meet(me) as end:
            if me.job == 0:
                publish(me, end, 1)
                me.hear("waiting")
                eventually(lambda: is_awaited(end, 6))
                return publish(me, end, 7)  # It then closes at once.
            for shapes, options, words in [
                ({"c": (8, 64)}, {}, "'c' of dsts is not published"),
                (
                    {"a/value": (8, 64)},
                    {},
                    "'a/value' of dsts is not published, though leaf 'a' is",
                ),
                ({"a": (8, 32)}, {}, "shape"),
                ({"a": (1, 64)}, {"index": 8}, "out of range"),
            ]:
                with pytest.raises(jax_xhost.MismatchError, match=words) as caught:
                    end.fetch(blank(me, shapes), **options).result()
                assert_equal(caught.value.dsts, jax.tree.map(np.zeros_like, version_of(0, shapes)))
            dsts = end.fetch(blank(me, spec=("x",))).result()  # So that the next compiles nothing.
            with pytest.raises(TypeError, match="at_least"):
                end.fetch(dsts, at_least="7")
            with pytest.raises(jax_xhost.TransferTimeout, match="version 7 or later") as caught:
                end.fetch(dsts, at_least=7, timeout=1).wait()

            fetch = end.fetch(caught.value.dsts, at_least=7)
            with pytest.raises(TimeoutError):
                fetch.wait(timeout=0.05)
            assert not fetch.done(everywhere=True)
            dsts = fetch.cancel() if me.rank == 2 else None
            with pytest.raises(jax_xhost.TransferError) as caught:
                fetch.wait()
            assert caught.value.cancelled

            fetch = end.fetch(dsts or caught.value.dsts, at_least=6)
            me.tell("waiting")
            whole(fetch)
            assert fetch.version == 7


def test_wrong_calls_of_publish_are_refused_in_every_process(trio):
    @trio.run
    def _(me):
        with meet(me) as end:
            if me.job == 1:
                fetch = end.fetch(blank(me), at_least=4)
                whole(fetch)
                return me.tell("fetched")
            publish(me, end, 3)
            for kind, words, options in [
                (ValueError, "must rise", {"version": 3}),
                (TypeError, "integer", {"version": 4.0}),
                (ValueError, "'device' or 'host'", {"version": 4, "memory": "disk"}),
                (ValueError, "same one in all", {"version": 4 + me.rank}),
                (ValueError, "must rise|call was wrong", {"version": 3 + me.rank}),
            ]:
                with pytest.raises(kind, match=words):
                    end.publish(blank(me), **options)
            publish(me, end, 4)
            me.hear("fetched")
        with pytest.raises(ValueError, match="closed"):
            publish(me, end, 5)


def test_a_subscriber_outlives_its_trainer_and_takes_the_next_ones_older_version(pair):
    address = free_address()

    @pair.run
    def _(me):
        if me.job == 0:
            me.hear("subscribed")
            for number in (9, 2):
                with jax_xhost.Publisher(address, secret=SECRET) as publisher:
                    publish(me, publisher, number)
                    me.hear(f"fetched {number}")
                me.tell(f"closed {number}")
            return
        with jax_xhost.Subscriber(address, secret=SECRET) as subscriber:
            assert subscriber.newest() is None
            eventually(lambda: "refused" in subscriber._loop.fetch_leader.obstacle.text)
            with pytest.raises(jax_xhost.TransferTimeout, match="refused") as caught:
                subscriber.fetch(blank(me), timeout=0.3).wait()
            me.tell("subscribed")
            dsts = caught.value.dsts
            for number in (9, 2):
                dsts = whole(fetch := subscriber.fetch(dsts))
                assert fetch.version == number
                eventually(lambda: subscriber.newest() == number)  # noqa: B023
                me.tell(f"fetched {number}")
                me.hear(f"closed {number}")


def test_a_wrong_secret_a_link_and_one_subscriber_too_many_are_refused(pair):
    @pair.run
    def _(me):
        with pytest.MonkeyPatch.context() as patch, meet(me) as end, captured_logs():
            patch.setattr(_coordinator, "MAX_SUBSCRIBERS", 1)
            address = me.gather(getattr(end, "address", None))[0]
            if me.job == 0:
                publish(me, end, 1)
                return me.hear("done")
            whole(end.fetch(blank(me)))
            for secret, words in [
                (SECRET[::-1], "another secret"),
                (SECRET, "1 subscribers.*limit"),
            ]:
                with (
                    jax_xhost.Subscriber(address, secret=secret) as other,
                    pytest.raises(jax_xhost.PeerError, match=words),
                ):
                    other.fetch(blank(me)).wait()
            with pytest.raises(jax_xhost.PeerError):
                jax_xhost.connect(address, secret=SECRET)
            me.tell("done")


def test_a_stopped_subscriber_costs_the_trainer_one_snapshot_and_no_wait(pair):
    shapes = {"a": (64, MIB // 2)}

    @pair.run
    def _(me):
        with meet(me) as end:
            if me.job == 1:
                fetch = offer_to_be_stopped(me, end.fetch(blank(me, shapes)))
                whole(fetch, shapes)
                assert fetch.version == 1
                return me.tell("fetched")
            params = me.array(version_of(1, shapes), spread(me))
            stop_in_mid_fetch(me, lambda: end.publish(params, version=1))
            for number in range(2, 8):
                end.publish(params := jax.tree.map(increment, params), version=number)
                jax_xhost.synchronize()
                assert len(snapshots(end)) == 2
            me.resume(1)
            me.hear("fetched")
            eventually(lambda: len(snapshots(end)) == 1)


def test_subscribers_that_come_and_go_leave_nothing_behind(pair):
    count = int(os.environ.get("JAX_XHOST_TEST_SUBSCRIBERS", 20))

    def body(me):
        with meet(me) as end:
            address, seen = me.gather(getattr(end, "address", None))[0], []
            if me.job == 0:
                publish(me, end, 1)
            else:
                end.specs()  # It has then opened all that it keeps.
            for rounds in (5, count):
                for number in range(rounds * me.job):
                    with jax_xhost.Subscriber(address, secret=SECRET, relay=number % 2) as other:
                        whole(other.fetch(blank(me)))
                me.barrier()
                if me.job == 0:
                    eventually(lambda: len(end.subscribers()) == 1)
                time.sleep(0.6)
                gc.collect()
                seen.append(resources())
                me.barrier()
            first, last = seen
            assert (last.threads, last.mappings) == (first.threads, first.mappings)
            assert len(last.descriptors) == len(first.descriptors)
            assert last.memory - first.memory < 8 * MIB
            return last.memory - first.memory

    print("growth in bytes:", pair.run(body, deadline=120 + count))


@pytest.mark.parametrize("memory", ["device", "host"])
def test_uncommitted_arrays_travel_between_jobs_of_two_processes(shared_group, route, memory):
    @shared_group(route, 4, 1, jobs=[2, 2]).run
    def _(me):
        with meet(me) as end:
            for number in 1, 2, 3:
                if me.job == 0:
                    tree = {"step": jnp.asarray(number), "key": jax.random.key(number)}
                    end.publish(tree, version=number, memory=memory)
                else:
                    dsts = {"step": jnp.asarray(0), "key": jax.random.key(0)}
                    got = end.fetch(dsts, at_least=number).result()
                    assert got["step"] == number and got["key"] == jax.random.key(number)
                    assert not got["step"].committed
                me.barrier()
