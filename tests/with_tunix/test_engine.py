"""The engine and its samplers in real processes, with a rollout that only echoes."""

import concurrent.futures
import contextlib
import dataclasses
import itertools
import time

import echo
import jax
import numpy as np
import pytest
from echo import CONFIG, Echo, Stamp, authors, make_engine, numbers, serve, stamps, wait_for
from flax import nnx

import jax_xhost
import jax_xhost.tunix
from harness import captured_logs, compilations, eventually, in_background, stopwatch
from harness.member import SECRET


@pytest.mark.parametrize("batch_size", [None, 3])
def test_any_number_of_prompts_and_samplers_keeps_order_and_has_the_latest_weights(
    jobs, batch_size
):
    @jobs.run
    def _(me):
        if me.rank:
            me.hear(f"start s{me.rank}")
            return serve(me, Echo(f"s{me.rank}", before=echo.dawdle(me.rank)))
        names, stamp = [], 0
        with make_engine(me, batch_size=batch_size) as engine:
            for name in "s1", "s2", "s3":
                me.tell(f"start {name}")
                names.append(name)
                wait_for(engine, *names)
                seen, elapsed = set(), stopwatch()
                for count in [*range(1, 12), 64]:
                    for _ in range(count % 3):
                        stamp += 1
                        engine.update_params(nnx.state(Stamp(stamp)))
                    output = engine.generate(np.array(numbers(count)), CONFIG)
                    assert [text.split()[0] for text in output.text] == numbers(count)
                    assert np.concatenate(output.tokens).tolist() == list(range(count))
                    assert len(output.logprobs) == len(output.left_padded_prompt_tokens) == count
                    assert stamps(output) == {stamp}
                    seen |= authors(output)
                while seen != set(names):  # One may have been fetching all the while.
                    assert elapsed() < 30, seen
                    seen |= authors(engine.generate(numbers(len(names)), CONFIG))


def test_threads_that_update_at_once_each_publish_a_version(jobs):
    @jobs.run
    def _(me):
        if me.rank:
            return me.rank == 1 and serve(me)
        with make_engine(me) as engine, concurrent.futures.ThreadPoolExecutor(8) as threads:

            def update_and_generate(params):
                engine.update_params(params)
                return stamps(engine.generate(["1"], CONFIG))

            for stamp in range(1, 6):
                seen = threads.map(update_and_generate, [nnx.state(Stamp(stamp))] * 8)
                assert list(seen) == [{stamp}] * 8


def test_threads_share_the_samplers(jobs):
    @jobs.run
    def _(me):
        if me.rank:
            return serve(me, Echo(f"s{me.rank}", before=echo.dawdle(me.rank)))
        with make_engine(me) as engine, concurrent.futures.ThreadPoolExecutor(8) as threads:
            wait_for(engine, "s1", "s2", "s3")
            outputs = list(threads.map(lambda n: engine.generate([n], CONFIG), numbers(60)))
        assert [output.tokens[0][0] for output in outputs] == list(range(60))
        assert set().union(*map(authors, outputs)) == {"s1", "s2", "s3"}


def test_each_batch_has_its_own_seed_which_follows_from_the_configured_one(jobs):
    def seeds(me, seed):
        if me.rank:
            return me.rank == 1 and serve(me)
        config = dataclasses.replace(CONFIG, seed=jax.random.key(1) if seed == "key" else seed)
        with make_engine(me, batch_size=1) as engine:
            outputs = [engine.generate(numbers(3), config) for _ in range(2)]
        return [int(row[0]) for output in outputs for row in output.left_padded_prompt_tokens]

    first, again, *others = (jobs.run(seeds, seed)[0] for seed in (5, 5, None, "key"))
    assert first == again
    assert len({seed for run in (first, *others) for seed in run}) == 18


def test_long_prompts_of_ever_new_sizes_compile_nothing(jobs):
    @jobs.run
    def _(me):
        if me.rank:
            return me.rank == 1 and serve(me)
        with make_engine(me) as engine:
            wait_for(engine, "s1")
            with compilations() as compiled:
                for spaces in 10, 1000, 3_000_000:
                    prompt = " " * spaces + "7"
                    assert engine.generate([prompt], CONFIG).text == [f"{prompt} by s1"]
            assert not compiled


def test_weights_are_cast_to_the_rollouts_data_type(jobs):
    @jobs.run
    def _(me):
        if me.rank:
            return me.rank == 1 and serve(me, Echo("s1", Stamp(-1, dtype="bfloat16")))
        with make_engine(me, config=dataclasses.replace(CONFIG, data_type="bfloat16")) as engine:
            engine.update_params(nnx.state(Stamp(257)))
            assert stamps(engine.generate(["1"], CONFIG)) == {256}


def test_with_lora_the_base_travels_once(jobs):
    size = 1 << 20

    def model(number):
        stamp = Stamp(number, size)
        stamp.adapter = nnx.LoRAParam(jax.numpy.full(2, number, "float32"))
        return stamp

    @jobs.run
    def _(me):
        if me.rank == 1:
            serve(me, Echo("s1", own := model(-1)))
            assert own.adapter[0] == 3
            assert 4 * size < jax_xhost.stats()["bytes_received"] < 5 * size
        elif me.rank == 0:
            with make_engine(me, model(7)) as engine:
                for number in 1, 2, 3:
                    engine.update_params(nnx.state(model(number), nnx.LoRAParam))
                    assert stamps(engine.generate(["1"], CONFIG)) == {7}


def test_with_no_sampler_the_trainer_says_so_and_waits_under_the_timeout(jobs):
    @jobs.run
    def _(me):
        if me.rank:
            return me.rank == 1 and me.hear("timed out") and serve(me)
        with make_engine(me) as engine, captured_logs() as logs:
            jax_xhost.configure(timeout=1)
            elapsed = stopwatch()
            with pytest.raises(jax_xhost.TransferTimeout, match=r"has no sampler.*within 1 s"):
                engine.generate(["1"], CONFIG)
            assert elapsed() >= 1
            assert logs == [
                f"the trainer has no sampler, and waits for one to join at {engine.address}"
            ]
            jax_xhost.configure(timeout=60)
            me.tell("timed out", True)
            assert engine.generate(["2"], CONFIG).text == ["2 by s1"]


def test_closing_ends_a_wait_for_samplers(jobs):
    @jobs.run
    def _(me):
        if me.rank == 0:
            with make_engine(me) as engine, captured_logs() as logs:
                generating = in_background(engine.generate, ["1"], CONFIG)
                eventually(lambda: logs)
            with pytest.raises(ValueError, match="closed"):
                generating.result(10)
            with pytest.raises(ValueError, match="closed"):
                engine.update_params(nnx.state(Stamp(1)))


def test_a_frozen_sampler_loses_its_batch_and_comes_back_with_new_weights(jobs):
    @jobs.run
    def _(me):
        if me.rank:
            return me.rank < 3 and serve(me)
        with make_engine(me, answer_timeout=3) as engine, captured_logs() as logs:
            wait_for(engine, "s1", "s2")
            me.stop(1)
            assert engine.generate(numbers(2), CONFIG).text == ["0 by s2", "1 by s2"]
            assert any("s1 is lost" in line and "go to another" in line for line in logs), logs
            engine.update_params(nnx.state(Stamp(5)))
            assert stamps(engine.generate(["1"], CONFIG)) == {5}
            me.resume(1)
            wait_for(engine, "s1", "s2")
            output = engine.generate(numbers(2), CONFIG)
            assert (authors(output), stamps(output)) == ({"s1", "s2"}, {5})


def test_a_batch_that_no_sampler_finishes_is_given_up(jobs):
    @jobs.run
    def _(me):
        if me.rank:
            slow = Echo("s", before=lambda prompts: prompts == ["99"] and echo.wait_until_dropped())
            return serve(me, slow)
        with make_engine(me, answer_timeout=2) as engine:
            wait_for(engine, "s1", "s2", "s3")
            with pytest.raises(jax_xhost.TransferError, match=r"5 samplers.*answer_timeout"):
                engine.generate(["99"], CONFIG)
            wait_for(engine, "s1", "s2", "s3")


def test_a_rollouts_error_reaches_the_trainer_and_both_go_on(jobs):
    @jobs.run
    def _(me):
        if me.rank:
            return me.rank == 1 and serve(me)
        with make_engine(me, batch_size=1) as engine:
            with pytest.raises(RuntimeError, match="sampler s1 raised ValueError: invalid literal"):
                engine.generate(["1", "x", "3", "4"], CONFIG)
            assert engine.generate(["5"], CONFIG).text == ["5 by s1"]
            with pytest.raises(ValueError, match="no prompts"):
                engine.generate([], CONFIG)
            with pytest.raises(TypeError, match="of type bytes; pass a str"):
                engine.generate([b"1"], CONFIG)
            with pytest.raises(ValueError, match="differ from that at v"):
                engine.update_params({"v": np.ones(4)})


@pytest.mark.parametrize("fault", ["shape", "dtype", "tokenizer", "lora"])
def test_a_sampler_that_does_not_match_raises_and_training_goes_on(jobs, fault):
    def model():
        stamp = Stamp(0)
        if fault == "lora":
            stamp.adapter = nnx.LoRAParam(jax.numpy.ones(2))
        return stamp

    @jobs.run
    def _(me):
        if me.rank == 1:
            serve(me, Echo("s1", model()))
        elif me.rank == 2:
            wrong = {"shape": {"size": 5}, "dtype": {"dtype": "bfloat16"}}.get(fault, {})
            rollout = Echo("s2", Stamp(0, **wrong))
            if fault == "tokenizer":
                rollout.eos_id = lambda: 9
            kind = jax_xhost.MismatchError if wrong else ValueError
            text = {"tokenizer": "same tokenizer", "lora": "same LoRA"}.get(fault, "data_type")
            with pytest.raises(kind, match=text):
                serve(me, rollout)
        elif me.rank == 0:
            with make_engine(me, model()) as engine, captured_logs() as logs:
                while not any("s2 is lost: it could not take the weights" in x for x in logs):
                    assert authors(engine.generate(numbers(2), CONFIG)) == {"s1"}


def test_samplers_that_keep_failing_do_not_keep_the_trainer_waiting(jobs):
    @jobs.run
    def _(me):
        if me.rank == 1:
            for _ in range(6):
                with pytest.raises(jax_xhost.MismatchError):
                    serve(me, Echo("s1", Stamp(0, size=5)))
        elif me.rank == 0:
            giving_up = pytest.raises(jax_xhost.TransferError, match=r"and fails.*MismatchError")
            with make_engine(me) as engine, giving_up:
                engine.generate(["1"], CONFIG)


def test_samplers_that_fail_by_turns_do_not_keep_the_trainer_waiting(jobs):
    """One is back before the other is lost, so the trainer is never without a sampler."""

    @jobs.run
    def _(me):
        if me.rank in (1, 2):
            rollout, deadline = Echo("s"), time.monotonic() + 60

            def take_too_long(params):
                assert time.monotonic() < deadline, "the trainer is still waiting"
                echo.wait_until_dropped()

            rollout.update_params = take_too_long
            me.hear("generating")
            time.sleep(0.5 * me.rank)
            with contextlib.suppress(jax_xhost.TransferTimeout):  # It may not hear of the closing.
                serve(me, rollout, timeout=8)
        elif me.rank == 0:
            giving_up = pytest.raises(jax_xhost.TransferError, match=r"and fails.*answer_timeout")
            with make_engine(me, answer_timeout=1) as engine, captured_logs() as logs, giving_up:
                me.tell("generating")
                engine.generate(["1"], CONFIG)
            assert sum("is lost" in line for line in logs) <= 12  # Six times for each of the two.


def test_a_rollout_that_leaves_a_prompt_out_shifts_no_completion(jobs):
    @jobs.run
    def _(me):
        if me.rank:
            forgetful = Echo("s1", before=lambda prompts: "2" in prompts and prompts.remove("2"))
            return me.rank == 1 and serve(me, forgetful)
        with make_engine(me, batch_size=2) as engine:
            with pytest.raises(RuntimeError, match=r"1 rows of \w+ for 2 prompts"):
                engine.generate(numbers(6), CONFIG)
            assert engine.generate(["5"], CONFIG).text == ["5 by s1"]


def test_a_long_call_outlasts_any_number_of_samplers_that_make_progress(jobs):
    """The only sampler leaves during each of its second batches."""

    @jobs.run
    def _(me):
        if me.rank == 1:
            batches = itertools.count(1)

            def leave_at_times(prompts):
                if next(batches) % 2 == 0:
                    raise SystemExit

            for _ in range(7):
                with pytest.raises(SystemExit):
                    serve(me, Echo("s1", before=leave_at_times))
                time.sleep(0.2)  # For the trainer to find that it has none.
            serve(me)
        elif me.rank == 0:
            with make_engine(me, batch_size=1) as engine:
                assert engine.generate(numbers(8), CONFIG).text == [f"{n} by s1" for n in range(8)]


def vanish(engine):
    """Hangs up with no farewell, as a killed trainer does, and spares the test a new process."""
    while samplers := engine._pool._samplers:
        samplers.pop().close()
    engine.close()


def test_a_sampler_takes_the_weights_of_a_restarted_trainer(jobs):
    """The second run's versions are lower than the first's."""

    @jobs.run
    def _(me):
        if me.rank:
            return me.rank == 1 and serve(me)
        engine = make_engine(me).thing
        for stamp in range(1, 4):
            engine.update_params(nnx.state(Stamp(stamp)))
            assert stamps(engine.generate(["1"], CONFIG)) == {stamp}
        vanish(engine)
        with make_engine(me, Stamp(9), address=engine.address) as restarted:
            assert stamps(restarted.generate(["1"], CONFIG)) == {9}


def test_a_sampler_that_waits_for_weights_notices_that_the_trainer_has_gone(jobs):
    @jobs.run
    def _(me):
        if me.rank:
            return me.rank == 1 and serve(me, timeout=float("inf"))
        engine = make_engine(me).thing
        wait_for(engine, "s1")
        echo.announce_early(engine)
        vanish(engine)
        with make_engine(me, Stamp(9), address=engine.address, timeout=20) as restarted:
            assert stamps(restarted.generate(["1"], CONFIG)) == {9}


def test_a_sampler_that_freezes_in_a_fetch_does_not_hold_up_closing(jobs):
    size = 1 << 23  # More than the buffers on the way can hold.

    @jobs.run
    def _(me):
        if me.rank:
            model = Stamp(-1, size)
            while me.rank == 1 and model.w[0] != 9:  # It may or may not hear of the closing.
                serve(me, Echo("s1", model))
            return
        with make_engine(me, Stamp(0, size)) as engine:
            wait_for(engine, "s1")
            echo.announce_early(engine)
            me.stop(1)
            engine.update_params(nnx.state(Stamp(1, size)))
            time.sleep(0.5)
            elapsed = stopwatch()
        assert elapsed() < 30  # The publisher's timeout is 60 s.
        me.resume(1)
        with make_engine(me, Stamp(9, size), address=engine.address) as restarted:
            assert stamps(restarted.generate(["1"], CONFIG)) == {9}


def test_an_idle_sampler_joins_again(jobs):
    @jobs.run
    def _(me):
        if me.rank == 1:
            with captured_logs() as logs:
                serving = in_background(
                    jax_xhost.tunix.serve,
                    *(Echo("s1"), me.hear("address")),
                    secret=SECRET,
                    idle_timeout=2,
                )
                eventually(lambda: any("no request for 2 s" in line for line in logs))
            me.tell("left")
            serving.result(60)
        elif me.rank == 0:
            with make_engine(me) as engine:
                engine.generate(["1"], CONFIG)
                me.hear("left")
                assert engine.generate(["2"], CONFIG).text == ["2 by s1"]


@pytest.mark.parametrize(
    "option",
    [{"batch_size": 0}, {"timeout": "soon"}, {"answer_timeout": -1}, {"weights_port": 70000}],
    ids=str,
)
def test_a_bad_option_is_refused_at_once(option):
    with pytest.raises(ValueError, match=f"^{next(iter(option))} is .*; pass"):
        jax_xhost.tunix.rollout_engine("127.0.0.1:0", secret=SECRET, **option)


def test_serve_refuses_what_is_no_rollout():
    with pytest.raises(TypeError, match="rollout is a Stamp; pass a Tunix rollout"):
        jax_xhost.tunix.serve(Stamp(0), "127.0.0.1:0", secret=SECRET)


def test_a_printed_config_does_not_show_the_secret():
    assert SECRET not in repr(jax_xhost.tunix.rollout_engine("127.0.0.1:0", secret=SECRET))
