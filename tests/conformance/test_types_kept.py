"""A result is as weak, and as committed, as the user's program needs it to be."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_xhost
from harness import assert_equal, over, pattern, pointers
from harness.member import SECRET

pytestmark = over("shm")
VALUES = pattern((4, 8))


@over("shm", "nccl", "staged")
def test_an_allocated_destination_keeps_its_sources_weak_type(pair):
    @pair.run
    def _(me):
        here = jax.sharding.make_single_device_sharding(me.device(0))
        for weak in True, False, True:
            src = jax.ShapeDtypeStruct((), jnp.float32, sharding=here, weak_type=weak)
            if me.rank == 0:
                src = jax.device_put(2.0 if weak else np.float32(2), here)
            for convert in None, lambda x: x * 1:
                result = jax_xhost.transfer(src, me.device(1), convert=convert)
                assert result.weak_type == weak
                if me.rank == 1:
                    product = result * jnp.ones(2, jnp.bfloat16)
                    assert_equal(product, np.full(2, 2, jnp.bfloat16 if weak else np.float32))


def test_a_partition_spec_is_a_destination_on_the_current_mesh(pair):
    @pair.run
    def _(me):
        src = me.array({"w": VALUES}, 0)
        for devices in [(1, 0), (1, 1)], [(1, 1), (1, 0)]:
            wanted = me.sharding(devices, ["x"])
            for dsts in jax.P("x"), {"w": jax.P("x")}:
                with jax.set_mesh(wanted.mesh):
                    result = jax_xhost.transfer(src, dsts)
                assert result["w"].sharding == wanted
                if me.rank == 1:
                    assert_equal(result, [VALUES])
        with pytest.raises(ValueError, match=r"no mesh is set.*set_mesh"):
            jax_xhost.transfer(me.array(VALUES, me.rank), jax.P())


def train_state(me, ranks, step):
    devices = [(rank, index) for rank in ranks for index in range(2)]
    return {
        "mu": me.array(VALUES + step, me.sharding(devices, ["x"])),
        "count": jnp.asarray(step),
        "key": jax.random.key(step),
    }


def check_restored(state, step):
    assert not state["count"].committed and not state["key"].committed
    assert state["count"].weak_type
    assert_equal(jax.random.key_data(state["key"]), jax.random.key_data(jax.random.key(step)))
    assert_equal(jax.jit(lambda s: s["mu"] + s["count"])(state), VALUES + 2 * step)


@over("link", "link-staged", "link-nccl")
@pytest.mark.parametrize("sender", [0, 1], ids=["from two processes", "to two processes"])
@pytest.mark.parametrize("prepare", [lambda dst: dst, jax_xhost.recycle], ids=["arrays", "slots"])
def test_an_uncommitted_leaf_comes_back_uncommitted_over_a_link(trio, sender, prepare):
    @trio.run
    def _(me):
        if me.job == sender:
            return me.link.send(train_state(me, me.job_ranks, 7)).wait()
        state = train_state(me, me.job_ranks, 0)
        before = pointers(state["count"])
        state = me.link.receive(prepare(state)).result()
        assert pointers(state["count"]) == before
        check_restored(state, 7)


@over("link")
@pytest.mark.parametrize("trainer", [0, 1], ids=["from two processes", "to two processes"])
def test_an_uncommitted_leaf_comes_back_uncommitted_from_a_fetch(trio, trainer):
    @trio.run
    def _(me):
        if me.job == trainer:
            with jax_xhost.Publisher("127.0.0.1:0", secret=SECRET) as publisher:
                publisher.publish(train_state(me, me.job_ranks, 7), version=1)
                me.tell("address", publisher.address)
                return me.barrier()
        with jax_xhost.Subscriber(me.hear("address"), secret=SECRET) as subscriber:
            fetch = subscriber.fetch(train_state(me, me.job_ranks, 0))
            assert isinstance(fetch, jax_xhost.Fetch) and isinstance(fetch, jax_xhost.Transfer)
            check_restored(fetch.result(), 7)
        me.barrier()


@over("link", "link-staged")
def test_tied_leaves_stay_tied_and_uncommitted(pair):
    @pair.run
    def _(me):
        count, key = jnp.asarray(7 - 7 * me.rank), jax.random.key(7 - 7 * me.rank)
        tree = [count, count, key, key]
        if me.rank == 0:
            return me.link.send(tree).wait()
        count, same_count, key, same_key = me.link.receive(tree).result()
        assert count is same_count and key is same_key
        assert count == 7 and key == jax.random.key(7) and not count.committed


def test_inside_a_job_the_error_says_to_commit_the_leaf(pair):
    @pair.run
    def _(me):
        src, dst = train_state(me, [0], 7), train_state(me, [1], 0)
        with pytest.raises(
            jax_xhost.MismatchError, match=r"'count' of arrays is uncommitted.*commit"
        ):
            me.transfer(src, dst)


def test_inside_a_job_a_result_is_committed(pair):
    @pair.run
    def _(me):
        for prepare in lambda dst: dst, jax_xhost.recycle:
            assert jax_xhost.transfer(jnp.ones(4), prepare(jnp.zeros(4))).committed


def test_a_process_that_holds_no_shard_keeps_a_64_bit_type_too(pair):
    @pair.run
    def _(me):
        assert jax_xhost.reserve(me.spec(np.zeros(4, np.float64), 1)).dtype == np.float64
