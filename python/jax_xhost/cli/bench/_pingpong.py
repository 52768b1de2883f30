"""One-way time, as half of a round trip in which neither end sends before it has received."""

import contextlib
import functools
import gc
import math
import statistics
import time
from collections.abc import Callable

import jax
import numpy as np

import jax_xhost
from jax_xhost.cli.bench import _carriers, _ceilings, _data, _encrypted, _ours, _peers
from jax_xhost.cli.bench._cases import Case, Group
from jax_xhost.cli.bench._method import Context, Method, Unavailable, play
from jax_xhost.cli.bench._options import CEILINGS, JAX_METHODS
from jax_xhost.cli.bench._results import Result, Row, skipped

METHODS: dict[str, Callable[[Context, Case], Method]] = {
    "xhost": _ours.Xhost,
    "shuttle": _ours.Shuttle,
    "link": _ours.Link,
    "device_put": functools.partial(_peers.over, _carriers.DevicePut),
    "pull": functools.partial(_peers.over, _carriers.Pull),
    "pull_into": functools.partial(_peers.over, _carriers.PullInto),
    "ppermute": functools.partial(_peers.over, _carriers.Ppermute),
    "mpi4jax": functools.partial(_peers.over, _carriers.Mpi4jax),
    "memcpy": _ceilings.Memcpy,
    "socket": _ceilings.Socket,
    "socket_cubic": _ceilings.CubicSocket,
    "encrypted": _encrypted.Encrypted,
    "ssl": _encrypted.SslSocket,
    "ssl_cubic": _encrypted.CubicSslSocket,
}

# A turn of round trips shorter than this starts with an untimed one, which takes up the skew of
# the barrier and wakes the threads. For longer ones that would only double the run.
_WARM_BELOW_SECONDS = 0.1

TIMED_SEED, CHECKED_SEED = 1, 2


def start_afresh() -> None:
    """Drops connections and compiled programs, so that the next call is a first call."""
    jax_xhost.shutdown()
    jax.clear_caches()
    gc.collect()


def count_wrong(method: Method, sources: _data.Leaves) -> int:
    """An untimed round trip of new values, so that bytes left from earlier ones count as wrong."""
    method.load(sources)
    play(method, 1)
    received = method.received()
    wrong = 0 if received is None else _data.wrong_elements(method.case, received, CHECKED_SEED)
    return sum(method.context.ranks.gather(wrong))


def measure(context: Context, group: Group) -> Result:
    start_afresh()
    rows: dict[str, Row] = {}
    methods: dict[str, Method] = {}
    with contextlib.ExitStack() as stack:
        sources = functools.cache(_data.sources)
        for label, name, case in group.entries:
            try:
                if case.kind == "reshard":
                    context.require(two_devices_problem())
                method = METHODS[name](context, case)
            except Unavailable as reason:
                rows[label] = skipped(label, reason)
                continue
            stack.callback(method.close)
            method.load(sources(case, TIMED_SEED))
            methods[label] = method
            rows[label] = {"method": label, "bytes": case.nbytes, "leaves": len(case.shapes)}
            first = _first_call(method)
            if name not in ("link", "shuttle"):  # To load these takes a transfer.
                rows[label]["first"] = first

        for label, times in _take_turns(context, methods).items():
            p50, p99 = np.percentile(times, [50, 99]) / 2
            rows[label] |= {"samples": len(times), "p50": float(p50), "p99": float(p99)}
            if rows[label]["leaves"] > 1:
                rows[label]["per_leaf"] = float(p50) / rows[label]["leaves"]

        sources.cache_clear()
        for label, method in methods.items():
            rows[label]["wrong"] = count_wrong(method, sources(method.case, CHECKED_SEED))
        if group.workload == "shuttle":
            rows["xhost"]["reallocated"] = sum(
                context.ranks.gather(jax_xhost.stats()["reallocated"])
            )
        transport = _ours.transport_used(context.options.transport)
    return Result(
        workload=group.workload,
        title=group.title,
        transport=transport,
        rows=list(rows.values()),
        ratios=ratios(group.workload, [rows[label] for label in methods]),
    )


def two_devices_problem() -> str | None:
    return None if jax.local_device_count() >= 2 else "it needs two devices in each process"


def _first_call(method: Method) -> float:
    """Seconds until the first arrays have arrived, with any connecting and compiling."""
    context = method.context
    context.ranks.barrier()
    start = time.perf_counter()
    if context.serves:
        method.send()
    else:
        method.receive()
    elapsed = time.perf_counter() - start
    if context.serves:
        method.receive()
    else:
        method.send()
    return max(context.ranks.gather(elapsed))


def _take_turns(context: Context, methods: dict[str, Method]) -> dict[str, list[float]]:
    """Gives every method one turn in each round, so that a noisy moment hits them all."""
    options = context.options
    times: dict[str, list[float]] = {label: [] for label in methods}
    latest = {label: play(method, 1) for label, method in methods.items()}
    for _ in range(options.rounds):
        for label, method in methods.items():
            context.ranks.barrier()
            estimate = context.ranks.gather(statistics.median(latest[label] or [0.0]))[0]
            trips = math.ceil(options.seconds / options.rounds / estimate)
            untimed = int(estimate < _WARM_BELOW_SECONDS)
            latest[label] = play(method, untimed + trips)[untimed:]
            times[label] += latest[label]
    context.ranks.barrier()
    return context.ranks.gather(times)[0]


def ratios(workload: str, rows: list[Row]) -> dict[str, float]:
    """Ratios of medians. Above 1, this library is the faster one."""
    p50 = {row["method"]: row["p50"] for row in rows}
    if workload == "leaves":
        most, fewest = rows[0], rows[-1]
        growth = (most["p50"] / most["leaves"]) / (fewest["p50"] / fewest["leaves"])
        return {f"cost per leaf at {most['leaves']} / at {fewest['leaves']}": growth}
    if (ours := p50.pop("encrypted", None)) and p50:
        return {"rate / that of the faster ssl socket": min(p50.values()) / ours}
    if "xhost" not in p50:
        return {}
    if "link" in p50:
        return {"link / in-job rate": p50["xhost"] / p50["link"]}
    if ways := [p50[name] for name in JAX_METHODS if name in p50]:
        p50["JAX"] = min(ways)
    others = (*CEILINGS, "JAX", "device_put", "mpi4jax", "contiguous")
    return {name: p50[name] / p50["xhost"] for name in others if name in p50}
