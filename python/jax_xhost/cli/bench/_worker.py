"""The measuring processes' side of a run."""

import json
from collections.abc import Iterator
from typing import Any

import jax

import jax_xhost
from jax_xhost._base import _compat
from jax_xhost._runtime import _lifecycle
from jax_xhost.cli import _machine
from jax_xhost.cli._ranks import Ranks
from jax_xhost.cli.bench import (
    _busy,
    _carriers,
    _cases,
    _convert,
    _crowd,
    _memory,
    _pingpong,
    _pipeline,
    _publish,
    _server,
    _staged,
    _stages,
)
from jax_xhost.cli.bench._method import Context
from jax_xhost.cli.bench._options import PING_PONG, Options
from jax_xhost.cli.bench._results import Result

RESULT_PREFIX = "result: "


def count_results(options: Options) -> int:
    """How many results `results` gives."""
    return sum(
        len(list(_cases.groups(workload, options)))
        if workload in PING_PONG
        else {"crowd": len(_crowd.SIZES), "staged": len(_staged.CASES)}.get(workload, 1)
        for workload in options.workloads
    )


def join(options: Options) -> Context:
    """Call after `jax.distributed.initialize`, and before anything starts the backend."""
    jax_xhost.configure(transport=options.transport)
    host = _lifecycle.probe()["address"]
    _compat.bind_gloo(host)
    ranks = _carriers.start_with_device_put(host) if "device_put" in options.methods else Ranks()
    return Context(ranks, options, host)


def results(context: Context, network: str) -> Iterator[Result]:
    wanted_before, stolen_before = _machine.busy_ticks()
    for result in _measure(context, network):
        wanted, stolen = _machine.busy_ticks()
        result["stolen"] = (stolen - stolen_before) / max(wanted - wanted_before, 1)
        wanted_before, stolen_before = wanted, stolen
        yield result


def _measure(context: Context, network: str) -> Iterator[Result]:
    for workload in context.options.workloads:
        if workload in PING_PONG:
            for group in _cases.groups(workload, context.options):
                yield _pingpong.measure(context, group)
        elif workload == "memory":
            yield _memory.measure(context)
        elif workload == "convert":
            yield _convert.measure(context)
        elif workload == "staged":
            yield from _staged.measure(context)
        elif workload == "busy":
            yield _busy.measure(context)
        elif workload == "publish":
            yield _publish.measure(context)
        elif workload == "stages":
            yield _stages.measure(context)
        elif workload == "server":
            yield _server.measure(context)
        elif workload == "crowd":
            for nbytes in _crowd.SIZES:
                yield _crowd.measure(context, nbytes)
        else:
            yield _pipeline.measure(context, network)
    jax_xhost.shutdown()
    context.ranks.barrier()


def work(fields: dict[str, Any], network: str) -> None:
    """One process of a local job. Process 0 prints the results for the launcher to read."""
    options = Options(**fields)
    _carriers.load_mpi(options)
    jax.distributed.initialize()
    context = join(options)
    for result in results(context, network):
        if context.me == 0:
            print(RESULT_PREFIX + json.dumps(result), flush=True)
