"""A server's event loop, which receives and fetches while its device is busy with long steps."""

import asyncio
import contextlib
import json
import math
import os
import secrets
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jax_xhost
from jax_xhost.cli._arguments import MIB, format_size
from jax_xhost.cli._launcher import Job, function
from jax_xhost.cli.bench import _data, _steps
from jax_xhost.cli.bench._cases import Case, flat
from jax_xhost.cli.bench._data import CHECKED_SEED
from jax_xhost.cli.bench._method import Context, Unavailable, address_of
from jax_xhost.cli.bench._ours import SECRET_VARIABLE
from jax_xhost.cli.bench._pingpong import start_afresh
from jax_xhost.cli.bench._results import Result, Row, result, skipped

_STEP_SECONDS = 0.5
_CASE = Case(tuple(flat(MIB // 2**n).shapes[0] for n in (1, 2, 3, 4, 5, 6, 7, 7)))
_WAYS = ("receive", "receive, no template", "fetch", "fetch, no template")
_TASKS = 4  # For each way. A task waits for one transfer after another.
_TRANSFERS_PER_ROUND = 5  # Of each task.
_CROWD = 1000
_TICK_SECONDS = 0.002


def measure(context: Context) -> Result:
    start_afresh()
    try:
        elsewhere = context.options.distributed or jax.default_backend() != "cpu"
        why = "it starts a second job, so it runs only in a local run on CPU"
        context.require(why if elsewhere else None)
        with contextlib.ExitStack() as stack:
            rows = _feed(context, stack)
    except Unavailable as reason:
        rows = [skipped("server", reason)]
    title = f"awaiting {format_size(_CASE.nbytes)} in an event loop, during steps of 500 ms"
    return result("server", title, context.options.transport, rows, {})


def _feed(context: Context, stack: contextlib.ExitStack) -> list[Row]:
    """This job is the trainer and the sender. Process 1 holds nothing, but makes every call."""
    count = _TRANSFERS_PER_ROUND * context.options.rounds
    secret = context.ranks.gather(secrets.token_hex(16))[0]
    listener = stack.enter_context(jax_xhost.listen(address_of(context.host), secret=secret))
    publisher = stack.enter_context(jax_xhost.Publisher(address_of(context.host), secret=secret))
    if context.serves:
        arrays = _data.sources(_CASE, CHECKED_SEED)
        transport = context.options.transport
        target = function(serve, listener.address, publisher.address, transport, count)
        stack.enter_context(Job(target, 1, env={SECRET_VARIABLE: secret}))
    else:
        arrays = _data.elsewhere(_CASE.shapes, _data.on_device(0))
    publisher.publish(arrays, version=1)
    link = stack.enter_context(listener.accept(timeout=120))
    for _ in range(2 * (1 + _TASKS * count)):  # Two of the ways use the link, and each warms up.
        link.send(arrays)
    link.receive(tag="waiting", timeout=math.inf).wait()
    for number in range(_CROWD):
        link.send(number)
    rows: list[Row] = json.loads(link.receive(tag="rows").result())
    return rows


def serve(link_address: str, address: str, transport: str, count: int) -> None:
    jax_xhost.configure(transport=transport)
    secret = os.environ[SECRET_VARIABLE]
    with (
        _steps.one_queue(),
        jax_xhost.connect(link_address, secret=secret) as link,
        jax_xhost.Subscriber(address, secret=secret) as subscriber,
    ):
        starts: list[Callable[[Any], jax_xhost.Transfer]] = [
            link.receive,
            lambda _: link.receive(),
            subscriber.fetch,
            lambda _: subscriber.fetch(),
        ]
        ways = dict(zip(_WAYS, starts, strict=True))
        rows = [*asyncio.run(_time_holds(ways, count)), asyncio.run(_count_threads(link))]
        link.send(json.dumps(rows), tag="rows").wait()


async def _time_holds(
    ways: dict[str, Callable[[Any], jax_xhost.Transfer]], count: int
) -> list[Row]:
    """A hold is the time in the calls. A timer's lateness also shows what other threads cost."""
    holds: dict[str, list[float]] = {way: [] for way in ways}

    async def transfer_often(way: str, dsts: Any) -> Any:
        for _ in range(count):
            start = time.perf_counter()
            arrival = asyncio.wrap_future(ways[way](dsts).future())
            holds[way].append(time.perf_counter() - start)
            dsts = await arrival
        return dsts

    for begin in ways.values():  # It compiles and connects.
        await begin(_data.destinations(_CASE))
    tasks = [(way, _data.ready(_data.destinations(_CASE))) for way in ways for _ in range(_TASKS)]
    with _steps.training(_STEP_SECONDS):
        alone = await _lateness(asyncio.ensure_future(asyncio.sleep(count / 5)))
        everything = asyncio.gather(*(transfer_often(way, dsts) for way, dsts in tasks))
        beside = await _lateness(everything)

    wrong = dict.fromkeys(ways, 0)
    for (way, _), arrays in zip(tasks, everything.result(), strict=True):
        wrong[way] += _data.wrong_elements(_CASE, arrays, CHECKED_SEED)
    rows = [_row(way, holds[way]) | {"wrong": wrong[way]} for way in ways]
    return [*rows, _row("a timer's lateness, beside those", beside), _row("alone", alone)]


async def _lateness(work: asyncio.Future[Any]) -> list[float]:
    samples = []
    while not work.done():
        start = time.perf_counter()
        await asyncio.sleep(_TICK_SECONDS)
        samples.append(time.perf_counter() - start - _TICK_SECONDS)
    return samples


def _row(method: str, seconds: list[float]) -> Row:
    p50, p99 = map(float, np.percentile(seconds, [50, 99]))
    return {"method": method, "hold_p50": p50, "hold_p99": p99, "samples": len(seconds)}


async def _count_threads(link: jax_xhost.Link) -> Row:
    def threads() -> int:
        return len(os.listdir("/proc/self/task"))

    async def receive() -> Any:
        number = await link.receive()
        counts.append(threads())
        return number

    counts = [threads()]
    everything = asyncio.gather(*(receive() for _ in range(_CROWD)))
    await asyncio.sleep(0)  # Each task runs up to its `await`.
    counts.append(threads())
    link.send(True, tag="waiting")
    wrong = sum(got != number for number, got in enumerate(await everything))
    added = max(counts) - counts[0]
    return {"method": f"{_CROWD:,} awaited at once", "added_threads": added, "wrong": wrong}
