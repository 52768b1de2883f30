"""Staging at both ends while both devices train: how many steps pass until the arrays arrive."""

import statistics
import time

import jax_xhost
from jax_xhost.cli._arguments import format_size
from jax_xhost.cli.bench import _data, _memory, _spread, _steps
from jax_xhost.cli.bench._cases import Case, flat, model_shapes
from jax_xhost.cli.bench._compilations import compilations
from jax_xhost.cli.bench._data import CHECKED_SEED
from jax_xhost.cli.bench._method import Context, Unavailable
from jax_xhost.cli.bench._ours import transport_used
from jax_xhost.cli.bench._pingpong import start_afresh
from jax_xhost.cli.bench._results import Result, Row, result, skipped


def measure(context: Context) -> Result:
    nbytes, rows = context.options.huge // 4, []
    for label, case in ("tree", Case(tuple(model_shapes(nbytes).values()))), ("leaf", flat(nbytes)):
        start_afresh()
        jax_xhost.configure(staging="always")
        try:
            context.ranks.barrier()
            context.require(_memory.problem(case))
            with _steps.one_queue():  # Before the session starts its threads.
                rows.append({"method": label, **_stage_while_training(context, case)})
        except Unavailable as reason:
            rows.append(skipped(label, reason))
        finally:
            jax_xhost.shutdown()
            jax_xhost.configure(staging="auto")
    title = f"staging {format_size(nbytes)} between devices that are busy with steps of 100 ms"
    return result("busy", title, transport_used(context.options.transport), rows, {})


def _stage_while_training(context: Context, case: Case) -> Row:
    theirs = _data.elsewhere(case.shapes, _data.on_device(context.peer))
    if context.serves:
        arrays, dsts = _data.sources(case, CHECKED_SEED), theirs
    else:
        arrays, dsts = theirs, _data.destinations(case)
    with compilations() as in_warm_up:
        jax_xhost.warm_up(arrays, dsts)

    times, counts = [], []
    with _steps.training() as steps, compilations() as later, _memory.peak_growth() as growth:
        for _ in range(context.options.rounds):
            context.ranks.barrier()
            start, steps_before = time.perf_counter(), steps()
            dsts = _data.ready(jax_xhost.transfer(arrays, dsts))
            jax_xhost.synchronize()
            elapsed, count = time.perf_counter() - start, steps() - steps_before
            times.append(max(context.ranks.gather(elapsed)))
            counts.append(max(context.ranks.gather(count)))

    sender, receiver = context.ranks.gather(growth())
    wrong = 0 if context.serves else _data.wrong_elements(case, dsts, CHECKED_SEED)
    return {
        "bytes": case.nbytes,
        **_spread.timing(times),
        "steps": statistics.median_high(counts),
        "most_steps": max(counts),
        "programs": max(context.ranks.gather(len(in_warm_up))),
        "later_programs": max(context.ranks.gather(len(later))),
        "sender_growth": sender,
        "receiver_growth": receiver,
        "wrong": sum(context.ranks.gather(wrong)),
    }
