"""Staging at both ends, beside the direct transfer of the same arrays."""

import time
from collections.abc import Iterator

import jax
import jax.numpy as jnp

import jax_xhost
from jax_xhost.cli._arguments import format_size
from jax_xhost.cli.bench import _data, _memory, _spread
from jax_xhost.cli.bench._cases import Case, model_shapes
from jax_xhost.cli.bench._data import CHECKED_SEED
from jax_xhost.cli.bench._method import Context, Unavailable
from jax_xhost.cli.bench._ours import transport_used
from jax_xhost.cli.bench._pingpong import start_afresh
from jax_xhost.cli.bench._results import Result, Row, result, skipped

CASES = [(form, dtype) for form in ("tree", "leaf") for dtype in ("float32", "bfloat16")]


def measure(context: Context) -> Iterator[Result]:
    nbytes = context.options.huge // 2
    for form, dtype in CASES:
        size = jnp.dtype(dtype).itemsize
        case = Case(
            tuple(model_shapes(nbytes, size).values()) if form == "tree" else ((nbytes // size,),)
        )
        start_afresh()
        try:
            context.ranks.barrier()
            context.require(_memory.problem(case))
            rows, figures = _compare(context, case, dtype)
        except Unavailable as reason:
            rows, figures = [skipped("staged", reason)], {}
        title = f"staging a {format_size(nbytes)} {form} of {dtype}"
        transport = transport_used(context.options.transport)
        yield result("staged", title, transport, rows, figures)


def _pointers(leaves: _data.Leaves) -> list[int]:
    return [leaf.unsafe_buffer_pointer() for leaf in leaves if leaf.is_fully_addressable]


def _compare(
    context: Context, case: Case, dtype: str
) -> tuple[list[Row], dict[str, _spread.Figure]]:
    def values(seed: int) -> Iterator[jax.Array]:
        leaves = _data.sources(case, seed)
        return (leaves.pop(0).astype(dtype).block_until_ready() for _ in case.shapes)

    theirs = _data.elsewhere(case.shapes, _data.on_device(context.peer), dtype)
    ours = list(values(CHECKED_SEED if context.serves else 0))
    arrays, dsts = (ours, theirs) if context.serves else (theirs, ours)
    before, wrong = _pointers(dsts), 0
    runs: dict[str, list[tuple[float, int]]] = {"always": [], "auto": []}
    for turn in range(context.options.rounds + 1):
        for staging, found in runs.items():
            jax_xhost.configure(staging=staging)
            context.ranks.barrier()
            with _memory.peak_growth() as growth:
                start = time.perf_counter()
                dsts = _data.ready(jax_xhost.transfer(arrays, dsts))
                jax_xhost.synchronize()
                elapsed = time.perf_counter() - start
            found.append((max(context.ranks.gather(elapsed)), growth()))
            if (turn, staging) == (0, "always") and not context.serves:
                pairs = zip(dsts, values(CHECKED_SEED), strict=True)
                wrong = sum(int(jax.jit(_differing)(*pair)) for pair in pairs)

    rows: list[Row] = []
    times: dict[str, list[float]] = {}
    for method, staging in ("direct", "auto"), ("staged", "always"):
        first, *times[method] = (elapsed for elapsed, _ in runs[staging])
        sender, receiver = context.ranks.gather(max(growth for _, growth in runs[staging]))
        row = {"method": method, "bytes": sum(x.nbytes for x in dsts), "first": first}
        row |= _spread.timing(times[method])
        rows.append(row | {"sender_growth": sender, "receiver_growth": receiver})
    moved = sum(a != b for a, b in zip(before, _pointers(dsts), strict=True))
    rows[1] |= {
        "reallocated": sum(context.ranks.gather(moved)),
        "wrong": sum(context.ranks.gather(wrong)),
    }
    return rows, {"staged / direct rate": _spread.ratio(times["direct"], times["staged"])}


def _differing(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.sum(a != b, dtype=jnp.uint32)
