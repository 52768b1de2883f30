"""A publisher's loop. In process 0 it admits subscribers, and talks to all of them."""

import contextlib
import functools
import itertools
import math
import secrets
import time
import weakref

from jax_xhost._base._settings import logger
from jax_xhost._link._acceptor import Acceptor
from jax_xhost._link._addresses import join_address, own_host, peer_of
from jax_xhost._link._handshake import Credentials, secure
from jax_xhost._link._names import harmless_name
from jax_xhost._link._wire import Steps, Wire
from jax_xhost._publishing import _stalls
from jax_xhost._publishing._connection import Connection
from jax_xhost._publishing._loop import Loop
from jax_xhost._publishing._protocol import _codec
from jax_xhost._publishing._protocol import _messages as m
from jax_xhost._publishing._protocol._coordinator import Coordinator
from jax_xhost._runtime import _lifecycle

_TICK_SECONDS = 0.5  # Between looks for idle links and for a spare snapshot.

_listening: "weakref.WeakValueDictionary[str, PublisherLoop]" = weakref.WeakValueDictionary()


def statuses() -> dict[str, m.Status]:
    """Of the publishers that listen in this process, by their addresses."""
    loops = {} if _lifecycle.is_forked() else _listening.copy()
    return {address: loop.between_steps(loop.status) for address, loop in loops.items()}


class PublisherLoop(Loop):
    """
    Attributes:
        coordinator: In process 0, once it listens.
    """

    def __init__(self) -> None:
        super().__init__("publisher")
        self.coordinator: Coordinator | None = None
        self._acceptor: Acceptor | None = None
        self._connections: dict[int, Connection] = {}  # By subscriber.
        self._numbers = itertools.count(1)
        self._encrypt = self._rdma = False

    def listen(
        self,
        address: str,
        credentials: Credentials,
        name: str,
        profiles: list[m.Profile],
        history: int,
    ) -> str:
        """For process 0, before `start`. Returns the address that subscribers are to dial."""
        self._encrypt = any(profile.encrypt for profile in profiles)
        self._rdma = any(profile.rdma for profile in profiles)
        job = m.Job(name, tuple(profile.host for profile in profiles))
        self.leader = self.coordinator = Coordinator(job, 1 + secrets.randbits(60), history)
        self._acceptor = Acceptor(address, credentials, self.reactor.selector, self._connect)
        _listening[self._acceptor.address] = self
        return self._acceptor.address

    def status(self) -> m.Status:
        """For process 0, between two steps."""
        assert self.coordinator
        return self.coordinator.status(time.monotonic())

    def _connect(self, wire: Wire) -> None:
        number = next(self._numbers)
        on_close = functools.partial(self._disconnect, number)
        connection = self._connections[number] = Connection(wire, self.reactor.selector, on_close)
        connection.start(self._converse(number, wire))

    def _converse(self, number: int, wire: Wire) -> Steps[None]:
        assert self.coordinator
        host, port = peer_of(wire.socket)
        encrypt = yield from secure(wire, self._encrypt, self._rdma)
        hello = _codec.decode((yield from wire.receive()), m.FromSubscriber)
        if isinstance(hello, m.Inspect):
            with self._stepping():
                status = self.status()
            self._send(number, status)
            with contextlib.suppress(OSError):  # It hangs up once it has read that.
                yield from wire.receive()
            return
        if not isinstance(hello, m.Hello):
            raise m.ProtocolError("no greeting")
        job = m.Job(harmless_name(hello.job.name), hello.job.hosts)
        route = m.Route(own_host(wire.socket), host, encrypt)
        with self._stepping():
            admitted = self.coordinator.admit(number, job, join_address(host, port), route)
        self._deliver()
        while admitted:
            message = _codec.decode((yield from wire.receive()), m.FromSubscriber)
            with self._stepping() as now:
                self.coordinator.from_subscriber(number, message, now)

    def _disconnect(self, number: int, error: Exception | None) -> None:
        assert self.coordinator
        del self._connections[number]
        entry = self.member.roster.get(number)
        who = f"the subscriber {entry.name}" if entry else "a subscriber"
        if isinstance(error, m.ProtocolError):
            logger.warning("dropped %s, which broke the protocol: %s", who, error)
        elif isinstance(error, ValueError):
            logger.warning("refused %s: %s", who, error)
        elif error:
            logger.info("%s has gone: %s", who, error)
        with self._stepping():
            self.coordinator.leave(number)

    def _obey(self, order: m.Order, now: float) -> None:
        super()._obey(order, now)
        if isinstance(order, m.Admitted):
            self.data_links.prepare(order.route)

    def _tend_sockets(self) -> float:
        if not self._acceptor:
            return math.inf
        return min(self._acceptor.tick(), time.monotonic() + _TICK_SECONDS)

    def _stalls(self, now: float) -> list[_stalls.Stall]:
        """Only fetches that have been given a version count. The others wait for this job."""
        if not self.coordinator:
            return []
        found = []
        for who in self.coordinator.subscriber_statuses(now, _stalls.FIRST_WARNING_SECONDS):
            running = [fetch for fetch in who.fetches if fetch.version is not None]
            if fetch := max(running, key=lambda fetch: fetch.idle, default=None):
                relay = f" from the relay {fetch.relay}" if fetch.relay else ""
                what = (
                    f"the fetch of version {fetch.version} by {who.name} at {who.address}{relay}: "
                    f"waiting for it to take more bytes; it has reported {fetch.moved}"
                )
                found.append(_stalls.Stall(who.address, fetch.idle, what))
        return found

    def _send(self, address: int, message: m.Message) -> None:
        if connection := self._connections.get(address):
            connection.send(message)

    def _close_sockets(self) -> None:
        for connection in list(self._connections.values()):
            connection.close()
        if self._acceptor:
            _listening.pop(self._acceptor.address, None)
            self._acceptor.close()
            self._acceptor = None  # It refers back to this object.
