"""Turns an authenticated connection between two jobs into a link.

The two jobs become one session of the core, with the listener's processes first. They tell each
other how many they are, open their sockets, and exchange the cards that say how to reach those.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jax_xhost._base._errors import printable
from jax_xhost._link._consensus import GRACE_SECONDS, Consensus, Interrupted, deadline_after
from jax_xhost._link._handshake import Wire
from jax_xhost._link._link import Link
from jax_xhost._runtime._session import Session
from jax_xhost._tree._tiling import Place

_MAX_PROCESSES = 1 << 16

# Equal links share their cached plans.
_place = functools.lru_cache(maxsize=64)(Place)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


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


def join(
    consensus: Consensus, listens: bool, get_wire: Callable[[], Wire], deadline: float
) -> Link:
    """One attempt. Only process 0 calls `get_wire`."""
    with contextlib.ExitStack() as always, contextlib.ExitStack() as on_failure:
        wires: list[Wire] = []

        def meet(_: list[Any]) -> Any:
            wires.append(always.enter_context(contextlib.closing(get_wire())))
            # The connector waits here until the listener calls accept().
            limit = deadline_after(GRACE_SECONDS) if listens else deadline
            count = _exchange(
                wires[0],
                consensus.size,
                limit,
                lambda n: type(n) is int and 0 < n <= _MAX_PROCESSES,
            )
            return count, *wires[0].peer

        count, host, port = consensus.decide(None, meet, deadline)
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
        session = Session("link", first + consensus.rank, names, cards, host)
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
        on_failure.pop_all()
        return Link(session, first, peers)
