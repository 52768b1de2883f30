"""A real training step: a small transformer in three stages, one in each process.

All processes run the same program, as users write it. Only the function that moves an array from
one stage to the next differs between the rows.
"""

import functools
import operator
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

import jax_xhost
from jax_xhost.cli.bench import _data, _spread
from jax_xhost.cli.bench._method import Context, Unavailable
from jax_xhost.cli.bench._ours import transport_used
from jax_xhost.cli.bench._pingpong import start_afresh
from jax_xhost.cli.bench._results import Result, Row, result, skipped

PROCESSES = 3
_MICROBATCHES = 4
_ACTIVATION = (4, 32, 64)  # Sequences, tokens and features: 32 KiB of float32.
_HEADS = 4
_STEPS = 5  # In each round.

Params = dict[str, jax.Array]
Move = Callable[[jax.Array, Sharding], jax.Array]


@jax.jit
def _block(params: Params, x: jax.Array) -> jax.Array:
    heads = (jax.nn.standardize(x) @ params["qkv"]).reshape(*x.shape[:2], 3 * _HEADS, -1)
    attended = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=2), is_causal=True)
    x = x + attended.reshape(x.shape) @ params["out"]
    return x + jax.nn.gelu(jax.nn.standardize(x) @ params["up"]) @ params["down"]


@jax.jit
def _last_block(params: Params, x: jax.Array) -> jax.Array:
    return jnp.mean(_block(params, x) ** 2)


@jax.jit
def _sum(gradients: list[Params]) -> Params:
    return {name: sum(each[name] for each in gradients[1:]) + x for name, x in gradients[0].items()}


_STAGES = _block, _block, _last_block


class _Model:
    """Each step returns the gradient of this process's stage."""

    def __init__(self, rank: int, places: list[Sharding]) -> None:
        self._rank, self._places = rank, places
        self._random = np.random.default_rng(0)
        width = _ACTIVATION[-1]
        shapes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
        self._params = [
            {name: self._noise((m * width, n * width), place) for name, (m, n) in shapes.items()}
            for place in self._places
        ]
        self._microbatches = [self._noise(_ACTIVATION, places[0]) for _ in range(_MICROBATCHES)]
        self._stand_ins = {place: self._noise(_ACTIVATION, place) for place in places}
        self._one = self._put(np.ones((), np.float32), self._places[-1])

    def _noise(self, shape: tuple[int, ...], place: Sharding) -> jax.Array:
        return self._put(self._random.normal(0, 0.1, shape).astype(np.float32), place)

    def _put(self, values: Any, place: Sharding) -> jax.Array:
        return jax.make_array_from_callback(values.shape, place, lambda _: values, values.dtype)

    def stay(self, x: jax.Array, place: Sharding) -> jax.Array:
        """Moves nothing: it gives an array that is there already."""
        return self._stand_ins[place]

    def by_hand(self, move: Move) -> Params:
        """All microbatches forward with `jax.vjp`, and then all backward."""
        tapes = []
        for microbatch in self._microbatches:
            x, tape = microbatch, []
            for stage, function in enumerate(_STAGES):
                x = move(x, self._places[stage]) if stage else x
                x, pull_back = jax.vjp(function, self._params[stage], x)
                tape.append(pull_back)
            tapes.append(tape)
        own = []
        for tape in tapes:
            cotangent = self._one
            for stage in reversed(range(PROCESSES)):
                gradient, cotangent = tape[stage](cotangent)
                cotangent = move(cotangent, self._places[stage - 1]) if stage else cotangent
                if stage == self._rank:
                    own.append(gradient)
        total: Params = _sum(own)
        return total

    def by_grad(self) -> Params:
        """The same schedule, which JAX derives from the sum of the microbatches' losses."""

        def loss(params: list[Params], x: jax.Array) -> Any:
            for stage, function in enumerate(_STAGES):
                x = jax_xhost.transfer(x, self._places[stage]) if stage else x
                x = function(params[stage], x)
            return x

        def total_loss(params: list[Params]) -> Any:
            return functools.reduce(operator.add, (loss(params, x) for x in self._microbatches))

        own: Params = jax.value_and_grad(total_loss)(self._params)[1][self._rank]
        return own


def measure(context: Context) -> Result:
    title, transport = (
        "three stages of a transformer, 32 KiB activations",
        context.options.transport,
    )
    try:
        context.require(None if context.ranks.size == PROCESSES else "it needs three processes")
    except Unavailable as reason:
        return result("stages", title, transport, [skipped("xhost", reason)], {})
    start_afresh()
    model = _Model(context.me, [_data.on_device(stage) for stage in range(PROCESSES)])
    steps: dict[str, Callable[[], Params]] = {
        "xhost": lambda: model.by_hand(jax_xhost.transfer),
        "xhost, value_and_grad": model.by_grad,
        "no transfers": lambda: model.by_hand(model.stay),
    }
    if "device_put" in context.options.methods:
        steps["device_put"] = lambda: model.by_hand(jax.device_put)
        steps["device_put, awaited"] = lambda: model.by_hand(_put_and_await)

    alone = _Model(context.me, [_data.on_device(context.me)] * PROCESSES)
    wanted = alone.by_hand(lambda x, place: x)
    for step in steps.values():
        _data.ready(list(step().values()))  # This compiles.
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(context.options.rounds):
        for name, step in steps.items():
            times[name].append(_seconds_for_each(context, step))
    wrong = {name: _count_wrong(context, step(), wanted) for name, step in steps.items()}

    rows: list[Row] = [
        {"method": name, "step": statistics.median(each), "samples": len(each)}
        | _spread.spread(each)
        | ({} if name == "no transfers" else {"wrong": wrong[name]})
        for name, each in times.items()
    ]
    figures = {
        f"{name} / xhost time": _spread.ratio(each, times["xhost"])
        for name, each in times.items()
        if name != "xhost"
    }
    return result("stages", title, transport_used(transport), rows, figures)


def _put_and_await(x: jax.Array, place: Sharding) -> jax.Array:
    """The receiver waits for the bytes, as it does in `transfer` on CPU."""
    moved: jax.Array = jax.device_put(x, place)
    _data.ready([moved])
    return moved


def _seconds_for_each(context: Context, step: Callable[[], Params]) -> float:
    """On the slowest stage."""
    context.ranks.barrier()
    start = time.perf_counter()
    for _ in range(_STEPS):
        _data.ready(list(step().values()))
    return max(context.ranks.gather(time.perf_counter() - start)) / _STEPS


def _count_wrong(context: Context, gradient: Params, wanted: Params) -> int:
    far = (~np.isclose(gradient[name], x, rtol=1e-4, atol=1e-7) for name, x in wanted.items())
    return sum(context.ranks.gather(sum(int(each.sum()) for each in far)))
