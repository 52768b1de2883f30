"""Conversions between a trainer's tree and a sampler's, and what they must give."""

import jax
import jax.numpy as jnp
import numpy as np

LAYERS, WIDTH = 3, 8


def trainer_tree(seed=0):
    """Multiples of 1/8, on which every conversion here is exact however it is fused."""
    random = np.random.default_rng(seed)

    def values(*shape):
        return random.integers(-64, 64, shape).astype(np.float32) / 8

    return {
        "blocks": {name: values(LAYERS, WIDTH, WIDTH) for name in "qkv"},
        "embed": values(2 * WIDTH, WIDTH),
        "lora": {"a": values(2 * WIDTH, 2), "b": values(2, WIDTH)},
        "norms": [values(WIDTH) for _ in range(LAYERS)],
    }


def quantize(w):
    scale = jnp.exp2(jnp.ceil(jnp.log2(jnp.abs(w).max(axis=0) + 1))).round() / 128
    return {"values": jnp.round(w / scale).astype(jnp.int8), "scale": scale}


def fuse(p):
    fused = [jnp.concatenate([p["blocks"][n][i].T for n in "qkv"]) for i in range(LAYERS)]
    return [{"qkv": w.astype(jnp.bfloat16)} for w in fused]


CONVERSIONS = {
    "unstack": lambda p: [{n: w[i] for n, w in p["blocks"].items()} for i in range(LAYERS)],
    "stack": lambda p: jnp.stack(p["norms"]),
    "fuse": fuse,
    "split": lambda p: dict(zip(("up", "gate"), jnp.split(p["embed"], 2), strict=True)),
    "pad": lambda p: jnp.pad(p["embed"], ((0, 4), (0, 0))),
    "repeat heads": lambda p: jnp.repeat(p["blocks"]["k"].reshape(-1, 2, WIDTH // 2), 2, axis=1),
    "quantize": lambda p: quantize(p["embed"]),
    "narrow": lambda p: p["embed"].astype(jnp.int4),
    "merge": lambda p: p["embed"] + p["lora"]["a"] @ p["lora"]["b"],
    "rename": lambda p: {"table": p["embed"], "scales": p["norms"]},
    "constant": lambda p: {"bias": jnp.arange(4.0), "empty": jnp.zeros((0, 2))},
    "reduce": lambda p: jax.tree.map(jnp.sum, p["blocks"]),
}


def combined(names):
    return lambda p: {name: CONVERSIONS[name](p) for name in names}


def expected(convert, values):
    return jax.tree.map(np.array, jax.jit(convert)(values))
