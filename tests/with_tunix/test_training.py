"""Tunix's GRPOLearner and VanillaRollout on a small Qwen3, in separate jobs."""

import dataclasses
import itertools
import re
import time
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
import qwen
import tiny_qwen
from echo import announce_early, make_engine, serve
from qwen import CONFIG, DEADLINE, MESHES, Probed

import jax_xhost.tunix
from harness import captured_logs, eventually, in_background, manual
from harness.member import SECRET
from test_readme import DOCS

ALL = ("s1", "s2", "s3")


def sampler(me, lora=False, **options):
    """Its weights, the base's too, differ from the trainer's at first."""
    model = tiny_qwen.model(tiny_qwen.mesh(*MESHES[me.rank]), seed=me.rank, lora=lora)
    return Probed(f"s{me.rank}", model, **options)


@pytest.mark.parametrize("lora", [False, True], ids=["all weights", "lora"])
def test_after_every_update_each_sampler_has_the_trainers_logits(jobs, lora):
    steps = 4

    def body(me):
        if me.rank:
            rollout = sampler(me, lora)
            serve(me, rollout, timeout=DEADLINE)
            return rollout.batches
        engine, history = qwen.make_engine(me, tiny_qwen.mesh(4, 1), steps + 1, lora), []

        def compare(step):
            history.append(expected := qwen.logits_of(engine.actor_trainer.model))
            for on_its_mesh, on_one_device in qwen.probe(engine, ALL):
                np.testing.assert_array_equal(on_one_device, expected[1])
                np.testing.assert_allclose(on_its_mesh, expected[0], atol=1e-5, rtol=0)

        completions = qwen.train(engine, steps, compare)
        assert [len(step) for step in completions] == [32] * steps
        assert len(history) == steps + 1
        assert all(np.abs(new - old).max() > 0.01 for old, new in itertools.pairwise(history))

    _, *batches = jobs.run(body, deadline=DEADLINE)
    assert sum(batches) == 4 * steps and min(batches) > 0


@pytest.mark.parametrize("setting", ["plain", "overlap", "offload"])
def test_all_mini_batches_of_a_step_come_from_the_steps_first_weights(jobs, setting):
    steps = 2

    def body(me):
        if me.rank == 2:
            seen = []
            rollout = sampler(me, before=lambda: seen.append(qwen.exact_logits(rollout.model())))
            serve(me, rollout, timeout=DEADLINE)
            return seen
        if me.rank == 0:
            options = {"overlap": setting == "overlap", "offload": setting == "offload"}
            engine = qwen.make_engine(me, tiny_qwen.mesh(4, 1), 9, mini_batch_size=2, **options)
            history, rollout = [], engine.rollout

            def record(step):
                history.append(qwen.exact_logits(engine.actor_trainer.model))

            with mock.patch.object(rollout, "update_params", wraps=rollout.update_params) as update:
                qwen.train(engine, steps, record)
            if setting == "overlap":
                assert update.call_count == steps
            return history

    history, _, seen, _ = jobs.run(body, deadline=DEADLINE)
    assert np.abs(history[1] - history[0]).max() > 0.01
    np.testing.assert_array_equal(seen, np.repeat(history[:steps], 4, axis=0))


def test_a_resumed_trainer_gives_the_samplers_its_checkpoints_weights(jobs, tmp_path):
    def body(me):
        if me.rank:
            return me.rank == 2 and serve(me, sampler(me), timeout=DEADLINE)
        engine = qwen.make_engine(
            me, tiny_qwen.mesh(4, 1), 1, checkpoint_root_directory=str(tmp_path)
        )
        first = qwen.probe(engine, ["s2"])[0][1]
        if engine.actor_trainer.train_steps:
            engine.close()
        else:
            qwen.train(engine, 1, lambda step: None)
        return first, qwen.exact_logits(engine.actor_trainer.model)

    (initial, trained), (resumed, _) = (jobs.run(body, deadline=DEADLINE)[0] for _ in range(2))
    assert np.abs(trained - initial).max() > 0.01
    np.testing.assert_array_equal(resumed, trained)


def test_outputs_equal_those_of_a_rollout_in_the_trainers_own_process(jobs):
    def body(me):
        if me.rank:
            return me.rank == 3 and serve(me, sampler(me), timeout=DEADLINE)
        model = tiny_qwen.model(tiny_qwen.mesh(1, 1))
        local, greedy = tiny_qwen.rollout(model), dataclasses.replace(CONFIG, top_p=None)
        texts = ["1a", "22b", "3", "444444c"]  # The last is above max_prompt_length.
        tokens = [local.generate(texts, greedy).left_padded_prompt_tokens[i, -2:] for i in range(4)]
        with make_engine(me, model, batch_size=3) as engine:
            for prompts, options in (None, {"prompt_token_ids": tokens}), (texts, {}):
                found = engine.generate(prompts, greedy, **options)
                expected = local.generate(prompts, greedy, **options)
                assert found.text == expected.text
                for name in "tokens", "logprobs", "left_padded_prompt_tokens", "prompt_lengths":
                    for ours, theirs in zip(
                        getattr(found, name), getattr(expected, name), strict=True
                    ):
                        np.testing.assert_allclose(ours, theirs, atol=1e-5)

            rows = jnp.asarray(np.random.default_rng(0).integers(3, 16, (2, 4, 5)))
            np.testing.assert_allclose(
                engine.get_per_token_logps(*rows), local.get_per_token_logps(*rows), atol=1e-5
            )

    jobs.run(body, deadline=DEADLINE)


def test_a_rollout_serves_again_after_its_trainer_closed_during_a_fetch(jobs):
    def body(me):
        if me.rank == 2:
            rollout = sampler(me)
            for run in range(2):
                address = me.hear(f"run {run}")
                jax_xhost.tunix.serve(rollout, address, secret=SECRET, timeout=DEADLINE)
        elif me.rank == 0:
            for run in range(2):
                model = tiny_qwen.model(tiny_qwen.mesh(1, 1), seed=run)
                with make_engine(me, model) as engine:
                    me.tell(f"run {run}", engine.address)
                    (found,) = engine.generate([qwen.PROBE], CONFIG).logits
                    np.testing.assert_array_equal(found[1], qwen.exact_logits(model))
                    announce_early(engine)

    jobs.run(body, deadline=DEADLINE)


def test_the_guide_runs(jobs, tmp_path):
    manual.run_together(jobs, manual.programs_of(DOCS / "guides/tunix.md"), tmp_path)


def test_training_outlives_its_samplers(jobs):
    """s1 is killed in its second batch, and later s2. Only then does s3 start."""
    steps = 6

    def body(me):
        def hang_if_doomed():
            if rollout.batches == {1: 2, 2: 9}.get(me.rank):
                me.tell(f"s{me.rank} generates")
                time.sleep(DEADLINE)

        if me.rank:
            rollout = sampler(me, before=hang_if_doomed)
            if me.rank == 3:
                me.hear("none is left")
            serve(me, rollout, timeout=DEADLINE)
            return rollout.batches
        engine = qwen.make_engine(me, tiny_qwen.mesh(4, 1), steps)
        qwen.probe(engine, ALL[:2])

        def check_last(step):
            if step == steps - 1:
                expected = qwen.exact_logits(engine.actor_trainer.model)
                np.testing.assert_array_equal(qwen.probe(engine, ["s3"])[0][1], expected)

        with captured_logs() as logs:
            training = in_background(qwen.train, engine, steps, check_last)
            for rank in 1, 2:
                me.hear(f"s{rank} generates")
                me.kill(rank)
                eventually(lambda: f"s{rank} is lost" in "".join(logs))  # noqa: B023
            eventually(lambda: any("has no sampler" in line for line in logs))
            me.tell("none is left")
            assert [len(step) for step in training.result(DEADLINE)] == [32] * steps
        lost = re.findall(r"sampler (\w+) is lost: .*its prompts go to another", "\n".join(logs))
        assert lost == ["s1", "s2"], logs

    try:
        assert jobs.run(body, deadline=DEADLINE)[3] == 4 * steps - 1 - 8
    finally:
        jobs.close()
