"""A Qwen3 that trains on a CPU in seconds, and its tokenizer. Nothing here uses jax_xhost."""

from typing import Any

import jax
import numpy as np
import qwix
from flax import nnx
from tunix.models.qwen3 import model as qwen3
from tunix.rl.rollout.base_rollout import CacheConfig
from tunix.rl.rollout.vanilla_rollout import VanillaRollout

ALPHABET = "0123456789abc"
CACHE_SIZE = 32


class Tokenizer:
    """A token for each character, after three special ones."""

    def encode(self, text: str) -> list[int]:
        return [3 + ALPHABET.index(character) for character in text]

    def decode(self, tokens: list[int]) -> str:
        return "".join(ALPHABET[token - 3] for token in tokens if token >= 3)

    def pad_id(self) -> int:
        return 0

    def bos_id(self) -> int:
        return 1

    def eos_id(self) -> int:
        return 2


def mesh(fsdp: int, tp: int) -> jax.sharding.Mesh:
    devices = np.array(jax.devices()[: fsdp * tp])
    return jax.sharding.Mesh(devices.reshape(fsdp, tp), ("fsdp", "tp"))


def model(
    mesh: jax.sharding.Mesh, seed: int = 0, lora: bool = False, dtype: Any = "float32"
) -> Any:
    """Random weights, which are sharded as Tunix's Qwen3 asks."""
    config = qwen3.ModelConfig(
        num_layers=1,
        vocab_size=3 + len(ALPHABET),
        embed_dim=32,
        hidden_dim=64,
        num_heads=2,
        head_dim=16,
        num_kv_heads=2,
        rope_theta=10_000,
        norm_eps=1e-6,
        dtype=dtype,
        param_dtype=dtype,
    )

    def build() -> Any:
        made = qwen3.Qwen3(config, rngs=nnx.Rngs(0))
        if lora:
            adapters = qwix.LoraProvider(module_path=".*_proj", rank=4, alpha=8.0)
            inputs = made.get_model_input()
            made = qwix.apply_lora_to_model(made, adapters, rngs=nnx.Rngs(0), **inputs)
        return made

    # NumPy draws the values, since compiling the initializers would take longer than training.
    graph, shapes = nnx.split(nnx.eval_shape(build))
    random = np.random.default_rng(seed)

    def draw(shape: jax.ShapeDtypeStruct) -> Any:
        values = random.normal(0, 0.1, shape.shape) if shape.ndim > 1 else np.ones(shape.shape)
        return values.astype(shape.dtype)

    shardings = nnx.get_named_sharding(shapes, mesh)
    return nnx.merge(graph, jax.device_put(jax.tree.map(draw, shapes), shardings))


def rollout(model: Any) -> Any:
    """Tunix's own sampler for the model."""
    config = model.config
    cache = CacheConfig(
        cache_size=CACHE_SIZE,
        num_layers=config.num_layers,
        num_kv_heads=config.num_kv_heads,
        head_dim=config.head_dim,
    )
    return VanillaRollout(model, Tokenizer(), cache)
