"""One-way time, as half of a round trip in which neither end sends before it has received."""

import contextlib
import functools
import gc
import math
import statistics
import time
from collections.abc import Callable, Iterable

import jax

import jax_xhost
from jax_xhost.cli.bench import (
    _carriers,
    _ceilings,
    _data,
    _encrypted,
    _link,
    _mooncake,
    _nixl,
    _ours,
    _peers,
    _spread,
)
from jax_xhost.cli.bench._cases import Case, Group
from jax_xhost.cli.bench._method import Contender, Context, Method, Unavailable
from jax_xhost.cli.bench._options import AGAINST, JAX_METHODS
from jax_xhost.cli.bench._results import Result, Row, result, skipped

METHODS: dict[str, Callable[[Context, Case], Method]] = {
    "xhost": _ours.Xhost,
    "shuttle": _ours.Shuttle,
    "to_sharding": _ours.ToSharding,
    "slot": _ours.IntoSlot,
    "page": _ours.OnePage,
    "device_put": functools.partial(_peers.over, _carriers.DevicePut),
    "pull": functools.partial(_peers.over, _carriers.Pull),
    "pull_into": functools.partial(_peers.over, _carriers.PullInto),
    "ppermute": functools.partial(_peers.over, _carriers.Ppermute),
    "mpi4jax": functools.partial(_peers.over, _carriers.Mpi4jax),
    "mooncake": _mooncake.Mooncake,
    "nixl": _nixl.Nixl,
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

# For each row and each round, the seconds that its round trips took.
Turns = dict[str, list[list[float]]]


def start_afresh() -> None:
    """Drops connections and compiled programs, so that the next call is a first call."""
    jax_xhost.shutdown()
    jax.clear_caches()
    gc.collect()


def measure(context: Context, group: Group) -> Result:
    start_afresh()
    rows: dict[str, Row] = {}
    methods: dict[str, Contender] = {}
    with contextlib.ExitStack() as stack:
        sources = functools.cache(_data.sources)
        for label, name, case in group.entries:
            try:
                if case.kind == "reshard":
                    context.require(two_devices_problem())
                method = (_link.Link if name == "link" else METHODS[name])(context, case)
            except Unavailable as reason:
                rows[label] = skipped(label, reason)
                continue
            stack.callback(method.close)
            methods[label] = method
            rows[label] = {"method": label, "bytes": case.nbytes, "leaves": len(case.shapes)}
            if isinstance(method, Method):
                method.load(sources(case, _data.TIMED_SEED))
                first = _first_call(method)
                if case.kind != "shuttle":  # To load that takes a transfer.
                    rows[label]["first"] = first

        turns = _take_turns(context, methods)
        for label, rounds in turns.items():
            row = rows[label]
            row |= _spread.timing([trip / 2 for turn in rounds for trip in turn])
            if row["leaves"] > 1:
                row["per_leaf"] = row["p50"] / row["leaves"]

        sources.cache_clear()
        for label, contender in methods.items():
            rows[label]["wrong"] = sum(context.ranks.gather(contender.count_wrong(sources)))
        if group.workload == "shuttle":
            rows["xhost"]["reallocated"] = sum(
                context.ranks.gather(jax_xhost.stats()["reallocated"])
            )
        transport = _ours.transport_used(context.options.transport)
    figures = ratios(group.workload, [rows[label] for label in methods], turns)
    return result(group.workload, group.title, transport, list(rows.values()), figures)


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


def _take_turns(context: Context, methods: dict[str, Contender]) -> Turns:
    """Gives every method one turn in each round, so that a noisy moment hits them all."""
    options = context.options
    turn_seconds = options.seconds / options.rounds

    def turn(method: Contender, earlier: list[list[float]]) -> list[float]:
        context.ranks.barrier()
        latest = earlier[-1] if earlier else method.play(1)
        estimate = context.ranks.gather(statistics.median(latest or [0.0]))[0]
        if not earlier and estimate >= max(turn_seconds, _WARM_BELOW_SECONDS):
            return latest  # The trip that was to size the turn has filled it.
        untimed = int(estimate < _WARM_BELOW_SECONDS)
        return method.play(untimed + math.ceil(turn_seconds / estimate))[untimed:]

    turns: Turns = {label: [] for label in methods}
    for _ in range(options.rounds):
        for label, method in methods.items():
            turns[label].append(turn(method, turns[label]))
    context.ranks.barrier()
    return context.ranks.gather(turns)[0]


def ratios(workload: str, rows: list[Row], turns: Turns) -> dict[str, _spread.Figure]:
    """Ratios of each round's medians. Above 1, this library is the faster one."""
    p50 = {row["method"]: row["p50"] for row in rows}
    times = {label: [statistics.median(turn) for turn in turns[label]] for label in p50}

    def fastest(labels: Iterable[str]) -> list[float]:
        return times[min(labels, key=p50.__getitem__)]

    if workload == "leaves":
        most, fewest = rows[0], rows[-1]
        costs = ([t / row["leaves"] for t in times[row["method"]]] for row in (most, fewest))
        name = f"cost per leaf at {most['leaves']} / at {fewest['leaves']}"
        return {name: _spread.ratio(*costs)}
    if (ours := times.pop("encrypted", None)) and times:
        return {"rate / that of the faster ssl socket": _spread.ratio(fastest(times), ours)}
    if (ours := times.pop("xhost", None)) is None:
        return {}
    if workload == "calls":
        return {f"{name} / plain rate": _spread.ratio(ours, times[name]) for name in times}
    if "link" in times:
        return {"link / in-job rate": _spread.ratio(ours, times["link"])}
    if ways := times.keys() & JAX_METHODS:
        times["JAX"] = fastest(ways)
    return {name: _spread.ratio(times[name], ours) for name in AGAINST if name in times}
