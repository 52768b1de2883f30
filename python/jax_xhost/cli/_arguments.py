"""Parsing and printing the quantities that the commands share."""

import argparse
import importlib.util
import math
import re
from collections.abc import Callable, Sequence
from typing import NoReturn, TypeVar

from tqdm import tqdm

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
_UNITS = {"": 1, "k": KIB, "m": MIB, "g": GIB}

T = TypeVar("T")


class UsageError(Exception):
    """The command cannot do what was asked. The message gives the cause and the cure."""


class CommandError(Exception):
    """The command has failed, though its arguments are in order. The message is for its user."""


def count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a count: give a whole number from 1 up")
    return int(text)


def seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a duration: give seconds, such as 0.5")
    return value


def size(text: str) -> int:
    match = re.fullmatch(r"(\d+) ?(?:([kmg])(?:ib)?|b)?", text.lower())
    if not match or int(match[1]) == 0:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a size: give bytes, or a number with KiB, MiB or GiB, such as 16MiB"
        )
    return int(match[1]) * _UNITS[match[2] or ""]


def one_of(names: Sequence[str]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in names:
            raise argparse.ArgumentTypeError(f"{text!r} is unknown: choose from {', '.join(names)}")
        return text

    return parse


def comma_separated(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    return lambda text: list(dict.fromkeys(parse(item.strip()) for item in text.split(",")))


def add_platform(parser: argparse.ArgumentParser, default: str | None = "cpu") -> None:
    parser.add_argument(
        "--platform",
        choices=["cpu", "cuda"],
        default=default,
        help="where the arrays live; cuda needs a GPU for each process (default: "
        + (default or "cpu; across hosts, JAX's own choice")
        + ")",
    )


def format_size(nbytes: float) -> str:
    for name, unit in ("GiB", GIB), ("MiB", MIB), ("KiB", KIB):
        if nbytes >= unit:
            return f"{nbytes / unit:.4g} {name}"
    return f"{nbytes:.0f} B"


def format_time(duration: float) -> str:
    if duration >= 1:
        return f"{duration:.2f} s"
    return f"{duration * 1e3:.2f} ms" if duration >= 1e-3 else f"{duration * 1e6:.1f} us"


def table(cells: Sequence[Sequence[str]], left: int = 1) -> list[str]:
    """Lines in which the first `left` columns are aligned left, and the others right."""
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = (
        "".join(
            f"  {cell:<{width}}" if i < left else f"  {cell:>{width}}"
            for i, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )
    return [line for line in lines if line]


def byte_bar(label: str, total: int | None = None) -> "tqdm[NoReturn]":
    """It is drawn only on a terminal, and is wiped at its end."""
    return tqdm(desc=label, total=total, leave=False, disable=None, unit="B", unit_scale=True)


def need_safetensors() -> None:
    if not importlib.util.find_spec("safetensors"):
        raise UsageError("it needs safetensors: pip install 'jax-xhost[safetensors]'")
