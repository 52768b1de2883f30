"""What publishing costs a trainer, and how fast a separate job fetches."""

import contextlib
import itertools
import os
import secrets
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_xhost
from jax_xhost.cli._arguments import format_size
from jax_xhost.cli._launcher import Job, function
from jax_xhost.cli.bench import _data, _memory, _spread
from jax_xhost.cli.bench._cases import Case, flat
from jax_xhost.cli.bench._data import CHECKED_SEED
from jax_xhost.cli.bench._method import Context, Unavailable, address_of
from jax_xhost.cli.bench._ours import SECRET_VARIABLE
from jax_xhost.cli.bench._pingpong import start_afresh
from jax_xhost.cli.bench._results import Result, Row, result, skipped

_LEAVES = 16
_VERSIONS_PER_ROUND = 10  # With no subscriber, and as many again with a stopped one.
ALONE, STOPPED = "publish, alone", "publish, one stopped"


def _case(nbytes: int) -> Case:
    return Case(flat(nbytes // _LEAVES).shapes * _LEAVES)


def measure(context: Context) -> Result:
    options = context.options
    start_afresh()
    try:
        context.require(
            "it starts a second job, so it runs only in a local run"
            if options.distributed
            else _memory.problem(_case(2 * options.large))
        )
        with contextlib.ExitStack() as stack:
            rows, times = context.ranks.gather(_measure(context, stack))[0]
        figures = _ratios(times, options.rounds)
    except Unavailable as reason:
        rows, figures = [skipped("publish", reason)], {}
    title = f"publishing {format_size(options.large)}"
    return result("publish", title, options.transport, rows, figures)


def _ratios(times: dict[str, list[float]], rounds: int) -> dict[str, _spread.Figure]:
    def ratio(above: list[float], below: list[float]) -> _spread.Figure:
        medians = (
            [float(np.median(part)) for part in np.array_split(np.array(samples[1:]), rounds)]
            for samples in (above, below)
        )
        return _spread.ratio(*medians)

    copies, versions = times["copy"], len(times[ALONE])
    return {
        f"{ALONE} / one copy": ratio(times[ALONE], copies[:versions]),
        f"{STOPPED} / one copy": ratio(times[STOPPED], copies[versions:]),
        "fetch / link rate": ratio(times["link"], times["fetch"]),
    }


def _measure(
    context: Context, stack: contextlib.ExitStack
) -> tuple[list[Row], dict[str, list[float]]]:
    """Process 1 holds nothing, but makes every call."""
    options, case, versions = context.options, _case(context.options.large), itertools.count()
    params, spare = (
        _data.sources(case, CHECKED_SEED)
        if context.serves
        else _data.elsewhere(case.shapes, _data.on_device(0))
        for _ in range(2)
    )
    copy = jax.jit(lambda new, _: [*map(jnp.copy, new)], donate_argnums=1, keep_unused=True)
    donate = jax.jit(lambda leaves: leaves, donate_argnums=0)
    times: dict[str, list[float]] = {name: [] for name in ("copy", ALONE, STOPPED, "link", "fetch")}

    def publish() -> None:
        publisher.publish(params, version=next(versions))

    def take_copy() -> None:
        spare[:] = copy(params, spare) if context.serves else spare

    def take_turns(name: str) -> None:
        """Each lasts until the trainer can overwrite its parameters."""
        steps: list[tuple[str, Callable[[], None]]] = [(name, publish), ("copy", take_copy)]
        for label, step in steps * (_VERSIONS_PER_ROUND * options.rounds):
            start = time.perf_counter()
            step()
            if context.serves:
                params[:] = _data.ready(donate(params))
            times[label].append(time.perf_counter() - start)

    def order(command: str) -> Any:
        link.send(command, tag="orders")
        if command == "link":
            link.send(params)
        return link.receive(0, tag="orders").result()

    secret = context.ranks.gather(secrets.token_hex(16))[0]
    listener = stack.enter_context(jax_xhost.listen(address_of(context.host), secret=secret))
    publisher = stack.enter_context(jax_xhost.Publisher(address_of(context.host), secret=secret))
    with _memory.peak_growth() as growth:
        take_turns(ALONE)
        if context.serves:
            target = function(
                sample, listener.address, publisher.address, case.nbytes, options.transport
            )
            stack.enter_context(Job(target, 1, env={SECRET_VARIABLE: secret}))
        link = stack.enter_context(listener.accept(timeout=120))
        for name in ("fetch", "link") * (4 * options.rounds + 1):
            times[name].append(order(name))
        wrong, pid = order("check"), order("stop")
        try:
            while "stopped" not in Path(f"/proc/{pid}/status").read_text():
                time.sleep(0.01)
            take_turns(STOPPED)
        finally:
            os.kill(pid, signal.SIGCONT)
    order("end")
    rows: list[Row] = [
        {"method": name, "bytes": case.nbytes, "first": first, **_spread.timing(later)}
        for name, (first, *later) in times.items()
    ]
    rows[2]["sender_growth"], rows[4]["wrong"] = growth(), wrong
    return rows, times


def sample(link_address: str, address: str, nbytes: int, transport: str) -> None:
    """The far end. It answers each order with one number."""
    jax_xhost.configure(transport=transport)
    case, secret, fetch = _case(nbytes), os.environ[SECRET_VARIABLE], None
    dsts = {name: _data.destinations(case) for name in ("link", "fetch")}
    with (
        jax_xhost.connect(link_address, secret=secret) as link,
        jax_xhost.Subscriber(address, secret=secret) as subscriber,
    ):
        while (command := link.receive("", tag="orders").result()) != "end":
            start = time.perf_counter()
            if command in dsts:
                begin = link.receive if command == "link" else subscriber.fetch
                dsts[command] = begin(dsts[command]).result()
                link.send(time.perf_counter() - start, tag="orders")
            elif command == "check":
                link.send(_data.wrong_elements(case, dsts["fetch"], CHECKED_SEED), tag="orders")
            else:
                fetch = subscriber.fetch(dsts["fetch"])
                while not (fetch.progress()[0] or fetch.done()):
                    time.sleep(0)
                link.send(os.getpid(), tag="orders").wait()
                os.kill(os.getpid(), signal.SIGSTOP)
        if fetch:
            fetch.wait()
        link.send(0, tag="orders")
