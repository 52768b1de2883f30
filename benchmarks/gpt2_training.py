"""Trains GPT-2 with AdamW on float32 weights, in the tree of `examples/gpt2_trees.py`."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from pydoc_data import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from gpt2_trees import HEAD_WIDTH, Tree

LEARNING_RATE = 1e-5
SEQUENCES, LENGTH = 4, 64  # Of a batch.
_LONGEST_TOKEN = 16  # Characters.


def tokens_of(text: str, vocabulary: Path) -> list[int]:
    """Takes the longest token that fits, which on English is nearly what GPT-2's tokenizer does."""
    numbers = json.loads(vocabulary.read_text())
    text = " ".join(text.split()).replace(" ", "\u0120")  # As the vocabulary writes a space.
    tokens, at = [], 0
    while at < len(text):
        candidates = (text[at : at + length] for length in range(_LONGEST_TOKEN, 0, -1))
        token = next(filter(numbers.__contains__, candidates), None)
        tokens += [numbers[token]] if token else []
        at += len(token) if token else 1
    return tokens


def steps(params: Tree, vocabulary: Path) -> Iterator[tuple[Tree, float]]:
    """The weights and the loss after each step. The text is the help that comes with Python."""
    tokens = np.array(tokens_of(" ".join(topics.topics.values()), vocabulary), np.int32)
    optimizer, dice = optax.adamw(LEARNING_RATE), np.random.default_rng(0)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Tree, state: Any, batch: jax.Array) -> tuple[Any, Any, jax.Array]:
        loss, gradients = jax.value_and_grad(_loss)(params, batch)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    state = jax.device_put(optimizer.init(params), jax.devices()[0])
    while True:
        starts = dice.integers(len(tokens) - LENGTH, size=(SEQUENCES, 1))
        params, state, loss = step(params, state, tokens[starts + np.arange(LENGTH + 1)])
        yield params, float(loss)


def _loss(params: Tree, batch: jax.Array) -> Any:
    def norm(p: Tree, x: Any) -> Any:
        return jax.nn.standardize(x) * p["weight"] + p["bias"]

    def dense(p: Tree, x: Any) -> Any:
        return x @ p["weight"] + p["bias"]

    def layer(x: Any, p: Tree) -> tuple[Any, None]:
        heads = (*x.shape[:2], -1, min(HEAD_WIDTH, x.shape[-1]))
        q, k, v = (dense(p[name], norm(p["ln_1"], x)).reshape(heads) for name in "qkv")
        x += dense(p["out"], jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
        return x + dense(p["down"], jax.nn.gelu(dense(p["up"], norm(p["ln_2"], x)))), None

    embedded = params["tokens"][batch[:, :-1]] + params["places"][:LENGTH]
    logits = norm(params["norm"], jax.lax.scan(layer, embedded, params["blocks"])[0])
    logits @= params["tokens"].T
    return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]))
