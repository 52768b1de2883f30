"""A trainer and a sampler of two processes each, and a second sampler of one."""

from unittest import mock

import numpy as np
import pytest
import qwen
import tiny_qwen
from echo import CONFIG, Echo, make_engine, serve
from jax.experimental import multihost_utils
from qwen import DEADLINE, Probed

import jax_xhost
from harness import ROUTES, Group


@pytest.fixture(scope="module")
def wide_jobs(environment):
    group = Group(ROUTES["shm"], jobs=[2, 2, 1], env=environment)
    yield group
    group.close()


def test_a_sampler_joins_again_as_a_whole_if_one_process_misses_a_request(wide_jobs):
    receive, requests = jax_xhost.Link.receive, []

    def miss_the_second(link, *args, **options):
        transfer = receive(link, *args, **options)
        if options.get("sharding") == "host":
            requests.append(transfer)
        if transfer not in requests[1:2]:
            return transfer

        def result(timeout):
            transfer.result()
            raise TimeoutError

        return mock.Mock(wraps=transfer, result=result)

    def body(me):
        if me.job == 0:
            with make_engine(me) as engine:
                assert engine.generate(["1"], CONFIG).text == ["1 by s"]
        elif me.job == 1:
            rollout = Echo("s", before=lambda _: multihost_utils.sync_global_devices("generate"))
            patch = miss_the_second if me.rank == 3 else receive
            with mock.patch.object(jax_xhost.Link, "receive", patch):
                serve(me, rollout)

    wide_jobs.run(body, deadline=DEADLINE)


def test_training_goes_on_when_the_second_sampler_is_killed_while_it_generates(wide_jobs):
    steps = 3

    def body(me):
        if me.job == 2:
            model = tiny_qwen.model(tiny_qwen.mesh(1, 1))
            serve(me, Probed("s4", model, before=lambda: me.kill(me.rank)), timeout=DEADLINE)
        elif me.job == 1:
            rollout = Probed("s2", tiny_qwen.model(tiny_qwen.mesh(1, 2), seed=1))
            serve(me, rollout, timeout=DEADLINE)
            return rollout.batches
        else:
            jax_xhost.configure(timeout=DEADLINE)
            engine = qwen.make_engine(me, tiny_qwen.mesh(2, 1), steps)

            def compare(step):
                expected = qwen.logits_of(engine.actor_trainer.model)
                for found in qwen.probe(engine, ["s2"] if step else ["s2", "s4"]):
                    np.testing.assert_array_equal(found[1], expected[1])

            return qwen.train(engine, steps, compare)

    first, second, *batches, killed = wide_jobs.run(body, deadline=DEADLINE)
    assert first == second and [len(step) for step in first] == [32] * steps
    assert (batches, killed) == ([4 * steps] * 2, None)
