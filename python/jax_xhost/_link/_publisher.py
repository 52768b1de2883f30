"""The trainer's end: it takes snapshots, and never waits for those who read them."""

import contextlib
import math
import secrets
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from jax.profiler import TraceAnnotation

from jax_xhost._base import _compat, _settings
from jax_xhost._base._errors import TransferError
from jax_xhost._link import _line
from jax_xhost._link._addresses import join_address
from jax_xhost._link._consensus import deadline_after
from jax_xhost._link._crew import Crew
from jax_xhost._link._grants import Grants, Request
from jax_xhost._link._line import Line
from jax_xhost._link._listener import open_acceptor
from jax_xhost._link._server import MAX_FETCHES, Server, in_background
from jax_xhost._link._shelf import Key
from jax_xhost._runtime import _lifecycle
from jax_xhost._runtime._call import DEFAULT_BUDGET, parse_budget
from jax_xhost._runtime._snapshot import Snapshot
from jax_xhost._tree import _trees

_IDLE_SECONDS = 1.0  # After which a second snapshot that nobody reads is freed, rather than reused.


class Reader(NamedTuple):
    address: str
    version: int | None  # The last that it fetched.


class Publisher:
    """Gives the newest version of a tree to any `Subscriber`. Every process of the job makes one.

    Attributes:
        address: What subscribers are given, with the real port if 0 was asked for.
    """

    def __init__(self, address: str, *, secret: str | bytes) -> None:
        _settings.split_address(address)
        key = _line.key_from(secret)
        _lifecycle.refuse_if_forked()
        self.closed = False
        self._version: int | None = None
        self._fetched: dict[Line, int] = {}
        self._publishing = threading.Lock()
        # These serve process 0 alone, under `_changed`.
        self._changed, self._grants = threading.Condition(), Grants()
        self._watching: set[Line] = set()
        self._told: dict[Line, tuple[int, list[Any] | None]] = {}  # A serial, and the specs.
        self._tree: _trees.Tree | None = None
        self._specs: list[Any] = []
        self._published_at, self._has_news = 0.0, False
        self._crew = Crew("publisher")
        self._server = Server(self._crew, self._on_note, self._spent)
        self._consensus = self._crew.consensus("publishing")
        _lifecycle.closers.append(self._release)

        def bind(_: list[Any]) -> list[str]:
            self._server.listen(acceptor := open_acceptor(address, key))
            in_background("announcing", self._announce)
            return [join_address(*acceptor.address), secrets.token_hex(16)]

        try:
            answer = self._consensus.decide(None, bind, deadline_after(_settings.current().timeout))
        except BaseException:
            self._release()
            raise
        self.address: str = answer[0]
        self._run: str = answer[1]

    def publish(
        self,
        params: Any,
        *,
        version: int,
        convert: Callable[[Any], Any] | None = None,
        memory: str = "device",
        budget: float = DEFAULT_BUDGET,
    ) -> None:
        """Takes a snapshot of `params`, or of `convert(params)`. They may be donated at once.

        It waits until this job's other processes have called it too, and for no subscriber.

        Args:
            version: An integer above the last one.
            memory: Where snapshots are kept: "device" or "host".
            budget: The most bytes of converted data that wait on one device to be copied.
        """
        if not _compat.not_tracing():
            raise _trees.refuse_tracing("Publisher.publish")
        _lifecycle.refuse_if_forked()
        with self._publishing, TraceAnnotation("jax_xhost.publish"):
            if self.closed:
                raise ValueError("this publisher is closed; make another")
            deadline = deadline_after(_settings.current().timeout)
            try:
                version = self._check(version)
                snapshot = Snapshot(params, convert, parse_budget(budget), _on_host(memory))
            except Exception:
                with contextlib.suppress(ValueError, TransferError):  # So that the others hear.
                    self._consensus.decide(None, lambda all_: self._advance(all_, None), deadline)
                raise
            serial, kept = self._consensus.decide(
                version, lambda versions: self._advance(versions, snapshot), deadline
            )
            self._version, shelf, key = version, self._server.shelf, (self._run, serial)
            spent: dict[str, Any] = {}
            for other in shelf.held():
                if other[1] not in kept:
                    spent = shelf.take(other) or spent
            shelf.open(key)
            try:
                shelf.put(key, snapshot.take(spent), whole=True)
            except BaseException:
                shelf.take(key)
                raise

    def _check(self, version: Any) -> int:
        number = _settings.parse_integer(version, "version must be an integer, such as the step")
        if self._version is not None and number <= self._version:
            raise ValueError(
                f"version is {number}, but {self._version} has been published; versions must rise"
            )
        return number

    def _advance(self, versions: list[Any], snapshot: Snapshot | None) -> tuple[int, list[int]]:
        if snapshot is None or len(set(versions)) > 1:
            raise ValueError(
                f"this job's processes passed the versions {versions[:8]} (None where the call was "
                f"wrong), so nothing was published; pass the same one in all"
            )
        with self._changed:
            if snapshot.tree is not self._tree:
                self._tree, self._specs = snapshot.tree, snapshot.specs()
            self._published_at = time.monotonic()
            kept = self._grants.publish(versions[0], self._published_at)
            self._stir()
            return self._grants.serial, kept

    def _stir(self) -> None:
        self._has_news = True
        self._changed.notify_all()

    def _spent(self) -> Key | None:
        with self._changed:
            idle = time.monotonic() - self._published_at > _IDLE_SECONDS
            return (self._run, serial) if idle and (serial := self._grants.spent()) else None

    def _on_note(self, line: Line, note: list[Any] | None) -> None:
        now = time.monotonic()
        with self._changed:
            match note:
                case None:
                    self._grants.leave(line)
                    self._watching.discard(line)
                    self._told.pop(line, None)
                    self._fetched.pop(line, None)
                case _ if line.ended:
                    pass
                case ["watch"]:
                    self._watching.add(line)
                case ["moving", int(fetch)]:
                    return self._grants.moving(line, fetch, now)
                case ["ended", int(fetch), int() | None as version]:
                    self._grants.end(line, fetch, version is not None)
                    if version is not None:
                        self._fetched[line] = version
                case [
                    "ask",
                    int(fetch),
                    int(attempt),
                    int() | None as at_least,
                    list(paths),
                    str() | None as relay,
                    timeout,
                ] if self._grants.count(line) <= MAX_FETCHES:
                    lowest = -math.inf if at_least is None else at_least
                    seconds = _settings.parse_timeout(timeout)
                    self._grants.ask(
                        Request(line, fetch, attempt, lowest, frozenset(paths), relay, seconds, now)
                    )
                case _:
                    raise ValueError("an unknown note, or too many fetches")
            self._stir()

    def _announce(self) -> None:
        """On a thread of its own, so that `publish` costs the same however many subscribe."""
        while not self._crew.ended:
            with self._changed:
                self._changed.wait_for(lambda: self._has_news)
                self._has_news = False
                notes = self._news(not self.closed)
            for line, note in notes:
                line.tell(*note)

    def _news(self, newcomers: bool) -> list[tuple[Any, list[Any]]]:
        grants, notes = self._grants, list[tuple[Any, list[Any]]]()
        for line in list(self._watching):
            serial, specs = self._told.get(line, (0, None))
            if serial < grants.serial:
                self._watching.remove(line)
                self._told[line] = grants.serial, self._specs
                notes.append(
                    (
                        line,
                        ["newest", grants.version, None if specs is self._specs else self._specs],
                    )
                )
        for r in grants.grant(time.monotonic(), newcomers):
            key = self._run, r.source.ticket if r.source else r.serial
            grant = [grants.version, r.source and r.source.relay, key, r.ticket]
            notes.append((r.subscriber, ["grant", r.fetch, r.attempt, *grant]))
        return notes

    def subscribers(self) -> list[Reader]:
        """Each connected one's `address`, and the last `version` that it fetched, or None."""
        return [
            Reader(line.link.peer, self._fetched.get(line)) for line in list(self._server.lines)
        ]

    def close(self) -> None:
        """Lets running fetches end under their timeouts, and then frees the snapshots."""

        def outwait(_: list[Any]) -> None:
            with self._changed:
                notes = self._news(newcomers=True)  # For those who wait for the last version.
            for line, note in notes:
                line.tell(*note)
            with self._changed:
                while self._grants.running(time.monotonic()) and not self._crew.ended:
                    self._changed.wait(0.1)

        with self._publishing:
            was_closed, self.closed = self.closed, True
        try:
            if not was_closed:
                with contextlib.suppress(TransferError):
                    patience = _settings.current().timeout if self._crew.leads else math.inf
                    self._consensus.decide(None, outwait, deadline_after(patience))
        finally:
            self._release()

    def _release(self) -> None:
        self.closed = True
        with contextlib.suppress(ValueError):
            _lifecycle.closers.remove(self._release)
            self._crew.close()
            self._server.close()
            with self._changed:
                self._stir()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.close() if error is None else self._release()

    def __repr__(self) -> str:
        state = "closed" if self.closed else f"{len(self._server.lines)} subscribed"
        return f"<Publisher on {self.address}, version {self._version}, {state}>"


def _on_host(memory: object) -> bool:
    if (kind := str(memory).strip().lower()) not in ("device", "host"):
        raise ValueError(f"memory is {memory!r}; use 'device' or 'host'")
    return kind == "host"
