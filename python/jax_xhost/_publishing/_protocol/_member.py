"""The state of any one process of a publisher or a subscriber. It does as its process 0 says."""

import collections
import dataclasses
from collections.abc import Callable

from jax_xhost._publishing._protocol import _messages as m
from jax_xhost._publishing._protocol._links import DataLink, Links
from jax_xhost._publishing._protocol._receiver import Receiver
from jax_xhost._publishing._protocol._snapshot_store import SnapshotStore


@dataclasses.dataclass
class RosterEntry:
    name: str
    address: str
    version: int | None = None  # The last that it fetched.


class Member:
    """
    Attributes:
        outbox: Messages for this job's process 0.
        roster: A publisher's subscribers, by their numbers.
        connected: Whether a subscriber is.
    """

    def __init__(self, rank: int, open_link: Callable[[m.OpenLink], DataLink]) -> None:
        self.outbox: collections.deque[m.Report] = collections.deque()
        self.links = Links(rank, open_link, self.outbox)
        self.store = SnapshotStore(self.links, self.outbox)
        self.receiver = Receiver(rank, self.links, self.store, self.outbox)
        self.roster: dict[int, RosterEntry] = {}
        self.connected = False

    def handle(self, order: m.Order, now: float) -> None:
        self.receiver.leader_heard_at = now
        match order:
            case m.OpenLink():
                self._close_link(order.link, "it was opened again")
                self.links.open(order)
            case m.Introduce():
                self.links.introduce(order)
            case m.CloseLink(link, why):
                self._close_link(link, why)
            case m.Serve():
                self.receiver.reclaim(())  # A relay's user may have donated what it lends.
                self.store.serve(order)
            case m.Keep():
                self.keep(order)
            case m.Admitted(subscriber, name, address):
                self.roster[subscriber] = RosterEntry(name, address)
            case m.Fetched(subscriber, version):
                self.roster[subscriber].version = version
            case m.Left(subscriber):
                del self.roster[subscriber]
            case m.Connected():
                self.connected = True
            case m.Disconnected():
                self.disconnect("the publisher has gone")
            case m.Grant():
                self.receiver.receive(order)
            case m.Waiting():
                self.receiver.note_wait(order, now)
            case m.Finish():
                self.receiver.finish(order)

    def keep(self, order: m.Keep) -> None:
        for serial in self.store.held():
            if serial <= order.latest and serial not in order.serials:
                self.store.take(serial)

    def disconnect(self, why: str) -> None:
        """Closes every link, and lets go of every snapshot."""
        self.connected = False
        for link in self.links.numbers():
            self._close_link(link, why)
        self.receiver.stop_lending()
        self.roster.clear()

    def _close_link(self, link: int, why: str) -> None:
        self.receiver.link_closing(link, why)
        self.links.close(link)
        self.store.forget(link)

    def step(self) -> bool:
        """Does one piece of the work that is due, if any is, and says whether it has."""
        return self.store.step() or self.receiver.step()

    @property
    def waits_for_device(self) -> bool:
        return self.store.waits_for_device or self.receiver.waits_for_device
