"""`jax-xhost bench`: this library, its peers and the medium's ceilings, in the same run."""

import argparse
import dataclasses
import importlib.util
import json
import os
import socket
import sys
from pathlib import Path
from typing import Any

import jax

from jax_xhost.cli import _machine
from jax_xhost.cli._arguments import (
    GIB,
    KIB,
    MIB,
    UsageError,
    add_platform,
    comma_separated,
    count,
    one_of,
    seconds,
    size,
)
from jax_xhost.cli.bench import _carriers, _local, _worker
from jax_xhost.cli.bench._cases import DTYPE, PAGE_BYTES
from jax_xhost.cli.bench._options import METHODS, WORKLOADS, Options
from jax_xhost.cli.bench._report import Report

SUMMARY = "measure this library beside JAX's own transfers, other libraries, memcpy and a socket"

_PEER_PACKAGES = (
    "mpi4jax",
    "mooncake-transfer-engine",
    "mooncake-transfer-engine-non-cuda",
    "nixl",
)

_FULL: dict[str, Any] = {
    "sizes": [KIB, 64 * KIB, MIB, 16 * MIB, 256 * MIB],
    "large": 256 * MIB,
    "huge": 4 * GIB,
    "leaves": [400, 1000, 4000],
    "rounds": 5,
    "seconds": 0.5,
    "crowd": 8,
}
_QUICK: dict[str, Any] = {
    "sizes": [KIB, MIB],
    "large": MIB,
    "huge": 64 * MIB,
    "leaves": [40, 400],
    "rounds": 1,
    "seconds": 0.02,
    "crowd": 4,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_argument_group("what to measure").add_argument
    for flag, names in ("--workloads", WORKLOADS), ("--methods", METHODS):
        what(
            flag,
            type=comma_separated(one_of(names)),
            metavar="A,B",
            help=f"any of {', '.join(names)} (default: all)",
        )
    what(
        "--transports",
        type=comma_separated(one_of(["shm", "tcp", "auto"])),
        metavar="A,B",
        help="any of shm, tcp, auto (default: shm,tcp in a local run on CPU, else auto)",
    )
    what("--sizes", type=comma_separated(size), metavar="A,B", help="the sweep's, as in 1KiB,1MiB")
    what(
        "--large",
        type=size,
        help="of shuttle, model, reshard, pages, link, encrypted, publish (default: 256MiB)",
    )
    what(
        "--huge",
        type=size,
        help="size of memory; convert and staged take half, and busy a quarter (default: 4GiB)",
    )
    what("--leaves", type=comma_separated(count), metavar="A,B", help="(default: 400,1000,4000)")
    what("--crowd", type=count, metavar="N", help="processes that share two cores (default: 8)")
    what(
        "--link-rate", type=count, default=500, metavar="MBIT", help="the pipeline's (default: 500)"
    )

    how = parser.add_argument_group("for how long").add_argument
    how("--rounds", type=count, help="turns that each method gets (default: 5)")
    how("--seconds", type=seconds, help="time for each row, over all its turns (default: 0.5)")
    how(
        "--quick", action="store_true", help="small sizes and one short round: a check, not figures"
    )

    where = parser.add_argument_group("where").add_argument
    add_platform(parser, default=None)
    where(
        "--distributed",
        action="store_true",
        help="be one of two processes that your own launcher starts, such as srun or mpirun",
    )
    where("--coordinator", metavar="HOST:PORT", help="process 0's address, if JAX cannot detect it")
    where("--process-id", type=int, choices=[0, 1], help="goes with --coordinator")

    output = parser.add_argument_group("output").add_argument
    output("--json", type=Path, metavar="FILE", help="also write every figure to this file")
    output("--plot", type=Path, metavar="FILE", help="draw the sweep, as .png, .svg or .pdf")


def main(args: argparse.Namespace) -> int:
    options = _options(args)
    _check_outputs(args)
    if options.distributed:
        _carriers.load_mpi(options)
    _machine.check_settings()
    report, status = (_distributed if options.distributed else _locally)(args, options)
    if report is None:
        return status
    report.close()
    if args.json:
        args.json.write_text(json.dumps(report.as_json(), indent=2) + "\n")
    if args.plot and status == 0:
        from jax_xhost.cli.bench import _plot

        _plot.draw(report.header, report.results, args.plot)
    if wrong := report.wrong_elements():
        print(f"jax-xhost: {wrong} elements arrived wrong", file=sys.stderr)
        return status or 1
    return status


def _options(args: argparse.Namespace) -> Options:
    defaults = _QUICK if args.quick else _FULL
    options = Options(
        workloads=args.workloads or list(WORKLOADS),
        methods=args.methods or list(METHODS),
        transport="auto",
        link_rate=args.link_rate,
        distributed=args.distributed or args.coordinator is not None,
        engines_may_listen=args.methods is not None,
        **{name: getattr(args, name) or default for name, default in defaults.items()},
    )
    if any(nbytes % DTYPE.itemsize for nbytes in options.sizes):
        raise UsageError(f"--sizes must be multiples of {DTYPE.itemsize} bytes, one element")
    if options.large % PAGE_BYTES or options.huge % PAGE_BYTES:
        raise UsageError("--large and --huge must be multiples of 64KiB, one page")
    if options.crowd % 2 or options.crowd < 4:
        raise UsageError("--crowd must be an even number from 4 up, as processes play in pairs")
    if (args.coordinator is None) != (args.process_id is None):
        raise UsageError("--coordinator and --process-id go together: give both")
    if args.coordinator and not args.coordinator.rpartition(":")[2].isdecimal():
        raise UsageError(f"--coordinator {args.coordinator} has no port: give HOST:PORT")
    if options.distributed and len(args.transports or ()) > 1:
        raise UsageError("a distributed run has one transport: give one, and run again for another")
    return options


def _check_outputs(args: argparse.Namespace) -> None:
    """Refuses now what would otherwise fail after minutes of measuring."""
    for path in filter(None, [args.json, args.plot]):
        if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise UsageError(f"cannot write {path}: name a file in a folder that you can write to")
    if args.plot is None:
        return
    if args.plot.suffix not in (".png", ".svg", ".pdf"):
        raise UsageError(f"cannot draw {args.plot}: end its name with .png, .svg or .pdf")
    if "sweep" not in (args.workloads or WORKLOADS):
        raise UsageError("--plot draws the size sweep: add sweep to --workloads")
    if importlib.util.find_spec("matplotlib") is None:
        raise UsageError("--plot needs matplotlib: run `pip install matplotlib`")


def _header(devices: str, network: str) -> dict[str, str]:
    return {**_machine.describe(*_PEER_PACKAGES), "devices": devices, "network": network}


def _locally(args: argparse.Namespace, options: Options) -> tuple[Report | None, int]:
    platform = args.platform or "cpu"
    jobs = _local.plan(
        options, args.transports or (["shm", "tcp"] if platform == "cpu" else ["auto"])
    )
    if not (args.transports or args.methods):
        jobs = _local.without_repeats(jobs)
    header = _header(platform, "loopback: every process is on this machine")
    report = Report(header, sum(map(_worker.count_results, jobs)))
    for job in jobs:
        if status := _local.run(job, platform, report):
            return report, status
    return report, 0


def _distributed(args: argparse.Namespace, options: Options) -> tuple[Report | None, int]:
    options = dataclasses.replace(options, transport=(args.transports or ["auto"])[0])
    if args.platform:
        jax.config.update("jax_platforms", args.platform)
    if jax.config.values["jax_num_cpu_devices"] < 0:
        jax.config.update("jax_num_cpu_devices", 2)
    if args.coordinator:
        address = args.coordinator
        jax.distributed.initialize(address, 2, args.process_id, coordinator_bind_address=address)
    else:
        try:
            jax.distributed.initialize()
        except ValueError as error:
            raise UsageError(
                f"JAX found no launcher ({error}): start two processes with srun or mpirun, "
                "or give each --coordinator HOST:PORT and --process-id"
            ) from None
    context = _worker.join(options)
    if context.ranks.size != 2:
        raise UsageError(f"the launcher started {context.ranks.size} processes: start exactly 2")

    hosts, addresses = (
        context.ranks.gather(socket.gethostname()),
        context.ranks.gather(context.host),
    )
    network = "loopback" if addresses[0] == addresses[1] else "network"
    ends = " to ".join(
        f"{host} ({address})" for host, address in zip(hosts, addresses, strict=True)
    )
    report = None
    if context.me == 0:
        header = _header(jax.local_devices()[0].device_kind, f"{network}: {ends}")
        report = Report(header, _worker.count_results(options))
    for result in _worker.results(context, network):
        if report:
            report.add(result)
    return report, 0
