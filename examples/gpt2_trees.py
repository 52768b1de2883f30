"""GPT-2 as a trainer holds it and as a sampler does, and the function from one to the other."""

from typing import Any

import gpt2
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

Tree = dict[str, Any]
MATRICES = {"out": "attn.c_proj", "up": "mlp.c_fc", "down": "mlp.c_proj"}
HEAD_WIDTH = 64


def load_for_trainer(path: str) -> Tree:
    """Float32, with the layers stacked for `scan`, and q, k and v apart. Split over all devices."""
    layers = range(_count_layers(path))
    file = safetensors.numpy.load_file(path)

    def stacked(module: str, part: str) -> Any:
        return np.stack([file[f"h.{i}.{module}.{part}"] for i in layers])

    blocks: Tree = {name: {} for name in ("q", "k", "v", "ln_1", "ln_2", *MATRICES)}
    for part in "weight", "bias":
        for name, third in zip("qkv", np.split(stacked("attn.c_attn", part), 3, -1), strict=True):
            blocks[name][part] = third
        for name, module in (MATRICES | {"ln_1": "ln_1", "ln_2": "ln_2"}).items():
            blocks[name][part] = stacked(module, part)
    norm = {part: file[f"ln_f.{part}"] for part in ("weight", "bias")}
    tree = {"tokens": file["wte.weight"], "places": file["wpe.weight"], "norm": norm}
    placed: Tree = jax.tree.map(
        lambda x: jax.device_put(x, gpt2.split(x.shape, jax.devices(), [-1]).sharding),
        tree | {"blocks": blocks},
    )
    return placed


def to_sampler(params: Tree) -> Tree:
    """Bfloat16, with a list of layers, q, k and v fused, and matrices transposed."""

    def layer(i: int) -> Tree:
        block: Tree = jax.tree.map(lambda stack: stack[i].T, params["blocks"])
        block["qkv"] = jax.tree.map(lambda *x: jnp.concatenate(x), *map(block.pop, "qkv"))
        return block

    layers = [layer(i) for i in range(len(params["blocks"]["q"]["bias"]))]
    tree = {"wte": params["tokens"], "wpe": params["places"], "ln_f": params["norm"]}
    cast: Tree = jax.tree.map(lambda x: x.astype(jnp.bfloat16), tree | {"layers": layers})
    return cast


def zeros_for_sampler(path: str) -> Tree:
    """Each layer's matrices are split by rows, and the rest is replicated."""
    shapes = gpt2.shapes(path)

    def zeros(shape: gpt2.Shape, axes: list[int]) -> jax.Array:
        where = gpt2.split(shape, jax.devices(), axes).sharding
        return jnp.zeros(shape, jnp.bfloat16, device=where)

    def module(name: str) -> Tree:
        weight, bias = shapes[f"{name}.weight"][::-1], shapes[f"{name}.bias"]
        return {"weight": zeros(weight, [0] * (len(weight) - 1)), "bias": zeros(bias, [])}

    modules = MATRICES | {"qkv": "attn.c_attn", "ln_1": "ln_1", "ln_2": "ln_2"}
    layers = [
        {name: module(f"h.{i}.{stored}") for name, stored in modules.items()}
        for i in range(_count_layers(path))
    ]
    tables = {name: zeros(shapes[f"{name}.weight"], []) for name in ("wte", "wpe")}
    return tables | {"ln_f": module("ln_f"), "layers": layers}


def _count_layers(path: str) -> int:
    return sum(name.endswith(".ln_1.weight") for name in gpt2.shapes(path))


def logits(weights: Tree, tokens: Any) -> Any:
    """For the next token. On one device, so that sums run in one order whatever the shardings."""
    return np.asarray(_logits(jax.device_put(weights, jax.devices()[0]), tokens))


@jax.jit
def _logits(weights: Tree, tokens: jax.Array) -> jax.Array:
    def norm(p: Tree, x: Any) -> Any:
        return jax.nn.standardize(x) * p["weight"] + p["bias"]

    def dense(p: Tree, x: Any) -> Any:
        return x @ p["weight"].T + p["bias"]

    x = weights["wte"][tokens].astype(jnp.float32) + weights["wpe"][: len(tokens)]
    for p in weights["layers"]:
        qkv = dense(p["qkv"], norm(p["ln_1"], x))
        heads = qkv.reshape(len(tokens), -1, min(HEAD_WIDTH, x.shape[-1]))
        attended = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=1), is_causal=True)
        x += dense(p["out"], attended.reshape(x.shape))
        x += dense(p["down"], jax.nn.gelu(dense(p["up"], norm(p["ln_2"], x))))
    scores: jax.Array = weights["wte"] @ norm(weights["ln_f"], x[-1])
    return scores
