"""`jax-xhost pull`."""

import argparse
import concurrent.futures
import contextlib
import os
import signal
import socket
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

import jax_xhost
from jax_xhost._base._errors import printable
from jax_xhost._publishing._protocol._messages import Contents
from jax_xhost._publishing._subscriber import fetch_to_host
from jax_xhost.cli import _ls, _secret
from jax_xhost.cli._arguments import CommandError, byte_bar, format_size, need_safetensors

SUMMARY = "save a publisher's newest version as a safetensors file"

_BAR_SECONDS = 0.1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("address", help="the publisher's host:port")
    parser.add_argument("file", type=Path, help="it is replaced only once the new one is whole")
    parser.add_argument("--at-least", type=int, metavar="N", help="wait for version N or later")
    parser.add_argument(
        "--only", default="", metavar="PREFIX", help="take only the paths that start with this"
    )
    _secret.add_argument(parser)


def main(args: argparse.Namespace) -> int:
    need_safetensors()
    from jax_xhost.cli._checkpoints import _writing

    secret = _secret.read(args.secret_file)
    jax.config.update("jax_platforms", "cpu")  # The GPUs here may be a running job's.
    with _exit_on_sigterm(), _writing.replacing(args.file) as draft:
        _ls.ask(args.address, secret)  # A subscriber would wait for a publisher that is not there.
        version, contents, leaves = _fetch(args, secret)
        if args.only and not leaves:
            raise CommandError(f"no path of version {version} starts with {args.only!r}")
        _writing.write(draft, leaves, version, contents)
        size = format_size(draft.stat().st_size)
    print(printable(f"Saved version {version} as {args.file}: {len(leaves)} leaves, {size}"))
    return 0


@contextlib.contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """By an exception, so that the draft is removed."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _fetch(args: argparse.Namespace, secret: str) -> tuple[int, Contents, dict[str, Any]]:
    name = f"pull on {socket.gethostname()}:{os.getpid()}"
    try:
        with (
            jax_xhost.Subscriber(args.address, secret=secret, name=name) as subscriber,
            byte_bar("fetching") as bar,
        ):
            fetch, request = fetch_to_host(subscriber, args.only, args.at_least)
            future = fetch.future()
            while not concurrent.futures.wait([future], _BAR_SECONDS).done:
                done, bar.total = fetch.progress()
                bar.update(done - bar.n)
            leaves = future.result()
    except jax_xhost.TransferError as error:
        raise CommandError(str(error)) from None
    assert fetch.version is not None
    return fetch.version, request.contents, leaves
