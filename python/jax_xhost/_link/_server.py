"""Admits subscribers in the background, and lets them read a shelf: a publisher's, or a relay's."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable
from typing import Any

from jax_xhost._base import _settings
from jax_xhost._base._errors import TransferError
from jax_xhost._base._settings import logger
from jax_xhost._link._acceptor import Acceptor
from jax_xhost._link._consensus import GRACE_SECONDS, Interrupted, deadline_after
from jax_xhost._link._crew import Crew
from jax_xhost._link._handshake import Wire
from jax_xhost._link._line import Hear, Line
from jax_xhost._link._shelf import Key, Part, Shelf
from jax_xhost._runtime._call import parse_budget

MAX_SUBSCRIBERS = 1024  # Each costs every process four threads, and descriptors for its processes.
MAX_FETCHES = 64  # Of one subscriber at once.
_TICK = 0.5


def in_background(name: str, function: Callable[..., None], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, name=f"jax_xhost {name}", daemon=True)
    thread.start()
    return thread


class Server:
    """Process 0 listens. Its `spent` names a version that all processes are to drop, if any."""

    def __init__(self, crew: Crew, hear: Hear, spent: Callable[[], Key | None]) -> None:
        self.shelf = Shelf()
        self.lines: dict[Line, list[threading.Thread]] = {}  # With those that serve it.
        self._crew, self._hear, self._spent = crew, hear, spent
        self._acceptor: Acceptor | None = None
        self._closed, self._changed = False, threading.Event()
        self._joining: dict[int, Wire | None] = {}
        self._thread = in_background("server", self._run)

    def listen(self, acceptor: Acceptor) -> None:
        self._acceptor = acceptor
        self._changed.set()
        if self._closed:
            acceptor.close()

    def _run(self) -> None:
        consensus = self._crew.consensus("serving")
        with contextlib.suppress(TransferError):  # The crew has ended.
            for number in range(1 << 62):
                if key := consensus.decide(None, functools.partial(self._next, number), math.inf):
                    self.shelf.take((key[0], key[1]))
                else:
                    in_background("admitting", self._admit, number)

    def _next(self, number: int, _: list[Any]) -> Key | None:
        """A version to drop, or None for a job to admit."""
        self._changed.wait()
        while self._acceptor and not self._closed and not self._crew.ended:
            if key := self._spent():
                return key
            if wire := self._acceptor.take(deadline_after(_TICK)):
                self._joining[number] = wire
                return None
        raise TransferError("closed")

    def _admit(self, number: int) -> None:
        def greet() -> Wire:
            wire, refusal = self._joining[number], ""
            assert wire
            if len(self.lines) + sum(n < number for n in list(self._joining)) >= MAX_SUBSCRIBERS:
                refusal = (
                    f"has {MAX_SUBSCRIBERS} subscribers, which is the limit; close some, or start "
                    f"another Publisher"
                )
            wire.exchange(refusal, deadline_after(GRACE_SECONDS))
            if refusal:
                raise Interrupted(refusal)
            return wire

        try:
            consensus = self._crew.consensus(f"admitting {number}")
            line = Line(consensus, True, greet, deadline_after(GRACE_SECONDS), self._on_note)
        except (Interrupted, OSError, TransferError, ValueError) as error:
            logger.info("a subscriber was not admitted: %s", error)
            return
        finally:
            if wire := self._joining.pop(number, None):
                wire.close()
        self.lines[line] = []
        line.listen()
        if self._closed:
            line.close()

    def _on_note(self, line: Line, note: list[Any] | None) -> None:
        match note:
            case ["read", str(tag), [str(run), int(number)], list(parts), budget, timeout]:
                serving = [thread for thread in self.lines.get(line, ()) if thread.is_alive()]
                if len(serving) >= 2 * MAX_FETCHES or len(_settings.parse_tag(tag)) == 0:
                    raise ValueError("too many reads, or one without a tag")
                what = (run, number), list(map(_decode_part, parts))
                limits = parse_budget(budget), _settings.parse_timeout(timeout)
                serving.append(
                    in_background("serving", self.shelf.serve, line.link, tag, *what, *limits)
                )
                if line in self.lines:
                    self.lines[line] = serving
            case None:
                self.lines.pop(line, None)
                self.shelf.stir()
                self._hear(line, None)
            case _:
                self._hear(line, note)

    def close(self) -> None:
        self._closed = True
        self._changed.set()
        if self._acceptor:
            self._acceptor.close()
        for line, serving in list(self.lines.items()):
            line.close()
            for thread in serving:  # One that is inside JAX at exit would abort the process.
                thread.join(1)
        self.shelf.clear(closing=True)


def _decode_part(part: Any) -> Part:
    paths, index, axis = part
    if type(paths) is not list or any(type(path) is not str for path in paths):
        raise ValueError("malformed paths")
    if index is not None:
        index = {k: slice(*v["slice"]) if type(v) is dict else v for k, v in dict(index).items()}
    return Part(paths, index, axis)
