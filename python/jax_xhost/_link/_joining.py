"""Turns an authenticated connection between two jobs into a link.

The two jobs become one session of the core, with the listener's processes first. They settle
whether to encrypt, tell each other how many they are, open their sockets, and exchange the cards
that say how to reach those.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

from jax_xhost import _native
from jax_xhost._base import _settings
from jax_xhost._base._errors import printable
from jax_xhost._base._settings import logger
from jax_xhost._link._addresses import peer_of, route_towards
from jax_xhost._link._consensus import GRACE_SECONDS, Consensus, Interrupted, deadline_after
from jax_xhost._link._handshake import secure
from jax_xhost._link._link import Link
from jax_xhost._link._names import harmless_name, host_id, process_names
from jax_xhost._link._wire import Wire
from jax_xhost._runtime._session import Session
from jax_xhost._tree._tiling import Place

_MAX_PROCESSES = 1 << 16

# Equal links share their cached plans.
_place = functools.lru_cache(maxsize=64)(Place)


class _Cards:
    """The store of a link's session. Its keys end in a rank."""

    def __init__(self) -> None:
        self.own = ""
        self.published = threading.Event()
        self.all: list[str] = []

    def put(self, key: str, value: str) -> None:
        self.own = value
        self.published.set()

    def try_get(self, key: str) -> str | None:
        return self.all[int(key.rpartition("/")[2])] if self.all else None


def _exchange(wire: Wire, message: Any, valid: Callable[[Any], bool]) -> Any:
    try:
        answer = wire.run(wire.exchange(message), deadline_after(GRACE_SECONDS))
    except OSError as error:
        raise Interrupted(str(error)) from None
    if not valid(answer):
        raise Interrupted("its message is malformed")
    return answer


def _secure(wire: Wire, settings: list[list[bool]]) -> bool:
    """`settings` says of each process whether it is set to encrypt, and whether to `rdma`."""
    encrypt, rdma = map(any, zip(*settings, strict=True))
    try:
        return wire.run(secure(wire, encrypt, rdma), deadline_after(GRACE_SECONDS))
    except OSError as error:
        raise Interrupted(str(error)) from None
    except ValueError as error:
        if not wire.listens:
            raise
        logger.warning("refused a job on %s: %s", peer_of(wire.socket)[0], error)
        raise Interrupted(str(error)) from None


def _is_job(answer: Any) -> bool:
    """Whether it is a name and a number of processes."""
    has_types = type(answer) is list and list(map(type, answer)) == [str, int]
    return has_types and 0 < answer[1] <= _MAX_PROCESSES


def _start_connecting(session: Session, peers: range) -> None:
    """Dials now, since a peer that cannot reach us would otherwise wait for our first call."""
    program = _native.Program([], [(peer, True) for peer in peers], "", False)
    _native.Event(session.native, 0, b"", None, False).connect(_settings.current().timeout, program)


def join(
    consensus: Consensus, listens: bool, name: str, get_wire: Callable[[], Wire], deadline: float
) -> Link:
    """One attempt. Only process 0 calls `get_wire`, and its `name` is the job's."""
    with contextlib.ExitStack() as always, contextlib.ExitStack() as on_failure:
        wires: list[Wire] = []

        def meet(settings: list[Any]) -> Any:
            wires.append(wire := always.enter_context(contextlib.closing(get_wire())))
            try:
                host, _ = peer_of(wire.socket)
            except OSError as error:
                raise Interrupted(str(error)) from None
            encrypt = _secure(wire, settings)
            peer_name, count = _exchange(wire, [name, consensus.size], _is_job)
            return name, harmless_name(peer_name), count, encrypt, host

        settings = _settings.current()
        own_settings = [settings.encrypt, settings.transport == "rdma"]
        job_name, peer_name, count, encrypt, host = consensus.decide(own_settings, meet, deadline)
        first, peers = (
            (0, range(consensus.size, consensus.size + count)) if listens else (count, range(count))
        )
        # The other job reads these names too, in what we tell it of errors.
        ours, theirs = process_names(job_name, consensus.size), process_names(peer_name, count)
        names = ours + theirs if listens else theirs + ours
        cards = _Cards()
        session = Session(
            "link", first + consensus.rank, names, cards, route_towards(host), encrypt
        )
        on_failure.callback(session.close, False)
        session.identity = consensus.step
        cards.published.wait()

        def trade(entries: list[Any]) -> Any:
            def valid(answer: Any) -> bool:
                return (
                    type(answer) is list
                    and len(answer) == count
                    and all(type(e) is list and list(map(type, e)) == [str] * 3 for e in answer)
                )

            others = _exchange(wires[0], entries, valid)
            return entries + others if listens else others + entries

        own = [cards.own, session.stats()["listen_address"], host_id()]
        entries = consensus.decide(own, trade, deadline_after(GRACE_SECONDS))
        hosts: dict[str, int] = {}
        session.here = _place(
            first + consensus.rank, tuple(hosts.setdefault(e[2], len(hosts)) for e in entries)
        )
        session.labels = [printable(address, 100) for _, address, _ in entries]
        session.peer_name = peer_name
        cards.all = [card for card, _, _ in entries]
        _start_connecting(session, peers)
        on_failure.pop_all()
        return Link(session, first, peers)
