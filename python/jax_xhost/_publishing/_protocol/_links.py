"""The links that one process has open, and what the rules need of a link."""

import collections
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from jax_xhost._publishing._protocol import _messages as m
from jax_xhost._publishing._protocol._bases import Patch


class Running(Protocol):
    """A `Transfer`."""

    def done(self) -> bool: ...
    def progress(self) -> tuple[int, int]: ...
    def result(self) -> Any: ...


class Patching(Running, Protocol):
    """A `Patcher`."""

    def totals(self) -> tuple[int, ...]: ...


class Encoding(Protocol):
    """A `ChangeSender`."""

    def done(self) -> bool: ...
    def result(self) -> None: ...


class DataLink(Protocol):
    """This process's end of a link. No method waits for the other job."""

    card: m.Card

    def introduce(self, cards: Sequence[m.Card]) -> None: ...

    def send(self, leaves: dict[str, Any], part: m.Part, selection: m.Selection) -> Running: ...

    def receive(self, dsts: dict[str, Any], budget: float, timeout: float) -> Running: ...

    def send_changes(
        self, leaves: dict[str, Any], history: Any, patches: Sequence[Patch]
    ) -> Encoding: ...

    def receive_changes(self, dsts: dict[str, Any]) -> Patching: ...

    def close(self) -> None:
        """Ends every transfer on it. Once it returns, none of them touches any memory."""


class Links:
    """A link that is not here has been closed, or could not be opened."""

    def __init__(
        self,
        rank: int,
        open_link: Callable[[m.OpenLink], DataLink],
        outbox: collections.deque[m.Report],
    ) -> None:
        self._rank, self._open_link, self._outbox = rank, open_link, outbox
        self._open: dict[int, DataLink] = {}

    def numbers(self) -> list[int]:
        return list(self._open)

    def get(self, number: int) -> DataLink | None:
        return self._open.get(number)

    def open(self, order: m.OpenLink) -> None:
        try:
            link = self._open[order.link] = self._open_link(order)
        except (RuntimeError, ValueError) as error:  # It lacks a port, perhaps not for long.
            self._outbox.append(m.LinkLost(order.link, str(error)))
        else:
            self._outbox.append(m.LinkOpened(order.link, self._rank, link.card))

    def introduce(self, order: m.Introduce) -> None:
        if link := self._open.get(order.link):
            try:
                link.introduce(order.cards)
            except ValueError as error:
                self.break_off(order.link, str(error))

    def close(self, number: int) -> None:
        if link := self._open.get(number):
            link.close()
            del self._open[number]

    def break_off(self, number: int, why: str) -> None:
        """Closes a link unasked. The publisher then has all other processes close it too."""
        self._outbox.append(m.LinkLost(number, why))
        self.close(number)
