"""A subscriber's loop. In process 0 it keeps up the connection to the publisher."""

import errno
import functools
import math
import os
import socket
import time
from typing import Any

from jax_xhost._base._errors import PeerError, printable
from jax_xhost._base._settings import logger
from jax_xhost._link._addresses import address_to_dial, own_host, peer_of
from jax_xhost._link._handshake import (
    GREETING_SECONDS,
    Credentials,
    authenticate_listener,
    secure,
)
from jax_xhost._link._names import harmless_name
from jax_xhost._link._wire import Steps, Wire
from jax_xhost._publishing._changes._provenance import Provenance
from jax_xhost._publishing._connection import Connection
from jax_xhost._publishing._loop import Loop, own_profile
from jax_xhost._publishing._protocol import _codec
from jax_xhost._publishing._protocol import _messages as m
from jax_xhost._publishing._protocol._fetch_leader import BEAT_SECONDS, FetchLeader
from jax_xhost._publishing._stalls import Stall
from jax_xhost._runtime import _tallies
from jax_xhost._tree._leaf import name_of

_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.5  # Between attempts to connect.


class SubscriberLoop(Loop):
    """
    Attributes:
        fetch_leader: In process 0.
    """

    def __init__(self, address: str, credentials: Credentials, name: str) -> None:
        self._target = address_to_dial(address, "publisher")
        super().__init__("subscriber")
        self.address = printable(address.strip())
        self.fetch_leader: FetchLeader | None = None
        if self.channel.rank == 0:
            self.leader = self.fetch_leader = FetchLeader(self.channel.size, self.address)
        self.member.outbox.append(own_profile(self.channel.rank))
        self.provenance = Provenance()
        self._credentials, self._name = credentials, name
        self._connection: Connection | None = None
        self._untried: list[Any] = []  # What the publisher's host name has resolved to.
        self._due = 0.0  # When to dial, or to give up on a publisher that does not answer.
        self._pause = _FIRST_PAUSE

    @property
    def source_name(self) -> str:
        """The publisher's name or, until that is known, its address."""
        name = self.fetch_leader.publisher if self.fetch_leader else self.member.receiver.source
        return name or self.address

    def waiting_fetches(self) -> list[dict[str, Any]]:
        """Entries for `stats()`. A fetch that has its transfers is listed by those instead.

        It takes no lock, since a signal handler or a log handler may be asking.
        """
        receiver, now, entries = self.member.receiver, time.monotonic(), []
        for fetch in receiver.fetches.copy().values():
            if (not fetch.receiving or fetch.preparing) and (wait := receiver.wait_of(fetch, now)):
                entries.append(
                    {
                        "peer": self.address,
                        "direction": "fetch",
                        "tag": None,
                        "bytes": 0,
                        "moved": 0,
                        "seconds": now - fetch.began,
                        "outcome": printable(wait.why),
                        "idle": max(now - wait.since, 0.0),
                        "peer_name": self.source_name,
                        "process_name": self.source_name,
                    }
                )
        return entries

    def _stalls(self, now: float) -> list[Stall]:
        receiver, name, found = self.member.receiver, self.source_name, []
        source = name if name == self.address else f"{name} at {self.address}"
        for fetch in receiver.fetches.values():
            wait, timeout = receiver.wait_of(fetch, now), fetch.wish.timeout
            # One that is about to time out needs no warning, nor one that is meant to wait.
            if (
                wait
                and now - wait.since < timeout
                and not (wait.for_version and timeout == math.inf)
            ):
                what = f"a fetch from {source}: {wait.why}"
                found.append(Stall(fetch.number, now - wait.since, what))
        return found

    def _tend_sockets(self) -> float:
        leader, now = self.fetch_leader, time.monotonic()
        if not leader:
            return math.inf
        if now >= self._due and len(leader.profiles) == self.channel.size:
            if self._connection:
                self._connection.close(TimeoutError("it did not answer"))
            else:
                self._dial(leader, now)
            return now
        look = now + BEAT_SECONDS / 2 if leader.busy else math.inf
        return min(look, self._due) if self._due > now else look

    def _dial(self, leader: FetchLeader, now: float) -> None:
        try:
            if not self._untried:
                self._untried = socket.getaddrinfo(*self._target, type=socket.SOCK_STREAM)
            family, *_, address = self._untried.pop(0)
            wire = Wire(socket.socket(family), listens=False)
        except (OSError, ValueError) as error:
            return self._disconnect(error)
        self._due = now + GREETING_SECONDS
        self._connection = Connection(wire, self.reactor.selector, self._disconnect)
        self._connection.start(self._converse(leader, wire, address))

    def _converse(self, leader: FetchLeader, wire: Wire, address: Any) -> Steps[None]:
        if (code := wire.socket.connect_ex(address)) not in (0, errno.EINPROGRESS):
            raise OSError(code, os.strerror(code))
        yield from authenticate_listener(wire, self._credentials)
        profiles = [profile for _, profile in sorted(leader.profiles.items())]
        encrypt = yield from secure(
            wire, any(p.encrypt for p in profiles), any(p.rdma for p in profiles)
        )
        wire.send(_codec.encode(m.Hello(m.Job(self._name, tuple(p.host for p in profiles)))))
        with self._stepping():
            leader.connected(m.Route(own_host(wire.socket), peer_of(wire.socket)[0], encrypt))
        while True:
            message = _codec.decode((yield from wire.receive()), m.FromPublisher)
            if isinstance(message, m.Refused):
                raise PeerError(printable(message.why))
            if isinstance(message, m.Welcome):
                message = m.Welcome(harmless_name(message.name))
                self._due, self._pause, self._untried = math.inf, _FIRST_PAUSE, []
            with self._stepping() as now:
                leader.from_publisher(message, now)

    def _disconnect(self, error: Exception | None) -> None:
        assert self.fetch_leader
        self._connection = None
        if isinstance(error, m.ProtocolError):
            logger.warning("the publisher at %s broke the protocol: %s", self.address, error)
        if isinstance(error, PeerError):
            obstacle = m.Failure("refused", f"{self.address} {error}")
        else:
            obstacle = m.Failure(
                "refused" if isinstance(error, ValueError) else "broken", str(error)
            )
        with self._stepping() as now:
            self.fetch_leader.disconnected(obstacle)
        self._due = now if self._untried else now + self._pause
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    def _obey(self, order: m.Order, now: float) -> None:
        super()._obey(order, now)
        if isinstance(order, m.Connected):
            self.data_links.prepare(order.route)
        elif isinstance(order, m.Repairing):
            _tallies.count("repaired", len(order.paths))
            self.after_step.append(functools.partial(self._warn_of_repair, order))

    def _warn_of_repair(self, order: m.Repairing) -> None:
        more = f" and {len(order.paths) - 1} more" if len(order.paths) > 1 else ""
        logger.warning(
            "%s differed from version %d of %s after its changes had been written, and will be "
            "fetched whole. Something has written to that memory since the last fetch",
            name_of(order.paths[0]) + more,
            order.version,
            self.source_name,
        )

    def _send(self, address: int, message: m.Message) -> None:
        # Without a welcome, this is a newer connection than the one that the message was for.
        if self._connection and self._due == math.inf:
            self._connection.send(message)

    def _close_sockets(self) -> None:
        if self._connection:
            self._connection.close()
