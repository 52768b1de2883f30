"""`jax-xhost ls`."""

import argparse
import dataclasses
import json

from jax_xhost._base._errors import PeerError, printable
from jax_xhost._publishing import _inspect
from jax_xhost._publishing._protocol._messages import FetchStatus, Status, SubscriberStatus
from jax_xhost.cli import _secret
from jax_xhost.cli._arguments import CommandError, UsageError, format_size, table

SUMMARY = "show a publisher's version, and what each of its subscribers is doing"

_STILL_SECONDS = 1.0  # A fetch that is moving reports several times as often.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("address", help="the publisher's host:port")
    parser.add_argument("--json", action="store_true", help="print JSON, in bytes and seconds")
    _secret.add_argument(parser)


def main(args: argparse.Namespace) -> int:
    status = ask(args.address, _secret.read(args.secret_file))
    print(json.dumps(_as_json(status), indent=2) if args.json else "\n".join(_as_lines(status)))
    return 0


def ask(address: str, secret: str) -> Status:
    try:
        return _inspect.status_of(address, secret)
    except ValueError as error:  # The address, or a setting.
        raise UsageError(str(error)) from None
    except PeerError as error:
        raise CommandError(str(error)) from None


def _as_json(status: Status) -> dict[str, object]:
    return {
        "name": status.name,
        "version": status.version,
        "problem": status.problem or None,
        "leaves": status.leaves,
        "bytes": status.size,
        "subscribers": [dataclasses.asdict(s) | {"idle": s.idle} for s in status.subscribers],
    }


def _as_lines(status: Status) -> list[str]:
    has = f"version {status.version}, {status.leaves} leaves, {format_size(status.size)}"
    lines = [f"{status.name}: {'nothing is published yet' if status.version is None else has}"]
    if status.problem:
        lines.append(f"It cannot be fetched: {status.problem}")
    lines = list(map(printable, lines))
    if not status.subscribers:
        return [*lines, "It has no subscribers."]
    rows = [_as_row(each) for each in sorted(status.subscribers, key=lambda each: each.name)]
    return lines + table([["subscriber", "address", "version", "progress"], *rows], left=4)


def _as_row(subscriber: SubscriberStatus) -> list[str]:
    version = "none" if subscriber.version is None else str(subscriber.version)
    progress = "; ".join(map(_progress, subscriber.fetches)) or "not fetching"
    return list(map(printable, (subscriber.name, subscriber.address, version, progress)))


def _progress(fetch: FetchStatus) -> str:
    if fetch.version is None:
        wanted = "a version" if fetch.at_least is None else f"version {fetch.at_least}"
        return f"has waited {fetch.idle:.0f} s for {wanted}"
    text = f"fetching version {fetch.version}" + (f" from {fetch.relay}" if fetch.relay else "")
    if fetch.total:
        text += f", {format_size(fetch.moved)} of {format_size(fetch.total)}"
    return text + (f", idle for {fetch.idle:.0f} s" if fetch.idle >= _STILL_SECONDS else "")
