"""`jax-xhost serve`."""

import argparse
import contextlib
import signal
import time
from pathlib import Path

import jax

import jax_xhost
from jax_xhost._base._errors import printable
from jax_xhost._publishing._publisher import publish_uncopied
from jax_xhost.cli import _secret
from jax_xhost.cli._arguments import CommandError, UsageError, format_size, need_safetensors

SUMMARY = "publish a safetensors checkpoint to subscribers, until it is stopped"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint", type=Path, help="a safetensors file, or a folder of shards with their index"
    )
    parser.add_argument(
        "--listen", required=True, metavar="HOST:PORT", help="port 0 picks a free one"
    )
    parser.add_argument(
        "--version",
        type=int,
        metavar="N",
        help="the version to publish it as (default: the one that `pull` saved, or else 0)",
    )
    _secret.add_argument(parser)


def main(args: argparse.Namespace) -> int:
    need_safetensors()
    from jax_xhost.cli._checkpoints._reading import Checkpoint

    secret = _secret.read(args.secret_file)
    jax.config.update("jax_platforms", "cpu")  # The GPUs here may be a running job's.
    checkpoint = Checkpoint(args.checkpoint)
    version = checkpoint.version if args.version is None else args.version
    try:
        publisher = jax_xhost.Publisher(args.listen, secret=secret)
    except ValueError as error:
        raise UsageError(str(error)) from None
    except OSError as error:
        raise CommandError(str(error)) from None

    with publisher:
        leaves = checkpoint.load()
        try:
            publish_uncopied(publisher, leaves, version)
        except (TypeError, ValueError) as error:
            raise CommandError(f"cannot publish {args.checkpoint}: {error}") from None
        _serve_until_terminated(
            f"Serving {args.checkpoint} as version {version} on {publisher.address}: "
            f"{len(leaves)} leaves, {format_size(checkpoint.size)}"
        )
    return 0


class _Terminated(Exception):
    """SIGTERM has come. Unlike Ctrl-C, it lets running fetches end."""


def _serve_until_terminated(announcement: str) -> None:
    def terminate(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A second one ends the process at once.
        raise _Terminated

    with contextlib.suppress(_Terminated):
        signal.signal(signal.SIGTERM, terminate)
        print(printable(announcement), flush=True)
        while True:
            time.sleep(1)  # Not for ever, since another thread may be the one to get the signal.
