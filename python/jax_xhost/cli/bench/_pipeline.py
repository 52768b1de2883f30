"""Two pipeline stages in steady state: how much of the transfer hides behind the compute?

In each step both stages compute on what they last received, while their last outputs cross in
both directions. The compute is sized to take as long as that exchange does alone.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_xhost
from jax_xhost.cli._arguments import MIB, format_size
from jax_xhost.cli.bench import _data, _spread
from jax_xhost.cli.bench._cases import flat
from jax_xhost.cli.bench._data import TIMED_SEED
from jax_xhost.cli.bench._method import Context
from jax_xhost.cli.bench._ours import transport_used
from jax_xhost.cli.bench._pingpong import start_afresh
from jax_xhost.cli.bench._results import Result, Row, result

_STEPS = 8
_ACTIVATION_BYTES = 4 * MIB
_MATRIX = 128


@jax.jit
def _compute(x: jax.Array, matrix: jax.Array, repeats: Any) -> tuple[jax.Array, jax.Array]:
    """Adds one to `x`, in the same program as a chain of matrix products that takes the time."""
    return x + 1, jax.lax.fori_loop(0, repeats, lambda _, m: jnp.tanh(m @ matrix), matrix)


class _Stage:
    """Each method named after a row makes one step of that row."""

    def __init__(self, context: Context, nbytes: int) -> None:
        self._context = context
        self._case = flat(nbytes)
        self._here, self._there = _data.on_device(context.me), _data.on_device(context.peer)
        noise = np.random.default_rng(0).normal(size=(_MATRIX, _MATRIX)) * 2 / _MATRIX**0.5
        self._matrix = jax.device_put(noise.astype(np.float32), self._here)
        [self._theirs] = _data.elsewhere(self._case.shapes, self._there)
        [self._slot] = jax_xhost.recycle(_data.destinations(self._case))
        self.repeats = 1

    def run(self, step: Callable[[], None], steps: int) -> float:
        """Seconds for each step, on the slower stage."""
        [self._input], [self._output] = (_data.sources(self._case, TIMED_SEED) for _ in range(2))
        [self._spare] = _data.destinations(self._case)
        self._context.ranks.barrier()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        _data.ready([self._input, self._output])
        elapsed = time.perf_counter() - start
        jax_xhost.synchronize()
        return max(self._context.ranks.gather(elapsed)) / steps

    def size_compute(self, seconds: float) -> None:
        self.repeats = max(1, round(self.repeats * seconds / self.run(self.compute, 3)))

    def wrong_elements(self, steps: int) -> int:
        """After `run`. A value takes two steps to be computed on and passed along."""
        passes = np.uint32(steps // 2)
        wrong = _data.wrong_elements(self._case, [self._input - passes], TIMED_SEED)
        return sum(self._context.ranks.gather(wrong))

    def compute(self) -> None:
        self._output = self._dispatch().block_until_ready()

    def transfer(self) -> None:
        self._exchange(self._spare)
        self._input.block_until_ready()

    def slots(self) -> None:
        slot = jax_xhost.recycle(self._spare)
        output = self._dispatch()
        self._exchange(slot)
        self._output = output

    def slots_ahead(self) -> None:
        """With a third buffer, the receive need not wait for this stage's last computation."""
        receiving = jax_xhost.start_transfer(self._theirs, self._slot)
        self._slot = jax_xhost.recycle(self._spare)
        output = self._dispatch()
        jax_xhost.start_transfer(self._output, self._theirs)
        self._input, self._spare, self._output = receiving.result(), self._input, output

    def plain(self) -> None:
        output = self._dispatch()
        self._exchange(self._spare)
        self._output = output

    def device_put(self) -> None:
        output = self._dispatch()
        moves = [(self._output, self._there), (self._theirs, self._here)]
        moved = [jax.device_put(*move) for move in self._in_order(moves)]
        self._input, self._output = self._in_order(moved)[1], output

    def _dispatch(self) -> jax.Array:
        output: jax.Array = _compute(self._input, self._matrix, self.repeats)[0]
        return output

    def _exchange(self, dst: Any) -> None:
        arrays = self._in_order([self._output, self._theirs])
        dsts = self._in_order([self._theirs, dst])
        self._theirs, received = self._in_order(jax_xhost.transfer(arrays, dsts))
        self._input, self._spare = received, self._input

    def _in_order(self, pair: list[Any]) -> list[Any]:
        """Swaps (outgoing, incoming) on the second stage, so both list the same direction first."""
        return pair if self._context.serves else pair[::-1]


def measure(context: Context, network: str) -> Result:
    start_afresh()
    options = context.options
    nbytes = min(_ACTIVATION_BYTES, options.large)
    stage = _Stage(context, nbytes)
    loops = ["slots", "slots_ahead", "plain"]
    if "device_put" in options.methods:
        loops.append("device_put")
    times: dict[str, list[float]] = {name: [] for name in ("compute", "transfer", *loops)}
    for name in times:
        stage.run(getattr(stage, name), 2)

    exchange = stage.run(stage.transfer, _STEPS)
    stage.repeats = 16
    for _ in range(3):
        stage.size_compute(exchange)

    wrong = dict.fromkeys(loops, 0)
    for _ in range(options.rounds):
        stage.size_compute(exchange)  # A machine's speed drifts, and the link's does not.
        for name, measured in times.items():
            measured.append(stage.run(getattr(stage, name), _STEPS))
            if name in loops:
                wrong[name] += stage.wrong_elements(_STEPS)

    rows: list[Row] = [
        {"method": name, "bytes": nbytes, "step": statistics.median(steps), "samples": len(steps)}
        | _spread.spread(steps)
        for name, steps in times.items()
    ]
    for row in rows[2:]:
        row["wrong"] = wrong[row["method"]]
    figures = {f"{name}, share of the transfer hidden": hidden(times, name) for name in loops}
    title = f"pipeline, {format_size(nbytes)} each way, {network}"
    return result("pipeline", title, transport_used(options.transport), rows, figures)


def hidden(times: dict[str, list[float]], loop: str) -> _spread.Figure:
    """Each round's step is held against the compute and the transfer of that same round."""
    rounds = zip(times["compute"], times["transfer"], times[loop], strict=True)
    return _spread.share([(compute + alone - step) / alone for compute, alone, step in rounds])
