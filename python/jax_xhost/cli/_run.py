"""`jax-xhost run`."""

import argparse
import importlib.util
import os
from importlib.machinery import PathFinder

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
        "-m",
        dest="module",
        nargs=argparse.REMAINDER,
        help="a module and its arguments, in place of a script, as with `python -m`",
    )
    parser.add_argument(
        "script",
        nargs=argparse.REMAINDER,
        metavar="script.py [args]",
        help="the script, and arguments that it gets unchanged",
    )


def main(args: argparse.Namespace) -> int:
    # argparse hands a module's arguments from `--` on to the script.
    target = _script(args.script) if args.module is None else _module(args.module + args.script)
    return finish(Job(target, args.processes, devices=args.devices_per_process))


def _script(words: list[str]) -> list[str]:
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        raise UsageError("no script was named: try `jax-xhost run -n 2 script.py`")
    path, *rest = words
    if not os.path.isfile(path):
        raise UsageError(f"{path!r} is not a file: give the path of a Python script, or -m module")
    return script(path, rest)


def _module(words: list[str]) -> list[str]:
    if not words:
        raise UsageError("no module was named: try `jax-xhost run -n 2 -m package.module`")
    # Looking further than the top-level name would import the user's packages into the launcher.
    top = words[0].partition(".")[0]
    if not top or not (PathFinder.find_spec(top, [os.getcwd()]) or importlib.util.find_spec(top)):
        raise UsageError(
            f"there is no module {words[0]!r}: name one that `python -m` finds from here"
        )
    return ["module", *words]
