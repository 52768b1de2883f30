"""How far one huge transfer raises each process's peak memory."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import jax

import jax_xhost
from jax_xhost.cli._arguments import format_size
from jax_xhost.cli.bench import _data
from jax_xhost.cli.bench._cases import Case, flat, rows_to_columns
from jax_xhost.cli.bench._data import CHECKED_SEED
from jax_xhost.cli.bench._method import Context, Unavailable
from jax_xhost.cli.bench._ours import transport_used
from jax_xhost.cli.bench._pingpong import start_afresh, two_devices_problem
from jax_xhost.cli.bench._results import Result, Row, result, skipped


def measure(context: Context) -> Result:
    huge = context.options.huge
    rows = []
    for label, case in ("contiguous", flat(huge)), ("reshard", rows_to_columns(huge)):
        start_afresh()
        try:
            context.ranks.barrier()
            context.require(problem(case))
            rows.append({"method": label, **_move_once(context, case)})
        except Unavailable as reason:
            rows.append(skipped(label, reason))
    transport = transport_used(context.options.transport)
    return result("memory", f"peak memory, {format_size(huge)}", transport, rows, {})


def problem(case: Case) -> str | None:
    if jax.default_backend() != "cpu":
        return "it measures host memory"
    # Both ends may be on this machine, and the comparison needs room of its own.
    needed, available = 3 * case.nbytes, _proc_bytes("/proc/meminfo", "MemAvailable")
    if available < needed:
        return f"{format_size(needed)} is needed and {format_size(available)} is free; lower --huge"
    try:
        _reset_peak()
    except OSError as error:
        return f"the kernel does not let the peak be reset: {error.strerror}"
    return two_devices_problem() if case.kind == "reshard" else None


def _move_once(context: Context, case: Case) -> Row:
    """The first transfer, so that rings, sockets and compiled programs count as well."""
    if context.serves:
        arrays = _data.sources(case, CHECKED_SEED)
        dsts = _data.elsewhere(case.shapes, _data.placement(case, context.peer, "destination"))
    else:
        arrays = _data.elsewhere(case.shapes, _data.placement(case, context.peer, "source"))
        dsts = _data.destinations(case)
    context.ranks.barrier()

    with peak_growth() as growth:
        start = time.perf_counter()
        dsts = _data.ready(jax_xhost.transfer(arrays, dsts))
        jax_xhost.synchronize()
        elapsed = time.perf_counter() - start

    del arrays
    sender, receiver = context.ranks.gather(growth())
    wrong = 0 if context.serves else _data.wrong_elements(case, dsts, CHECKED_SEED)
    return {
        "bytes": case.nbytes,
        "first": max(context.ranks.gather(elapsed)),
        "sender_growth": sender,
        "receiver_growth": receiver,
        "wrong": sum(context.ranks.gather(wrong)),
    }


@contextlib.contextmanager
def peak_growth() -> Iterator[Callable[[], int]]:
    """Afterwards, its value gives how far resident memory rose inside the block."""
    _reset_peak()
    before = _proc_bytes("/proc/self/status", "VmRSS")
    yield lambda: max(0, peak - before)
    peak = _proc_bytes("/proc/self/status", "VmHWM")


def _reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def _proc_bytes(path: str, field: str) -> int:
    [kibibytes] = re.findall(rf"^{field}:\s+(\d+) kB", Path(path).read_text(), re.MULTILINE)
    return int(kibibytes) * 1024
