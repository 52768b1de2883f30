"""Who reads which snapshot from where, and which snapshot is overwritten next.

A publisher has at most two snapshots. Their serial numbers count the calls of `publish`.
"""

import dataclasses
import math
from typing import Any

from jax_xhost._publishing._protocol._bases import Base
from jax_xhost._publishing._protocol._change_log import ChangeLog
from jax_xhost._publishing._protocol._messages import Contents, Wish

# A fetch whose bytes stand still for this long loses its claim on a snapshot, or gives up a relay.
# Less wastes the work of a sampler that only paused; more lets a dead one hold up the others.
STALL_SECONDS = 3.0
# Readers that one relay serves at once. With 1 the relays form a chain, as deep as they are many;
# with more, each divides its network among them.
FAN_OUT = 2
# After this many relays have failed it, a fetch reads from the publisher.
RELAY_TRIES = 2
# A relay is no longer offered once it has failed this many subscribers that then fetched well from
# elsewhere. With 1, a reader that merely paused would cost everybody a healthy relay.
RELAY_COMPLAINTS = 2
# How long after the last `publish` a second snapshot that nobody reads is kept for reuse.
SPARE_SECONDS = 1.0


@dataclasses.dataclass(eq=False)
class Attempt:
    """One attempt of a fetch, as the publisher knows it."""

    subscriber: int
    fetch: int
    number: int
    wish: Wish
    heard: float  # When it was asked for or granted, or last said that bytes arrive.
    bases: tuple[Base, ...] = ()
    # When the fetch first got a version. A fetch that starts again keeps this, and so its place.
    since: float | None = None
    failed_relays: tuple[int, ...] = ()  # Their tickets.
    serial: int = 0  # Of its snapshot, once it is granted.
    version: int | None = None
    ticket: int = 0
    moved: int = 0  # Bytes, as its subscriber has last reported them.
    total: int = 0
    relay: "Attempt | None" = None  # Whose copy it reads, unless it reads the publisher's.
    readers: set["Attempt"] = dataclasses.field(default_factory=set)
    lends: bool = False
    paths: frozenset[str] = frozenset()
    complaints: set[int] = dataclasses.field(default_factory=set)  # Subscribers that it has failed.


@dataclasses.dataclass(frozen=True)
class _Publishing:
    """A call of `publish` that has begun."""

    serial: int
    reused: int  # The snapshot that it overwrites, or 0.
    newest_was_wanted: bool


@dataclasses.dataclass(frozen=True)
class Snapshots:
    """It is replaced whole, so that Ctrl-C in `publish` cannot leave it half changed."""

    newest: int = 0  # The serial of the snapshot that fetches are given, or 0.
    older: int = 0
    version: int | None = None  # The last that was published, even if its snapshot is lost.
    contents: Contents = dataclasses.field(default_factory=Contents)
    log: ChangeLog = dataclasses.field(default_factory=ChangeLog)
    problem: str = ""  # Why it is lost, if so.
    published_at: float = 0.0
    publishing: _Publishing | None = None
    last_call: int = 0  # The serial of the last call of `publish` that has ended.

    @property
    def kept(self) -> tuple[int, ...]:
        return tuple(serial for serial in (self.older, self.newest) if serial)


class Grants:
    def __init__(self) -> None:
        self.snapshots = Snapshots()
        self._attempts: dict[int, dict[int, Attempt]] = {}  # By subscriber and fetch.
        self._waiting: dict[Attempt, None] = {}  # In the order in which they asked.
        self._direct: set[Attempt] = set()  # Those that read from the publisher.
        self._relays: dict[int, Attempt] = {}  # Of the newest snapshot, by ticket, earliest first.

    # Fetches.

    def of(self, subscriber: int) -> dict[int, Attempt]:
        """That subscriber's running attempts, by fetch."""
        return self._attempts.get(subscriber, {})

    def ask(self, attempt: Attempt) -> None:
        if earlier := self.of(attempt.subscriber).get(attempt.fetch):
            attempt.since, attempt.failed_relays = earlier.since, earlier.failed_relays
            if earlier.relay:
                attempt.failed_relays += (earlier.relay.ticket,)
            self.end(earlier, whole=False)
        self._attempts.setdefault(attempt.subscriber, {})[attempt.fetch] = attempt
        self._waiting[attempt] = None

    def end(self, attempt: Attempt, whole: bool) -> None:
        del self._attempts[attempt.subscriber][attempt.fetch]
        self._waiting.pop(attempt, None)
        self._direct.discard(attempt)
        if whole:
            self._blame_relays(attempt)
        else:
            self._stop_lending(attempt)
        if attempt.relay:
            attempt.relay.readers.discard(attempt)
            attempt.relay = None

    def _blame_relays(self, attempt: Attempt) -> None:
        """Only now is it clear that what the fetch asked for was not to blame."""
        for relay in filter(None, map(self._relays.get, attempt.failed_relays)):
            relay.complaints.add(attempt.subscriber)
            if len(relay.complaints) >= RELAY_COMPLAINTS:
                self._stop_lending(relay)

    def withdraw(self, subscriber: int, ticket: int) -> None:
        if (relay := self._relays.get(ticket)) and relay.subscriber == subscriber:
            self._stop_lending(relay)

    def leave(self, subscriber: int) -> None:
        for attempt in list(self.of(subscriber).values()):
            self.end(attempt, whole=False)
        self._attempts.pop(subscriber, None)
        for ticket in list(self._relays):
            self.withdraw(subscriber, ticket)

    def _stop_lending(self, relay: Attempt) -> None:
        relay.lends = False
        self._relays.pop(relay.ticket, None)

    def satisfiable(self) -> list[Attempt]:
        """The waiting attempts for which the newest version will do."""
        return [attempt for attempt in self._waiting if self._will_do(attempt)]

    def _will_do(self, attempt: Attempt) -> bool:
        lowest, version = attempt.wish.at_least, self.snapshots.version
        return bool(self.snapshots.newest) and (lowest is None or lowest <= (version or 0))

    def next_to_grant(self, newcomers: bool) -> Attempt | None:
        """Without `newcomers`, only fetches that have had a version before are considered."""
        if (call := self.snapshots.publishing) and call.reused == self.snapshots.newest:
            return None
        fitting = (a for a in self._waiting if newcomers or a.since is not None)
        return next(filter(self._will_do, fitting), None)

    def grant(self, attempt: Attempt, ticket: int, relays: set[int], now: float) -> None:
        """Gives it the newest snapshot, at one of the subscribers `relays` if that is possible."""
        del self._waiting[attempt]
        attempt.serial, attempt.ticket, attempt.heard = self.snapshots.newest, ticket, now
        attempt.version = self.snapshots.version
        if attempt.since is None:
            attempt.since = now
        if self._relays or attempt.wish.lends:
            attempt.paths = frozenset().union(*(p.paths for p in attempt.wish.selection.parts))
        if len(attempt.failed_relays) < RELAY_TRIES:
            allowed = (relay for relay in self._relays.values() if relay.subscriber in relays)
            attempt.relay = next((relay for relay in allowed if _can_serve(relay, attempt)), None)
        if attempt.relay:
            attempt.relay.readers.add(attempt)
        else:
            self._direct.add(attempt)
        if attempt.wish.lends:
            attempt.lends = True
            self._relays[ticket] = attempt

    def any_running(self, now: float) -> bool:
        """Whether a fetch that has had a version is still within its own timeout."""
        attempts = (a for each in self._attempts.values() for a in each.values())
        running = (a for a in attempts if a.since is not None and (a.serial or self._will_do(a)))
        return any(now - attempt.heard < attempt.wish.timeout for attempt in running)

    # Snapshots.

    def _readers(self, serial: int) -> list[Attempt]:
        return [attempt for attempt in self._direct if attempt.serial == serial]

    def begin_publish(self, serial: int, now: float) -> int:
        """Returns the snapshot whose memory the new one is to take, or 0 if it must allocate.

        If both are wanted, the one that stays is that of the oldest fetch which is not stalled. So
        however fast versions come, each slow sampler in turn becomes the oldest, and finishes.
        """

        def age(attempts: list[Attempt]) -> float:
            alive = (a for a in attempts if not a.serial or now - a.heard < STALL_SECONDS)
            return min((now if a.since is None else a.since for a in alive), default=math.inf)

        older, newest = self.snapshots.older, self.snapshots.newest
        of_older, of_newest = self._readers(older), self._readers(newest) + self.satisfiable()
        if older and (not of_older or (of_newest and age(of_newest) < age(of_older))):
            reused = older
        else:
            reused = newest if older or not of_newest else 0
        self._change(publishing=_Publishing(serial, reused, bool(of_newest)))
        return reused

    def commit_publish(self, version: int, contents: Contents, log: ChangeLog, now: float) -> None:
        call, older, newest = self.snapshots.publishing, self.snapshots.older, self.snapshots.newest
        assert call
        if newest and call.reused != newest:
            older = newest if call.newest_was_wanted or self._readers(newest) else 0
        elif call.reused == older:
            older = 0
        self._relays.clear()
        self.snapshots = Snapshots(
            call.serial, older, version, contents, log, published_at=now, last_call=call.serial
        )

    def abort_publish(self, overwritten: bool, why: str) -> None:
        """Ends the call that has begun, if one has, as if it had not been made.

        If a process has `overwritten` some of the snapshot that it was to reuse, that is lost.
        """
        if not (call := self.snapshots.publishing):
            return
        lost: dict[str, Any] = {}
        if overwritten and call.reused == self.snapshots.older:
            lost = {"older": 0}
        elif overwritten and call.reused and call.reused == self.snapshots.newest:
            version = self.snapshots.version
            problem = f"version {version} was overwritten by a publish that failed with {why}"
            lost = {"newest": 0, "problem": problem}
        self._change(publishing=None, last_call=call.serial, **lost)

    def free_spare(self, now: float) -> None:
        """Gives up the older snapshot if it is of no more use."""
        snapshots = self.snapshots
        idle = not snapshots.publishing and now - snapshots.published_at > SPARE_SECONDS
        if snapshots.older and idle and not self._readers(snapshots.older):
            self._change(older=0)

    def _change(self, **fields: Any) -> None:
        self.snapshots = dataclasses.replace(self.snapshots, **fields)


def _can_serve(relay: Attempt, reader: Attempt) -> bool:
    if len(relay.readers) >= FAN_OUT or relay.subscriber == reader.subscriber:
        return False
    upstream: Attempt | None = relay
    # If one of these has failed, so will the relay.
    while upstream and upstream.lends and upstream.ticket not in reader.failed_relays:
        upstream = upstream.relay
    return upstream is None and reader.paths <= relay.paths
