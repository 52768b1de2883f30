"""Links between jobs of several processes, several jobs, and other versions of JAX."""

import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_xhost
from harness import LINKS, MIB, assert_equal, in_background, over, pattern, pointers
from harness.member import SECRET


@over(*LINKS)
def test_jobs_of_two_processes_each_exchange_shards_directly(route, shared_group):
    @shared_group(route, 4, 1, jobs=[2, 2]).run
    def _(me):
        # Both jobs have processes 0 and 1, with the same device ids.
        values = pattern((1024, 1024))
        shardings = [me.sharding([0, 1], ["x"]), me.sharding([3, 2], [None, "x"])]
        for sending in 0, 1:
            dst = me.zeros_like(values, shardings[1 - sending])
            before = pointers(dst)
            result = me.transfer(me.array(values, shardings[sending]), dst)
            if me.job != sending:
                assert_equal(result, values)
                assert pointers(result) == before
        stats = jax_xhost.stats()
        assert stats["bytes_sent"] == stats["bytes_received"] == values.nbytes // 2
        assert len(stats["transports"]) == 2


@over("link")
def test_either_job_may_change_its_sharding_without_the_other_knowing(trio):
    @trio.run
    def _(me):
        sources = [me.sharding([0, 1], ["x"]), me.sharding([1, 0], [None, "x"]), 1]
        destinations = [2, me.sharding([(2, 0), (2, 1)], ["x"])]
        values = [pattern((8, 8), seed=step) for step in range(12)]
        transfers = [me.move(v, sources[n % 3], destinations[n % 2]) for n, v in enumerate(values)]
        if me.rank == 2:
            assert_equal([transfer.result() for transfer in transfers], values)


@over("link")
def test_a_link_and_the_job_itself_have_separate_channels(trio):
    @trio.run
    def _(me):
        inside, outside = pattern(8, seed=1), pattern(8, seed=2)
        across = me.move(outside, 0, 2)
        if me.job == 0:
            result = jax_xhost.transfer(me.array(inside, 0), me.zeros_like(inside, 1))
        if me.rank == 1:
            assert_equal(result, inside)
        if me.rank == 2:
            assert_equal(across.result(), outside)


@over("link")
def test_a_dead_or_stopped_sampler_holds_up_no_other_and_may_come_back(route, spawn):
    # Job 0 is the trainer. Job 3 stands for job 1, restarted.
    def body(me):
        versions = [pattern(3 * MIB, seed=n) for n in range(3)]
        if me.job:
            with jax_xhost.connect(me.hear(("join", me.job)), secret=SECRET) as link:
                weights = me.zeros_like(versions[0], me.rank)
                for values in versions[2:] if me.job == 3 else versions:
                    weights = link.receive(weights).result()
                    assert_equal(weights, values)
            return

        with jax_xhost.listen("127.0.0.1:0", secret=SECRET) as listener:

            def admit(job):
                me.tell(("join", job), listener.address)
                return listener.accept()

            def push(version, *links):
                return [link.send(me.array(versions[version], 0)) for link in links]

            doomed, healthy = admit(1), admit(2)
            push(0, doomed, healthy)
            jax_xhost.synchronize()

            me.stop(1)
            stalled, served = push(1, doomed, healthy)
            served.wait()
            assert not stalled.done()
            me.kill(1)
            assert isinstance(in_background(stalled.wait).exception(5), jax_xhost.PeerError)
            doomed.close()

            with healthy, admit(3) as restarted:
                push(2, healthy, restarted)

    spawn(route, jobs=[1] * 4).run(body)


def exchange_across_versions(me):
    """Sent by name, because code objects do not pass between Python versions."""
    values = {
        "weights": pattern((512, 1024), jnp.bfloat16),
        "packed": pattern((6, 6), jnp.int4),
        "flags": [pattern((2, 2), bool)],
    }
    shardings = [me.sharding([(0, 0), (0, 1)], ["x"]), me.sharding([(1, 1), (1, 0)], [None, "x"])]
    for sender in 0, 1:
        dst = me.zeros_like(values, shardings[1 - sender])
        before = pointers(dst)
        result = me.transfer(me.array(values, shardings[sender]), dst)
        key = jax.random.key(me.rank)
        if me.rank == sender:
            me.link.send(key).wait()
        else:
            assert_equal(result, values)
            assert pointers(result) == before
            key = me.link.receive(key).result()
            assert_equal(jax.random.key_data(key), np.array([0, sender], np.uint32))
    return jax.__version__


@over("link")
def test_a_link_between_two_versions_of_jax(route, spawn):
    other = os.environ.get("JAX_XHOST_TEST_OTHER_PYTHON")
    if not other:
        pytest.skip("JAX_XHOST_TEST_OTHER_PYTHON does not name a Python with another JAX")
    group = spawn(route, devices=2, commands=[(sys.executable,), (other,)])
    ours, theirs = group.run(exchange_across_versions)
    assert ours != theirs
