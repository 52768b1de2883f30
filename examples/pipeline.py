"""Trains a small transformer with a 1F1B pipeline schedule, one stage in each process.

    jax-xhost run -n 4 examples/pipeline.py

Activations and gradients arrive in recycled slots, so they move while the stage computes and
no receive buffer is allocated after the start. The losses are compared with one process's.
"""

import collections
import functools
import sys
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_xhost

LAYERS, WIDTH, HEADS, VOCABULARY, LENGTH = 4, 64, 4, 32, 32
STEPS, MICROBATCHES, MICROBATCH, LEARNING_RATE = 6, 6, 4, 0.1

Params = dict[str, Any]


def initial_params(stage: int, stages: int) -> Params:
    random = np.random.default_rng(0)

    def matrix(rows: int, columns: int) -> Any:
        return random.normal(0, rows**-0.5, (rows, columns)).astype(np.float32)

    sizes = [(WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)]
    layers = [[matrix(*size) for size in sizes] for _ in range(LAYERS)]
    embed, head = matrix(VOCABULARY, WIDTH), matrix(WIDTH, VOCABULARY)
    params: Params = {"layers": layers[stage * LAYERS // stages : (stage + 1) * LAYERS // stages]}
    if stage == 0:
        params["embed"] = embed
    if stage == stages - 1:
        params["head"] = head
    return params


def batch(step: int) -> Any:
    """Microbatches of sequences that count upwards."""
    first = np.random.default_rng(step).integers(VOCABULARY, size=(MICROBATCHES, MICROBATCH, 1))
    return (first + np.arange(LENGTH + 1)) % VOCABULARY


def apply(params: Params, x: Any, tokens: jax.Array) -> Any:
    """One stage. The first one ignores `x`, and the last one returns the loss."""
    if "embed" in params:
        x = params["embed"][tokens[:, :-1]]
    for qkv, out, up, down in params["layers"]:
        heads = (jax.nn.standardize(x) @ qkv).reshape(MICROBATCH, LENGTH, 3 * HEADS, -1)
        attended = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=2), is_causal=True)
        x += attended.reshape(x.shape) @ out
        x += jax.nn.gelu(jax.nn.standardize(x) @ up) @ down
    if "head" in params:
        scores = jax.nn.log_softmax(jax.nn.standardize(x) @ params["head"])
        return -jnp.take_along_axis(scores, tokens[:, 1:, None], axis=-1).mean()
    return x


@jax.jit
def forward(params: Params, x: Any, tokens: jax.Array) -> Any:
    return jax.vjp(functools.partial(apply, tokens=tokens), params, x)


@jax.jit
def backward(pullback: Any, dy: Any, grads: Params) -> Any:
    new, dx = pullback(dy)
    return jax.tree.map(jnp.add, grads, new), dx


@jax.jit
def update(params: Params, grads: Params) -> Any:
    return jax.tree.map(lambda p, g: p - LEARNING_RATE / MICROBATCHES * g, params, grads)


def activations_on(stage: int) -> jax.ShapeDtypeStruct:
    sharding = jax.sharding.make_single_device_sharding(jax.local_devices(process_index=stage)[0])
    return jax.ShapeDtypeStruct((MICROBATCH, LENGTH, WIDTH), jnp.float32, sharding=sharding)


class Neighbour:
    """The stage before or after this one. Receives are posted ahead, into `depth` buffers."""

    def __init__(self, stage: int, depth: int) -> None:
        self._there = activations_on(stage)
        self._posted: collections.deque[jax_xhost.Transfer] = collections.deque()
        self._unposted = STEPS * MICROBATCHES
        self._free = jax_xhost.reserve([activations_on(jax.process_index())] * depth)
        self.addresses: set[int] = set()
        self._post()

    def send(self, array: jax.Array) -> None:
        jax_xhost.start_transfer(array, self._there)

    def receive(self) -> jax.Array:
        self._post()
        array: jax.Array = self._posted.popleft().result()
        self.addresses.add(array.unsafe_buffer_pointer())
        return array

    def recycle(self, array: jax.Array) -> None:
        """Call right after dispatching the last reader: later work will not hold up the slot."""
        self._free.append(jax_xhost.recycle(array))

    def _post(self) -> None:
        while self._free and self._unposted:
            self._posted.append(jax_xhost.start_transfer(self._there, self._free.pop()))
            self._unposted -= 1


def one_forward_one_backward(ahead: int) -> Iterator[tuple[str, int]]:
    """A stage runs `ahead` forward passes first, then alternates, then drains."""
    for i in range(MICROBATCHES + ahead):
        if i < MICROBATCHES:
            yield "forward", i
        if i >= ahead:
            yield "backward", i - ahead


def warm_up(params: Params, stage: int, stages: int) -> None:
    """On a GPU, a program's first run waits for posted receives. So run each one before any."""
    here = activations_on(stage)
    zeros = jnp.zeros(here.shape, here.dtype, device=here.sharding)
    _, pullback = forward(params, zeros if stage > 0 else None, batch(0)[0])
    dy = zeros if stage < stages - 1 else jnp.ones(())
    grads, _ = backward(pullback, dy, jax.tree.map(jnp.zeros_like, params))
    jax.block_until_ready(update(params, grads))
    for first in range(max(stage - 1, 0), min(stage + 1, stages - 1)):
        ends = [zeros if end == stage else activations_on(end) for end in (first, first + 1)]
        jax_xhost.warm_up(*ends)
        jax_xhost.warm_up(*reversed(ends))
    if stages > 1:
        jax_xhost.recycle(zeros)


def train(stage: int, stages: int) -> list[float]:
    """Runs one stage. The last one returns each step's loss."""
    ahead = stages - 1 - stage
    params = jax.device_put(initial_params(stage, stages), jax.local_devices()[0])
    warm_up(params, stage, stages)
    # An input lives until its backward pass; one more buffer of each kind is being filled.
    before = Neighbour(stage - 1, depth=ahead + 2) if stage > 0 else None
    after = Neighbour(stage + 1, depth=2) if ahead else None
    losses = []
    for step in range(STEPS):
        tokens, grads, saved, ys = batch(step), jax.tree.map(jnp.zeros_like, params), {}, []
        for direction, i in one_forward_one_backward(ahead):
            if direction == "forward":
                x = before.receive() if before else None
                y, pullback = forward(params, x, tokens[i])
                saved[i] = x, pullback
                if after:
                    after.send(y)
                else:
                    ys.append(y)
            else:
                x, pullback = saved.pop(i)
                dy = after.receive() if after else jnp.ones(())
                grads, dx = backward(pullback, dy, grads)
                if after:
                    after.recycle(dy)
                if before and x is not None:
                    before.recycle(x)
                    before.send(dx)
        params = update(params, grads)
        losses.append(sum(map(float, ys)) / MICROBATCHES)
    jax_xhost.synchronize()
    for name, neighbour in ("activations", before), ("gradients", after):
        if neighbour:
            print(f"{STEPS * MICROBATCHES} {name} arrived in {len(neighbour.addresses)} buffers")
    return losses


def main() -> None:
    jax.distributed.initialize()
    stage, stages = jax.process_index(), jax.process_count()
    if not 2 <= stages <= LAYERS:
        sys.exit(f"This model has {LAYERS} layers: run it with -n 2 to {LAYERS}")
    losses = train(stage, stages)
    if stage == stages - 1:
        alone = train(stage=0, stages=1)
        for step, (ours, theirs) in enumerate(zip(losses, alone, strict=True)):
            print(f"step {step}: loss {ours:.6f}, in one process {theirs:.6f}")
        if not np.allclose(losses, alone, rtol=1e-5):
            sys.exit("The pipeline's losses differ from one process's")


if __name__ == "__main__":
    main()
