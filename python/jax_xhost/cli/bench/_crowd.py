"""More processes than cores: do many pairs together get as much done as one pair alone?"""

import math
import os
import statistics
import time

from jax_xhost.cli._arguments import KIB, MIB, format_size
from jax_xhost.cli.bench import _data, _pingpong, _spread
from jax_xhost.cli.bench._cases import flat
from jax_xhost.cli.bench._method import Context, Method, Unavailable
from jax_xhost.cli.bench._ours import transport_used
from jax_xhost.cli.bench._results import Result, Row, result, skipped

SIZES = (KIB, MIB)

# A blocking socket never spins, so it shows what the scheduler alone costs.
_METHODS = ("xhost", "socket")


def measure(context: Context, nbytes: int) -> Result:
    case = flat(nbytes)
    rows, figures = [], {}
    for name in _METHODS:
        try:
            if context.options.distributed:
                raise Unavailable("it starts processes of its own, so it runs only in a local run")
            method = _pingpong.METHODS[name](context, case)
        except Unavailable as reason:
            rows.append(skipped(name, reason))
            continue
        method.load(_data.sources(case, _data.TIMED_SEED))
        method.play(2)
        alone, together = _alone_and_together(context, method)
        figures[f"{name}, all pairs / one pair"] = _spread.ratio(together, alone)
        row: Row = {"method": name, "bytes": nbytes, "samples": len(together)}
        row |= {"pair_rate": statistics.median(alone), "crowd_rate": statistics.median(together)}
        row |= _spread.spread(together)
        row["wrong"] = sum(context.ranks.gather(method.count_wrong(_data.sources)))
        method.close()
        rows.append(row)
    cores = len(os.sched_getaffinity(0))
    title = f"{context.ranks.size} processes on {cores} cores, {format_size(nbytes)}"
    return result("crowd", title, transport_used(context.options.transport), rows, figures)


def _alone_and_together(context: Context, method: Method) -> list[list[float]]:
    """Each round's rate with one pair, and with all."""
    options, ranks = context.options, context.ranks
    ranks.barrier()
    estimate = ranks.gather(min(method.play(20), default=0.0))[0]
    trips = math.ceil(options.seconds / options.rounds / estimate)
    rates: dict[int, list[float]] = {1: [], ranks.size // 2: []}
    for _ in range(options.rounds):
        for pairs, measured in rates.items():
            measured.append(_rate(context, method, pairs, trips))
    return list(rates.values())


def _rate(context: Context, method: Method, pairs: int, trips: int) -> float:
    """Transfers a second in all, from the first pair's start to the last one's end.

    Medians of single round trips would hide the time that a pair spends waiting for a core.
    """
    span = None
    context.ranks.barrier()
    if context.me < 2 * pairs:
        start = time.monotonic()
        method.play(trips)
        span = start, time.monotonic()
    context.ranks.barrier()
    starts, ends = zip(*filter(None, context.ranks.gather(span)), strict=True)
    elapsed: float = max(ends) - min(starts)
    return 2 * trips * pairs / elapsed
