"""The `jax-xhost` command."""

import argparse
import importlib.metadata
import sys
from collections.abc import Sequence

from jax_xhost._base._errors import printable
from jax_xhost.cli import _demo, _doctor, _ls, _pull, _run, _serve, bench
from jax_xhost.cli._arguments import CommandError, UsageError
from jax_xhost.cli._launcher import INTERRUPTED

_COMMANDS = {
    "demo": _demo,
    "run": _run,
    "bench": bench,
    "doctor": _doctor,
    "ls": _ls,
    "pull": _pull,
    "serve": _serve,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status."""
    parser = argparse.ArgumentParser(
        prog="jax-xhost",
        description="Send JAX arrays into device buffers that already exist on other hosts.",
    )
    version = importlib.metadata.version("jax-xhost")
    parser.add_argument("--version", action="version", version=f"jax-xhost {version}")
    commands = parser.add_subparsers(dest="command", required=True, title="commands")
    for name, module in _COMMANDS.items():
        module.add_arguments(
            commands.add_parser(
                name, help=module.SUMMARY, description=module.SUMMARY, allow_abbrev=False
            )
        )
    args = parser.parse_args(argv)
    try:
        status: int = _COMMANDS[args.command].main(args)
    except UsageError as error:
        print(f"jax-xhost {args.command}: error: {error}", file=sys.stderr)
        return 2
    except CommandError as error:
        print(f"jax-xhost {args.command}: error: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED
    return status
