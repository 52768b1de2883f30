"""Turns an authenticated connection between two jobs into a link.

The two jobs become one session of the core, with the listener's processes first. They settle
whether to encrypt, tell each other how many they are, open their sockets, and exchange the cards
that say how to reach those.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jax_xhost import _native
from jax_xhost._base import _settings
from jax_xhost._base._errors import printable
from jax_xhost._base._settings import logger
from jax_xhost._link._addresses import join_address, route_towards
from jax_xhost._link._consensus import GRACE_SECONDS, Consensus, Interrupted, deadline_after
from jax_xhost._link._handshake import Wire
from jax_xhost._link._link import Link
from jax_xhost._runtime._session import Listener, Session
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


def _host_id() -> str:
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    return ""


def _exchange(wire: Wire, message: Any, deadline: float, valid: Callable[[Any], bool]) -> Any:
    try:
        answer = wire.exchange(message, deadline)
    except OSError as error:
        raise Interrupted(str(error)) from None
    if not valid(answer):
        raise Interrupted("its message is malformed")
    return answer


def _secure(wire: Wire, wishes: list[list[bool]], listens: bool, deadline: float) -> bool:
    """Encrypts the wire if any process of either job asks for that, and says whether one does.

    Each of this job's processes has a wish: whether it is set to encrypt, and whether to `rdma`.
    """
    ours = [any(column) for column in zip(*wishes, strict=True)]
    theirs = _exchange(
        wire, ours, deadline, lambda w: type(w) is list and list(map(type, w)) == [bool] * 2
    )
    if not (ours[0] or theirs[0]):
        return False
    if ours[1] or theirs[1]:
        problem = (
            "one side of the link is set to encrypt and one to the transport 'rdma', which cannot "
            "be encrypted; give both jobs the same JAX_XHOST_ENCRYPT and JAX_XHOST_TRANSPORT"
        )
        if not listens:
            raise ValueError(problem)
        logger.warning("refused the job at %s: %s", join_address(*wire.peer), problem)
        raise Interrupted(problem)
    try:
        wire.encrypt(deadline_after(GRACE_SECONDS))
    except OSError as error:
        raise Interrupted(str(error)) from None
    return True


def _start_connecting(session: Session, peers: range) -> None:
    """Dials now, since a peer that cannot reach us would otherwise wait for our first call."""
    program = _native.Program([], [(peer, True) for peer in peers], "", False)
    _native.Event(session.native, 0, b"", None, False).connect(_settings.current().timeout, program)


def join(
    consensus: Consensus,
    listens: bool,
    get_wire: Callable[[], Wire],
    deadline: float,
    listener: Listener | None = None,
) -> Link:
    """One attempt. Only process 0 calls `get_wire`."""
    with contextlib.ExitStack() as always, contextlib.ExitStack() as on_failure:
        wires: list[Wire] = []

        def meet(wishes: list[Any]) -> Any:
            wires.append(always.enter_context(contextlib.closing(get_wire())))
            # The connector waits here until the listener calls accept().
            limit = deadline_after(GRACE_SECONDS) if listens else deadline
            encrypt = _secure(wires[0], wishes, listens, limit)
            count = _exchange(
                wires[0],
                consensus.size,
                deadline_after(GRACE_SECONDS),
                lambda n: type(n) is int and 0 < n <= _MAX_PROCESSES,
            )
            return count, encrypt, *wires[0].peer

        settings = _settings.current()
        wish = [settings.encrypt, settings.transport == "rdma"]
        count, encrypt, host, port = consensus.decide(wish, meet, deadline)
        first, peers = (
            (0, range(consensus.size, consensus.size + count)) if listens else (count, range(count))
        )
        theirs = [
            f"process {rank} of the job at {join_address(host, port)}" for rank in range(count)
        ]
        # The other job reads these names too, in what we tell it of errors.
        role = "listening" if listens else "connecting"
        ours = [f"process {rank} of the {role} job" for rank in range(consensus.size)]
        names = ours + theirs if listens else theirs + ours
        cards = _Cards()
        session = Session(
            "link", first + consensus.rank, names, cards, route_towards(host), encrypt, listener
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

            others = _exchange(wires[0], entries, deadline_after(GRACE_SECONDS), valid)
            return entries + others if listens else others + entries

        own = [cards.own, session.stats()["listen_address"], _host_id()]
        entries = consensus.decide(own, trade, deadline_after(GRACE_SECONDS))
        hosts: dict[str, int] = {}
        session.here = _place(
            first + consensus.rank, tuple(hosts.setdefault(e[2], len(hosts)) for e in entries)
        )
        session.labels = [printable(address, 100) for _, address, _ in entries]
        cards.all = [card for card, _, _ in entries]
        _start_connecting(session, peers)
        on_failure.pop_all()
        return Link(session, first, peers)
