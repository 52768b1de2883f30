"""`jax-xhost run`."""

import argparse
import os

from jax_xhost.cli._arguments import UsageError, count
from jax_xhost.cli._launcher import Job, finish, script

SUMMARY = "run a script that calls jax.distributed.initialize() as several local processes"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-n", "--processes", type=count, required=True, metavar="N", help="how many to start"
    )
    parser.add_argument(
        "--devices-per-process",
        type=count,
        metavar="K",
        help="CPU devices, or GPUs, for each process (default: 1)",
    )
    parser.add_argument(
        "script",
        nargs=argparse.REMAINDER,
        metavar="script.py [args]",
        help="the script, and arguments that it gets unchanged",
    )


def main(args: argparse.Namespace) -> int:
    words = args.script[1:] if args.script[:1] == ["--"] else args.script
    if not words:
        raise UsageError("no script was named: try `jax-xhost run -n 2 script.py`")
    path, *rest = words
    if not os.path.isfile(path):
        raise UsageError(f"{path!r} is not a file: give the path of a Python script")
    return finish(Job(script(path, rest), args.processes, devices=args.devices_per_process))
