"""A session that other jobs join and leave while it runs, on one port and one set of threads."""

from collections.abc import Callable, Sequence

import jax

from jax_xhost._runtime._failures import Failures
from jax_xhost._runtime._session import PeerInfo, Session, preparer
from jax_xhost._tree._tiling import Place


class OpenSession(Session):
    """It works in the background, and makes no transfers itself: each `JoinedSession` does."""

    def __init__(self, route_to: str, encrypt: bool, on_report: Callable[[], None]) -> None:
        """`on_report` is called, on any thread, whenever a transfer may have ended."""
        self._on_report = on_report
        self.guests: dict[int, JoinedSession] = {}  # By the core's number for each of them.
        rank = jax.process_index()
        super().__init__(
            "open", rank, [], None, route_to, encrypt, listener=lambda peer, note: None
        )
        self.listen_address: str = self.stats()["listen_address"]

    def _advance_reported(self) -> None:
        super()._advance_reported()
        self._on_report()

    def describe_peer(self, peer: int) -> PeerInfo | None:
        joined = self.guests.get(peer)
        return joined.describe_peer(peer) if joined else None


class JoinedSession(Session):
    """An open session as it looks to transfers with one other job, numbered as on a link.

    It has no thread or socket of its own, and shares the open session's calls under way.

    Attributes:
        card: What that job's processes need in order to reach this one.
    """

    def __init__(
        self, host: OpenSession, here: Place, names: Sequence[str], guests: range, guest_name: str
    ) -> None:
        self.native, first, self.card = host.native.join(
            here.rank, names, guests.start, len(guests)
        )
        self._host, self._peers = host, range(first, first + len(guests))
        self.here, self.peer_name, self.closed = here, guest_name, False
        self._addresses = [guest_name] * len(guests)  # Until they are introduced.
        self.encrypted, self.listener, self.identity = host.encrypted, host.listener, host.identity
        self.pending, self.ending, self.workers = host.pending, host.ending, host.workers
        self.prepare, self.failures = preparer(), Failures(wanted=False)
        host.guests.update(dict.fromkeys(self._peers, self))

    def introduce(self, addresses: Sequence[str], cards: Sequence[str]) -> None:
        self.native.introduce(cards)
        self._addresses = list(addresses)

    def describe_peer(self, peer: int) -> PeerInfo:
        return PeerInfo(self._addresses[peer - self._peers.start], self.peer_name)

    def reap(self) -> None:
        self._host.reap()

    def close(self, flush: bool) -> None:
        """Fails its transfers at once. When it returns, none of them touches any memory."""
        self.closed = True
        self.native.close()
        for peer in self._peers:
            self._host.guests.pop(peer, None)
        self.prepare.cache_clear()
        self.reap()
