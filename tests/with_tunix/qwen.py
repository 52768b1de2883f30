"""Tunix's own learner and rollout on the example's model, with probes into the samplers."""

import jax
import numpy as np
import optax
import tiny_qwen
import tunix
from flax import nnx
from jax.experimental import multihost_utils
from tunix.rl.rollout.base_rollout import CacheConfig, RolloutOutput
from tunix.rl.rollout.vanilla_rollout import VanillaRollout

import jax_xhost.tunix
from harness.member import SECRET

CONFIG = tunix.RolloutConfig(max_prompt_length=4, max_tokens_to_generate=6, return_logprobs=True)
DEADLINE = 400  # For compiling on a loaded machine.
MESHES = {1: (1, 2), 2: (1, 1), 3: (2, 1)}  # By rank.
PROMPTS = ["1a", "22b", "3c", "4a"]
PROBE = "probe"
_TOKENS = np.arange(3, 11)[None]


@jax.jit
def _logits(graph, state):
    mask = np.tril(np.ones((1, 8, 8), bool))
    return nnx.merge(graph, state)(_TOKENS, np.arange(8)[None], None, mask)[0]


def _whole(array):
    if array.is_fully_addressable:
        return np.asarray(array)
    return multihost_utils.process_allgather(array, tiled=True)


def exact_logits(model):
    """From a copy of its weights on one device, where no sum is split."""
    graph, state = nnx.split(model)
    return np.asarray(_logits(graph, jax.tree.map(_whole, state)))


def logits_of(model):
    """Those on the model's own mesh, and the exact ones."""
    return np.stack([_whole(_logits(*nnx.split(model))), exact_logits(model)])


class Probed(VanillaRollout):
    """Answers a batch of PROBE with its name and its logits, and counts its other batches."""

    def __init__(self, name, model, before=lambda: None):
        cache = CacheConfig(cache_size=32, num_layers=1, num_kv_heads=2, head_dim=16)
        super().__init__(model, tiny_qwen.Tokenizer(), cache)
        self.name, self.batches, self._before = name, 0, before

    def generate(self, prompts, rollout_config, **options):
        if prompts and prompts[0] == PROBE:
            rows, logits = len(prompts), logits_of(self.model())
            tokens = np.ones((rows, 1))
            return RolloutOutput([self.name] * rows, [logits] * rows, tokens, tokens, None)
        self.batches += 1
        self._before()
        return super().generate(prompts, rollout_config, **options)


def probe(engine, names):
    """Returns the logits of each answer, until all these samplers have answered."""
    answers, missing = [], set(names)
    while missing:
        output = engine.rollout.generate([PROBE] * 8 * len(names), CONFIG)
        answers += output.logits[::8]  # One from each batch.
        missing -= set(output.text)
    return answers


def make_engine(me, mesh, steps, lora=False, offload=False, overlap=False, **training):
    rollout_mesh = jax.sharding.Mesh([], ("fsdp",)) if overlap else mesh
    config = tunix.ClusterConfig(
        role_to_mesh={tunix.Role.ACTOR: mesh, tunix.Role.ROLLOUT: rollout_mesh},
        rollout_engine=jax_xhost.tunix.rollout_engine("127.0.0.1:0", secret=SECRET, batch_size=8),
        rollout_config=CONFIG,
        training_config=tunix.RLTrainingConfig(
            actor_optimizer=optax.adam(0.01), max_steps=steps, eval_every_n_steps=steps, **training
        ),
        offload_to_cpu=offload,
        gc_collect_after_weight_sync=False,
    )
    actor = tiny_qwen.model(mesh, lora=lora)
    engine = tunix.RLEngine(actor=actor, tokenizer=tiny_qwen.Tokenizer(), cluster_config=config)
    me.tell("address", engine.rollout.address)
    return engine


def train(engine, steps, before_step):
    """Runs GRPO, and returns the completions of each call of the reward function."""
    seen = []

    def reward(prompts, completions, **_):
        seen.append(list(completions))
        return [completion.count("a") for completion in completions]

    def batches():
        for step in range(steps):
            before_step(step)
            yield {"prompts": np.array(PROMPTS)}
        before_step(steps)  # Tunix gets here if its max_steps is higher.

    learner = tunix.GRPOLearner(engine, tunix.GRPOConfig(num_generations=8, beta=0.0), reward)
    learner.train(batches())
    return seen
