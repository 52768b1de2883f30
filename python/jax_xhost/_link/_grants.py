"""Process 0's rules: who reads which snapshot from where, and which one is overwritten next.

It does no I/O, takes no lock and reads no clock.
"""

import dataclasses
import math
from collections.abc import Hashable, Iterator

from jax_xhost._link._line import STALL_SECONDS

# Readers that one relay serves at once. With 1 the relays form a chain, as deep as they are many;
# with more, each divides its network among them.
FAN_OUT = 2
_RELAY_TRIES = 2  # After this many relays have failed it, a fetch reads from the publisher.


@dataclasses.dataclass(eq=False)
class Request:
    """One attempt of a fetch."""

    subscriber: Hashable
    fetch: int
    attempt: int
    at_least: float
    paths: frozenset[str]
    relay: str | None  # Where it will lend what it gets.
    timeout: float
    heard: float  # When it was granted, or last said that bytes arrive.
    since: float = 0  # When the fetch first got a version. A restart does not make it younger.
    failed_relays: int = 0
    serial: int = 0  # Of its snapshot, once granted.
    ticket: int = 0  # Rises with each grant.
    source: "Request | None" = None  # The relay that it reads from.
    readers: set["Request"] = dataclasses.field(default_factory=set)
    whole: bool = False
    lends: bool = True


class Grants:
    def __init__(self) -> None:
        self.serial, self.version = 0, -math.inf  # Of the newest snapshot.
        self._older = 0  # The other one's serial, if there is one.
        self._open: dict[tuple[Hashable, int], Request] = {}
        self._relays: dict[Hashable, Request] = {}  # Of the newest, earliest first.
        self._tickets = 0

    def count(self, subscriber: Hashable) -> int:
        return sum(owner is subscriber for owner, _ in self._open)

    def ask(self, request: Request) -> None:
        if lent := self._relays.pop(request.subscriber, None):
            lent.lends = False
        if earlier := self._open.get((request.subscriber, request.fetch)):
            request.since, request.failed_relays = earlier.since, earlier.failed_relays
            if earlier.source:
                earlier.source.lends = False
                request.failed_relays += 1
            self.end(request.subscriber, request.fetch, False)
        self._open[request.subscriber, request.fetch] = request

    def moving(self, subscriber: Hashable, fetch: int, now: float) -> None:
        if request := self._open.get((subscriber, fetch)):
            request.heard = now

    def end(self, subscriber: Hashable, fetch: int, whole: bool) -> None:
        if request := self._open.pop((subscriber, fetch), None):
            request.whole = whole
            request.lends &= whole
            if request.source:
                request.source.readers.discard(request)
                request.source = None

    def leave(self, subscriber: Hashable) -> None:
        for owner, fetch in list(self._open):
            if owner is subscriber:
                self.end(owner, fetch, False)
        if lent := self._relays.pop(subscriber, None):
            lent.lends = False

    def grant(self, now: float, newcomers: bool = True) -> Iterator[Request]:
        """Gives the newest version to those who wait for it."""
        for request in self._open.values():
            waits = self.serial and not request.serial and request.at_least <= self.version
            if not waits or not (newcomers or request.since):
                continue
            self._tickets += 1
            request.serial, request.ticket, request.heard = self.serial, self._tickets, now
            request.since = request.since or now
            if request.failed_relays < _RELAY_TRIES:
                fitting = (relay for relay in self._relays.values() if _fits(relay, request))
                request.source = next(fitting, None)
            if request.source:
                request.source.readers.add(request)
            if request.relay:
                self._relays.pop(request.subscriber, None)
                self._relays[request.subscriber] = request
            yield request

    def _readers(self, serial: int) -> list[Request]:
        return [r for r in self._open.values() if serial and r.serial == serial and not r.source]

    def publish(self, version: int, now: float) -> list[int]:
        """Makes a new snapshot the newest, and returns the serials of those that stay beside it."""

        def claim(serial: int) -> float:
            moving = (r.since for r in self._readers(serial) if now - r.heard < STALL_SECONDS)
            return min(moving, default=math.inf)

        read = [serial for serial in (self._older, self.serial) if self._readers(serial)]
        self._older = min(read, key=claim, default=0)
        self.serial, self.version = self.serial + 1, version
        self._relays.clear()
        return [self._older] if self._older else []

    def spent(self) -> int:
        """The older snapshot's serial, once, if nobody reads it any more; else 0."""
        spent = 0 if self._readers(self._older) else self._older
        self._older -= spent
        return spent

    def running(self, now: float) -> bool:
        """Whether a fetch that has had a version is still within its timeout."""
        return any(r.since and now - r.heard < r.timeout for r in self._open.values())


def _fits(relay: Request, request: Request) -> bool:
    if len(relay.readers) >= FAN_OUT or relay.subscriber is request.subscriber:
        return False
    upstream: Request | None = relay
    while upstream and upstream.lends:  # If one of these has failed, so will the relay.
        upstream = upstream.source
    return upstream is None and request.paths <= relay.paths
