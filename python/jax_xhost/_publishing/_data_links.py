"""The links on which a publisher's or a subscriber's arrays travel, all in one open session."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax

from jax_xhost._base._errors import printable
from jax_xhost._base._settings import logger
from jax_xhost._link._addresses import route_towards
from jax_xhost._link._link import Link
from jax_xhost._link._names import harmless_name, process_names
from jax_xhost._publishing._changes._history import History
from jax_xhost._publishing._changes._patching import Patcher
from jax_xhost._publishing._changes._sending import ChangeSender
from jax_xhost._publishing._protocol import _messages as m
from jax_xhost._publishing._protocol._bases import Patch
from jax_xhost._runtime._open_session import JoinedSession, OpenSession
from jax_xhost._runtime._transfer import Transfer
from jax_xhost._tree._tiling import Place

# Equal links share their cached plans.
_place = functools.lru_cache(maxsize=64)(Place)

# Gives a context in which the user's threads may use the loop's state.
Aside: TypeAlias = Callable[[], contextlib.AbstractContextManager[None]]


class DataLinks:
    """It has one session, unless other jobs come by several interfaces or differ in encryption."""

    def __init__(self, wake: Callable[[], None], aside: Aside) -> None:
        self._wake, self._aside = wake, aside
        self._sessions: dict[tuple[str, bool], OpenSession] = {}
        self._obstacle = ""  # The last that was logged.

    def prepare(self, route: m.Route) -> None:
        """Opens the route's session ahead of its first link, which tries again if this fails."""
        with contextlib.suppress(RuntimeError, ValueError):
            self._session(route)

    def open(self, order: m.OpenLink) -> "SessionLink":
        assert order.route
        return SessionLink(self._session(order.route), order, self._aside, self._wake)

    def submit(self, task: Callable[[], None]) -> None:
        """Has a worker run the task. A link must have been opened."""
        next(iter(self._sessions.values())).workers.submit(task)

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            while self._sessions:
                stack.callback(self._sessions.popitem()[1].close, False)

    def _session(self, route: m.Route) -> OpenSession:
        key = route.interface, route.encrypt
        if key not in self._sessions:
            try:
                towards = route_towards(route.towards)
                self._sessions[key] = OpenSession(towards, route.encrypt, self._wake)
            except (RuntimeError, ValueError) as error:  # It lacks a port or a thread, perhaps.
                if str(error) != self._obstacle:
                    self._obstacle = str(error)
                    logger.warning("cannot connect a subscriber yet: %s", error)
                raise
        return self._sessions[key]


class SessionLink:
    """A `DataLink`. The source's processes have the first ranks."""

    def __init__(
        self, host: OpenSession, order: m.OpenLink, aside: Aside, wake: Callable[[], None]
    ) -> None:
        self._aside, self._wake = aside, wake
        self._changes: ChangeSender | Patcher | None = None  # Of the latest attempt that had any.
        self._starting = threading.RLock()  # Held while a send starts.
        source, reader = order.source, order.reader
        sources = range(len(source.hosts))
        readers = range(sources.stop, sources.stop + len(reader.hosts))
        own, peers = (sources, readers) if order.serves else (readers, sources)
        if len(own) != jax.process_count():
            raise ValueError("the publisher is wrong about the number of this job's processes")
        numbers: dict[str, int] = {}
        hosts = tuple(numbers.setdefault(h, len(numbers)) for h in source.hosts + reader.hosts)
        source_name, reader_name = harmless_name(source.name), harmless_name(reader.name)
        self._session = JoinedSession(
            host,
            _place(own[jax.process_index()], hosts),
            process_names(source_name, len(sources)) + process_names(reader_name, len(readers)),
            peers,
            reader_name if order.serves else source_name,
        )
        self._link, self._peers = Link(self._session, own.start, peers), peers
        self.card = m.Card(host.listen_address, self._session.card)

    def introduce(self, cards: Sequence[m.Card]) -> None:
        addresses = [printable(card.address, 100) for card in cards]
        self._session.introduce(addresses, [printable(card.text) for card in cards])

    def send(self, leaves: dict[str, Any], part: m.Part, selection: m.Selection) -> Transfer:
        """It has no timeout, since its reader keeps that and has the link closed.

        A reader's long index makes it slow to start, so `publish` may go on meanwhile.
        """
        indices = (selection.indices[number] for number in part.indices)
        with self._aside(), self._starting:
            return self._link.send(
                leaves,
                index={index.prefix: _index_value(index) for index in indices} or None,
                axis={axis.prefix: axis.axis for axis in part.axes} or 0,
                budget=selection.budget,
                timeout=math.inf,
            )

    def receive(self, dsts: dict[str, Any], budget: float, timeout: float) -> Transfer:
        return self._link.receive(dsts, budget=budget, timeout=timeout)

    def send_changes(
        self, leaves: dict[str, Any], history: History, patches: Sequence[Patch]
    ) -> ChangeSender:
        sender = ChangeSender(self._session, self._peers, leaves, history, patches, self._wake)
        self._changes = sender
        return sender

    def receive_changes(self, dsts: dict[str, Any]) -> Patcher:
        self._changes = patcher = Patcher(self._session, self._peers, dsts, self._wake)
        return patcher

    def close(self) -> None:
        if self._changes:
            self._changes.stop()
        with self._starting:
            self._session.close(flush=False)


def _index_value(index: m.Index) -> slice | tuple[int, ...] | None:
    return slice(*index.span) if index.span else index.rows
