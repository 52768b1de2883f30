"""Where `ls`, `pull` and `serve` get the secret. A command line would show it to other users."""

import argparse
import os
from pathlib import Path

from jax_xhost._link._handshake import MIN_SECRET
from jax_xhost.cli._arguments import UsageError

VARIABLE = "JAX_XHOST_SECRET"
_MAX_CHARACTERS = 4096


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--secret-file",
        type=Path,
        metavar="FILE",
        help=f"a file whose one line is the publisher's secret (default: take it from {VARIABLE})",
    )


def read(path: Path | None) -> str:
    if path is None and VARIABLE not in os.environ:
        raise UsageError(f"there is no secret; set {VARIABLE}, or pass --secret-file")
    secret = os.environ[VARIABLE] if path is None else _read_file(path)
    source = VARIABLE if path is None else repr(str(path))
    if len(secret) < MIN_SECRET:
        raise UsageError(
            f"the secret in {source} has {len(secret)} characters, and needs {MIN_SECRET}; "
            f"make one with `openssl rand -hex 16`"
        )
    return secret


def _read_file(path: Path) -> str:
    cure = "save it as UTF-8, with the secret as its only line"
    subject = f"the secret file {str(path)!r}"
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_CHARACTERS + 1)
    except OSError as error:
        raise UsageError(f"cannot read {subject}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{subject} is not UTF-8; {cure}") from None
    if len(text) > _MAX_CHARACTERS:
        raise UsageError(f"{subject} has over {_MAX_CHARACTERS} characters; {cure}")
    if not text.strip().isprintable():
        raise UsageError(f"{subject} has several lines, or control characters; {cure}")
    return text.strip()
