"""A rollout that needs no compiling, for tests of the protocol, and an engine to drive it."""

import contextlib
import time

import jax.numpy as jnp
import numpy as np
import tiny_qwen
import tunix
from flax import nnx
from tunix.rl.rollout.base_rollout import BaseRollout, RolloutOutput

import jax_xhost.tunix
from harness import eventually
from harness.member import SECRET

CONFIG = tunix.RolloutConfig(return_logprobs=True)


class Stamp(nnx.Module):
    """A model whose weights all hold one number."""

    def __init__(self, number, size=4, dtype="float32"):
        self.w = nnx.Param(jnp.full(size, number, dtype))


class Echo(BaseRollout):
    """Completes "7" with the text "7 by NAME", the token 7, and its stamp as log-probability."""

    def __init__(self, name, model=None, before=lambda prompts: None):
        self.name, self._model, self._before = name, model or Stamp(-1), before

    def generate(self, prompts, rollout_config):
        self._before(prompts)
        (stamp,) = np.unique(self._model.w[...])
        return RolloutOutput(
            text=[f"{prompt} by {self.name}" for prompt in prompts],
            logits=None,
            tokens=[np.array([int(prompt)]) for prompt in prompts],
            left_padded_prompt_tokens=np.full((len(prompts), 1), rollout_config.seed),
            logprobs=[[float(stamp)] for _ in prompts],
        )

    def get_per_token_logps(self, prompt_tokens, completion_tokens):
        raise NotImplementedError

    def update_params(self, params, filter_types=None):
        nnx.update(self._model, params)

    def pad_id(self):
        return 0

    def eos_id(self):
        return 2

    def model(self):
        return self._model


def make_engine(me, model=None, config=CONFIG, address="127.0.0.1:0", **options):
    """Makes the engine as Tunix does, and tells the samplers where it is."""
    engine = jax_xhost.tunix.rollout_engine(address, secret=SECRET, **options)(
        rollout_actor=model or Stamp(0),
        tokenizer=tiny_qwen.Tokenizer(),
        mesh=None,
        rollout_config=config,
    )
    me.tell("address", engine.address)
    return contextlib.closing(engine)


def serve(me, rollout=None, **options):
    name = f"s{me.rank}"
    address = me.hear("address")
    jax_xhost.tunix.serve(rollout or Echo(name), address, secret=SECRET, name=name, **options)


def numbers(count):
    return [str(number) for number in range(count)]


def authors(output):
    return {text.split()[-1] for text in output.text}


def stamps(output):
    return {float(row[0]) for row in output.logprobs}


def wait_for(engine, *names):
    """Generates until just these samplers have joined."""

    def joined():
        engine.generate(numbers(len(names)), CONFIG)
        return sorted(engine.samplers()) == sorted(names)

    eventually(joined)


def announce_early(engine):
    """Has the samplers wait in a fetch of the next version, which is not published yet."""
    engine._weights.version += 1
    engine._announce()
    engine._weights.version -= 1
    time.sleep(1)


def wait_until_dropped():
    """For a sampler at work. Its receive of the next request ends when the trainer gives it up."""
    eventually(lambda: not jax_xhost.stats()["pending"], interval=0.02)


def dawdle(seed):
    random = np.random.default_rng(seed)
    return lambda prompts: time.sleep(random.random() / 100)
