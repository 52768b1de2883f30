"""The versions that one process has to give, and the sending of them to those who read."""

import contextlib
import dataclasses
import math
import threading
from typing import Any, TypeAlias

import jax

from jax_xhost._base import _abi
from jax_xhost._base._errors import printable
from jax_xhost._link._link import Link
from jax_xhost._runtime._call_transfer import turn_of
from jax_xhost._runtime._turn import Turn
from jax_xhost._tree._flatten import flatten
from jax_xhost._tree._leaf import name_of
from jax_xhost._tree._rows import parse_axes, parse_rows

Key: TypeAlias = tuple[str, int]  # One run of a publisher, and a number that rises within it.
_WITHDRAWN = "its version was overwritten or withdrawn"


@dataclasses.dataclass
class Part:
    """Leaves that travel in one transfer. The dicts go by path prefix."""

    paths: list[str]
    index: dict[str, Any] | None
    axis: dict[str, int] | int


@dataclasses.dataclass
class _Version:
    leaves: dict[str, Any] = dataclasses.field(default_factory=dict)  # By path, as they come.
    whole: bool = False
    sends: list[Turn] = dataclasses.field(default_factory=list)
    starting: threading.Lock = dataclasses.field(default_factory=threading.Lock)  # Guards `sends`.


def give_up(link: Link, tag: str, sends: bool, code: int, why: str) -> None:
    """Fails the tag's channels, so that no process of either job goes on waiting for this one."""
    with contextlib.suppress(ValueError):  # The link has closed.
        event = Turn(link._session, tag.encode()).event
        event.take_turn(math.inf, (0, 0), [(peer, sends) for peer in link._peers], False, b"", 0)
        event.fail(code, why)


class Shelf:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._held: dict[Key, _Version] = {}
        self._latest: Key = ("", 0)
        self._closed = False

    def held(self) -> list[Key]:
        return list(self._held)

    def open(self, key: Key) -> None:
        with self._changed:
            self._held[key], self._latest = _Version(), key
            self._changed.notify_all()

    def put(self, key: Key, leaves: dict[str, Any], whole: bool) -> None:
        with self._changed:
            if version := self._held.get(key):
                version.leaves |= leaves
                version.whole = whole
                self._changed.notify_all()

    def take(self, key: Key) -> dict[str, Any]:
        """Cuts its readers off, which waits for none of them. Its memory is then free to use."""
        with self._changed:
            version = self._held.pop(key, None) or _Version()
            self._changed.notify_all()
        with version.starting:
            for send in version.sends:
                send.event.fail(_abi.CANCELLED, _WITHDRAWN)
        for send in version.sends:
            send.wait_until_released()
        leaves, version.leaves, version.sends = version.leaves, {}, []
        return leaves

    def clear(self, closing: bool = False) -> None:
        self._closed |= closing
        for key in self.held():
            self.take(key)
        self.stir()

    def stir(self) -> None:
        """Lets those who wait notice that their link has closed."""
        with self._changed:
            self._changed.notify_all()

    def serve(
        self, link: Link, tag: str, key: Key, parts: list[Part], budget: float, timeout: float
    ) -> None:
        """Starts to send each part as soon as it is here. A reader always hears why one is not."""
        code, why = _abi.CANCELLED, _WITHDRAWN
        try:
            for part in parts:
                if not self._send(link, tag, key, part, budget, timeout):
                    break
            else:
                return
        except (ValueError, TypeError) as error:
            code, why = _abi.MISMATCH, printable(str(error))
        except RuntimeError as error:
            code, why = _abi.SYSTEM, printable(str(error))
        give_up(link, tag, True, code, why)

    def _send(
        self, link: Link, tag: str, key: Key, part: Part, budget: float, timeout: float
    ) -> bool:
        def settled() -> bool:
            if version := self._held.get(key):
                return version.whole or link.closed or all(p in version.leaves for p in part.paths)
            passed = key[0] == self._latest[0] and key[1] <= self._latest[1]
            return passed or self._closed or link.closed

        with self._changed:
            in_time = self._changed.wait_for(settled, min(timeout, threading.TIMEOUT_MAX))
            if not (in_time and (version := self._held.get(key))) or link.closed:
                return False
            if missing := [path for path in part.paths if path not in version.leaves]:
                raise ValueError(
                    f"{name_of(missing[0])} of dsts is not published; subscriber.specs() lists the "
                    f"paths that are"
                )
            leaves = {path: version.leaves[path] for path in part.paths}
        try:
            jax.block_until_ready(leaves)  # Or `take` would wait for the computation too.
        except RuntimeError:
            if self._held.get(key) is version:
                raise
        with version.starting:
            if self._held.get(key) is not version:
                return False
            tree = flatten(leaves, "arrays")[0]
            parse_rows(part.index, "index", tree, parse_axes(part.axis, tree), True)
            send = link.send(
                leaves, index=part.index, axis=part.axis, budget=budget, tag=tag, timeout=timeout
            )
            version.sends = [s for s in version.sends if s.number in s.session.pending]
            version.sends.append(turn_of(send))
        return True
