"""A link between a subscriber and whoever serves it, with the notes that they exchange.

    the subscriber's process 0                                   the publisher's process 0
    watch -->                                                    once there is a newer version:
                                                             <-- newest(version, specs if changed)
    ask(fetch, attempt, what it wants) -->                       once there is a version for it:
                                                             <-- grant(fetch, attempt, where it is)
    read(tag, key, parts) --> every process of that source, which then sends the parts
    moving(fetch) -->                                            while bytes arrive
    ended(fetch, version or null) --> every process of the publisher

A note is a JSON list. One that is malformed ends the line.
"""

import contextlib
import functools
import json
import threading
import time
from collections.abc import Callable
from typing import Any, TypeAlias

from jax_xhost._base._errors import PeerError, printable
from jax_xhost._base._settings import logger
from jax_xhost._link import _handshake
from jax_xhost._link._consensus import Consensus
from jax_xhost._link._handshake import Wire
from jax_xhost._link._joining import join
from jax_xhost._link._link import Link

# A fetch whose bytes stand still for this long loses its claim on a snapshot, or gives up a relay.
# Less wastes the work of a sampler that only paused; more lets a dead one hold up the others.
STALL_SECONDS = 3.0

# Gets the line and a note, or None once the line has ended. It must not wait for anything.
Hear: TypeAlias = Callable[["Line", list[Any] | None], None]


def key_from(secret: object) -> bytes:
    """Other than a link's, so that neither can be mistaken for the other."""
    return _handshake.sign(_handshake.parse_secret(secret), b"publisher")


@functools.lru_cache(maxsize=16)
def _warn_once(obstacle: str) -> None:
    logger.warning("cannot connect a subscriber yet: %s", obstacle)


class Line:
    link: Link

    def __init__(
        self,
        consensus: Consensus,
        listens: bool,
        get_wire: Callable[[], Wire],
        deadline: float,
        hear: Hear,
    ) -> None:
        """Joins, as `join` does. No note is heard before `listen`."""
        self._hear, self._listening = hear, threading.Event()
        self.ended = False
        try:
            self.link = join(consensus, listens, get_wire, deadline, self._on_note)
        except BaseException as error:
            self.ended = True
            self._listening.set()
            # The core lacks a port or a thread, maybe not for long.
            if type(error) is RuntimeError:
                _warn_once(str(error))
                raise OSError(str(error)) from None
            raise

    def listen(self) -> None:
        self._listening.set()

    def _on_note(self, peer: int, note: bytes | None) -> None:
        self._listening.wait()
        if note is None or self.ended:
            return self.close()
        try:
            self._hear(self, list(json.loads(note)))
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            why = printable(str(error), 200)
            logger.warning("dropped %s, which broke the protocol: %s", self.link.peer, why)
            self.close()

    def tell(self, *note: Any, everyone: bool = False) -> None:
        """The other job's process 0. If it cannot hear, the line ends by itself."""
        text = json.dumps(note).encode()
        for peer in self.link._peers[: None if everyone else 1]:
            if not self.link.closed:
                try:
                    self.link._session.native.send_note(peer, text)
                except ValueError:
                    self.close()

    def close(self) -> None:
        """The other processes of both jobs notice, and close theirs."""
        self.ended = True
        if hasattr(self, "link"):
            self._listening.set()
            self.link._session.close(flush=False)
            self._hear(self, None)


def dial(host: str, port: int, key: bytes, seconds: float) -> Wire:
    """Raises OSError if trying again may help, and PeerError if it will not."""
    deadline = time.monotonic() + seconds
    try:
        wire = _handshake.dial(host, port, key, deadline)
    except PeerError as error:
        raise PeerError(f"{error}. (A Subscriber needs a Publisher there.)") from None
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(wire.close)
        if refusal := wire.exchange(None, deadline):
            raise PeerError(printable(str(refusal)))
        on_failure.pop_all()
    return wire
