"""A float32 model that is transposed and cast as it is sent, beside converting it all first."""

import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jax_xhost
from jax_xhost._runtime._call import DEFAULT_BUDGET
from jax_xhost.cli._arguments import format_size
from jax_xhost.cli.bench import _data, _memory, _spread
from jax_xhost.cli.bench._cases import Case, model_shapes
from jax_xhost.cli.bench._compilations import compilations
from jax_xhost.cli.bench._data import CHECKED_SEED
from jax_xhost.cli.bench._method import Context, Unavailable
from jax_xhost.cli.bench._ours import transport_used
from jax_xhost.cli.bench._pingpong import start_afresh
from jax_xhost.cli.bench._results import Result, Row, result, skipped

STREAMED, ALL_FIRST = "convert=", "jit, then send"


def _to_sampler(leaves: _data.Leaves) -> _data.Leaves:
    return [leaf.T.astype(jnp.bfloat16) for leaf in leaves]


def measure(context: Context) -> Result:
    nbytes = context.options.huge // 2
    case, budget = Case(tuple(model_shapes(nbytes).values())), min(DEFAULT_BUDGET, nbytes // 8)
    title = f"converting {format_size(nbytes)} within {format_size(budget)}"
    start_afresh()
    try:
        context.ranks.barrier()
        context.require(_memory.problem(case))
    except Unavailable as reason:
        return result("convert", title, context.options.transport, [skipped(STREAMED, reason)], {})
    return _compare(context, case, budget, title)


def _sources(case: Case) -> _data.Leaves:
    return _data.ready([leaf.astype(jnp.float32) for leaf in _data.sources(case, CHECKED_SEED)])


def _compare(context: Context, case: Case, budget: int, title: str) -> Result:
    shapes, there = [shape[::-1] for shape in case.shapes], _data.on_device(context.peer)
    if context.serves:
        arrays, dsts = _sources(case), _data.elsewhere(shapes, there, jnp.bfloat16)
    else:
        arrays = _data.elsewhere(case.shapes, there, jnp.float32)
        blank = _data.blank(shapes, _data.on_device(context.me))
        dsts = _data.ready([blank.pop(0).astype(jnp.bfloat16) for _ in shapes])
    converted = _data.elsewhere(shapes, there, jnp.bfloat16)

    def streamed() -> Any:
        return jax_xhost.transfer(arrays, dsts, convert=_to_sampler, budget=budget)

    def all_first() -> Any:
        return jax_xhost.transfer(whole(arrays) if context.serves else converted, dsts)

    def run(send: Callable[[], Any]) -> tuple[float, int]:
        nonlocal dsts
        context.ranks.barrier()
        with _memory.peak_growth() as growth:
            start = time.perf_counter()
            dsts = _data.ready(send())
            jax_xhost.synchronize()
            elapsed = time.perf_counter() - start
        return max(context.ranks.gather(elapsed)), growth()

    def check() -> int:
        wrong = 0
        if not context.serves:
            for got, source in zip(dsts, _data.sources(case, CHECKED_SEED), strict=True):
                wrong += int(jnp.sum(got != _to_sampler([source.astype(jnp.float32)])[0]))
        return sum(context.ranks.gather(wrong))

    runs = {STREAMED: [run(streamed)]}
    wrong = {STREAMED: check()}
    start = time.perf_counter()
    whole = jax.jit(lambda leaves: _to_sampler(leaves)).lower(arrays).compile()
    compiling = max(context.ranks.gather(time.perf_counter() - start))
    runs[ALL_FIRST] = [run(all_first)]
    with compilations() as compiled:
        for _ in range(context.options.rounds):
            runs[STREAMED].append(run(streamed))
            runs[ALL_FIRST].append(run(all_first))
    wrong[ALL_FIRST] = check()

    rows: list[Row] = []
    times: dict[str, list[float]] = {}
    for method, ((first, first_growth), *later) in runs.items():
        times[method] = [elapsed for elapsed, _ in later]
        sender, receiver = context.ranks.gather(max(growth for _, growth in later))
        rows.append(
            {
                "method": method,
                "bytes": 2 * sum(map(math.prod, shapes)),
                **_spread.timing(times[method]),
                "first": first + compiling * (method == ALL_FIRST),
                "sender_growth": sender,
                "receiver_growth": receiver,
                "first_growth": max(context.ranks.gather(first_growth)),
                "wrong": wrong[method],
            }
        )
    rows[1]["compiling"] = compiling
    figures = {"time / that of converting first": _spread.ratio(times[STREAMED], times[ALL_FIRST])}
    found = result("convert", title, transport_used(context.options.transport), rows, figures)
    found["ratios"]["compilations in later calls"] = sum(context.ranks.gather(len(compiled)))
    return found
