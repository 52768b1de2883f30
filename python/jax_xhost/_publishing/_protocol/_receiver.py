"""One process's share of a subscriber's fetches: it receives, reports, and lends what it has."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from jax_xhost._base._errors import MismatchError, PeerError, TransferTimeout, reason_of
from jax_xhost._publishing._protocol import _messages as m
from jax_xhost._publishing._protocol import _selecting
from jax_xhost._publishing._protocol._bases import Base
from jax_xhost._publishing._protocol._fetch_leader import ALIVE_SECONDS, BEAT_SECONDS
from jax_xhost._publishing._protocol._links import Links, Patching, Running
from jax_xhost._publishing._protocol._snapshot_store import SnapshotStore

# How much longer than a fetch's timeout a process waits for any word from its process 0.
LEADER_GRACE_SECONDS = 30.0
_NO_LEADER = "process 0 of this job is stopped, or has not made this Subscriber"


class Destinations(Protocol):
    """A `FetchRequest`. Leaves go by path."""

    def is_ready(self) -> bool: ...
    def slots(self, paths: Sequence[str]) -> dict[str, Any]: ...
    def put_back(self, leaves: dict[str, Any] | None) -> None: ...
    def to_lend(self, paths: Sequence[str]) -> dict[str, Any]: ...
    def claimed(self, paths: Sequence[str]) -> dict[str, Any]: ...
    def note_origin(self, stamp: int) -> None: ...


@runtime_checkable
class OpenDestinations(Destinations, Protocol):
    """An `OpenRequest`, for a fetch without a template."""

    def prepare_for(self, contents: m.Contents) -> None: ...
    def error(self) -> BaseException | None: ...


class Wait(NamedTuple):
    """What a fetch waits for."""

    since: float
    why: str
    for_version: bool = False  # Whether all is well, and only a version is missing.


@dataclasses.dataclass(eq=False)
class LocalFetch:
    number: int
    wish: m.Wish
    destinations: Destinations
    # Called once, with the version or the failure, when nothing is written any more.
    on_end: Callable[[int | None, m.Failure | None], None]
    began: float
    bases: tuple[Base, ...] = ()
    announced: bool = False  # Whether process 0 has been told of it.
    touched: bool = False  # Whether its destinations may have been written.
    wait: Wait | None = None  # As process 0 has last said.
    # Of its latest attempt:
    grant: m.Grant | None = None
    preparing: bool = False  # Whether destinations are being made for it.
    receiving: bool = False
    transfers: list[Running] = dataclasses.field(default_factory=list)
    patching: Patching | None = None  # The first of those, if it gets changes.
    collected: int = 0  # How many of those have given their destinations back.
    reported: int = 0  # Bytes.

    def moved(self) -> int:
        return sum(transfer.progress()[0] for transfer in self.transfers)


class Receiver:
    def __init__(
        self, rank: int, links: Links, store: SnapshotStore, outbox: collections.deque[m.Report]
    ) -> None:
        self._rank, self._links, self._store, self._outbox = rank, links, store, outbox
        self.fetches: dict[int, LocalFetch] = {}  # Those that have not ended.
        self.leader_heard_at = 0.0
        self.source = ""  # The publisher's name, once it is known.
        self._lent: dict[int, int] = {}  # The versions of finished fetches, by ticket.
        self._beat_at = 0.0

    # Calls of the user's.

    def begin(self, fetch: LocalFetch) -> None:
        self.fetches[fetch.number] = fetch

    def refuse(self, number: int, why: str) -> None:
        """The call was wrong or interrupted in this process, so the others' fetch cannot go on."""
        failure = m.Failure("refused", f"process {self._rank} of this job could not fetch: {why}")
        if number in self.fetches:
            self._give_up(self.fetches[number], dataclasses.replace(failure, kind="cancelled"))
        else:
            self._outbox.append(m.Started(number, self._rank, math.inf, None, failure))

    def reclaim(self, leaves: Iterable[Any]) -> None:
        """Stops lending the copies that hold any of these arrays, or one that has been deleted."""
        wanted = set(map(id, leaves)) if self._lent else set()
        for ticket in list(self._lent):
            arrays = (x for x in self._store.leaves(ticket).values() if hasattr(x, "is_deleted"))
            if any(id(array) in wanted or array.is_deleted() for array in arrays):
                self._withdraw(ticket)

    def cancel(self, fetch: LocalFetch) -> bool:
        """Ends the fetch if nothing has been written, and says whether it has."""
        if fetch.number not in self.fetches or fetch.touched or fetch.moved():
            return False
        if fetch.receiving:
            self._end_attempt(fetch, m.Failure("broken", "the fetch was being cancelled"))
        if fetch.touched:  # Bytes came just now, so it goes on with another attempt.
            return False
        why = f"process {self._rank} of this job cancelled the fetch"
        self._give_up(fetch, m.Failure("cancelled", why))
        return True

    def fail_all(self, failure: m.Failure) -> None:
        for fetch in list(self.fetches.values()):
            self._end(fetch, None, failure)

    # Orders of process 0.

    def receive(self, grant: m.Grant) -> None:
        if not (fetch := self.fetches.get(grant.fetch)):
            return
        self._stop(fetch)
        fetch.grant, fetch.receiving, fetch.patching = grant, True, None
        fetch.transfers, fetch.collected, fetch.reported = [], 0, 0
        if not self._links.get(grant.link):
            return self._end_attempt(fetch, m.Failure("broken", "its link could not be opened"))
        if fetch.wish.lends:
            self._store.put(grant.ticket, {}, whole=False)
        if grant.contents and isinstance(fetch.destinations, OpenDestinations):
            fetch.wish, fetch.preparing = _selecting.for_contents(fetch.wish, grant.contents), True
            fetch.destinations.prepare_for(grant.contents)
        else:
            self._start_receiving(fetch, grant)

    def _end_preparing(self, fetch: LocalFetch) -> None:
        assert fetch.grant and isinstance(fetch.destinations, OpenDestinations)
        fetch.preparing = False
        if error := fetch.destinations.error():
            why = f"process {self._rank} of this job could make no destinations for version"
            failure = m.Failure("mismatch", f"{why} {fetch.grant.version}: {reason_of(error)}")
            return self._give_up(fetch, failure)
        self._start_receiving(fetch, fetch.grant)
        self._report_progress(fetch, fetch.grant)

    def _start_receiving(self, fetch: LocalFetch, grant: m.Grant) -> None:
        if not (link := self._links.get(grant.link)):
            return self._end_attempt(fetch, m.Failure("broken", "its link has been closed"))
        selection, destinations = fetch.wish.as_it_travels(grant), fetch.destinations
        try:
            if patched := [path for patch in grant.patches for path in patch.paths]:
                fetch.patching = link.receive_changes(destinations.claimed(patched))
                fetch.transfers.append(fetch.patching)
            for part in selection.parts:
                slots = destinations.slots(part.paths)
                fetch.transfers.append(link.receive(slots, selection.budget, fetch.wish.timeout))
        except Exception as error:
            destinations.put_back(getattr(error, "dsts", None))
            self._end_attempt(fetch, _failure_of(error))

    def note_wait(self, order: m.Waiting, now: float) -> None:
        self.source = order.source
        if fetch := self.fetches.get(order.fetch):
            fetch.wait = Wait(now - order.idle, order.why, order.for_version) if order.why else None

    def finish(self, order: m.Finish) -> None:
        if fetch := self.fetches.get(order.fetch):
            self._end(fetch, order.version, order.failure)

    def link_closing(self, link: int, why: str) -> None:
        for fetch in self.fetches.values():
            if fetch.grant and fetch.grant.link == link:
                while fetch.receiving and self._collect_next(fetch):  # It may be whole already.
                    pass
                if fetch.receiving:
                    self._end_attempt(fetch, m.Failure("broken", why))

    def stop_lending(self) -> None:
        for ticket in self._store.held():
            self._withdraw(ticket)

    # Progress.

    @property
    def waits_for_device(self) -> bool:
        """If so, nothing will tell when `step` can go on."""
        return any(not fetch.announced or fetch.preparing for fetch in self.fetches.values())

    def wait_of(self, fetch: LocalFetch, now: float) -> Wait | None:
        """None while its bytes are moving, in any of the job's processes."""
        heard = max(fetch.began, self.leader_heard_at)
        if not fetch.announced:
            return Wait(fetch.began, "a computation here still uses its destinations")
        if self._rank and now - heard > 2 * ALIVE_SECONDS:
            return Wait(heard, _NO_LEADER)
        if not fetch.wait and not fetch.grant:
            return Wait(fetch.began, "it has not been given a version yet")
        return fetch.wait

    def step(self) -> bool:
        """Takes one fetch a step further, if any can go on, and says whether it has."""
        for fetch in self.fetches.values():
            if not fetch.announced and fetch.destinations.is_ready():
                self._announce(fetch, None)
                return True
            if fetch.preparing and fetch.destinations.is_ready():
                self._end_preparing(fetch)
                return True
            if fetch.receiving and self._collect_next(fetch):
                return True
        return False

    def tick(self, now: float) -> None:
        if now - self._beat_at < BEAT_SECONDS / 2:
            return
        self._beat_at = now
        for fetch in [each for each in self.fetches.values() if self._is_stuck(each, now)]:
            why = (
                f"no progress for {fetch.wish.timeout:g} s on a fetch: a computation in process "
                f"{self._rank} of this job still uses its destinations. Raise the timeout"
            )
            self._give_up(fetch, m.Failure("timeout", why))
        for fetch in list(self.fetches.values()):
            if fetch.receiving and fetch.grant and fetch.moved() > fetch.reported:
                self._report_progress(fetch, fetch.grant)
            silence = now - max(fetch.began, self.leader_heard_at)
            if self._rank and silence > fetch.wish.timeout + LEADER_GRACE_SECONDS:
                self._give_up(fetch, m.Failure("timeout", _NO_LEADER))

    def _report_progress(self, fetch: LocalFetch, grant: m.Grant) -> None:
        fetch.reported, total = fetch.moved(), sum(each.progress()[1] for each in fetch.transfers)
        self._outbox.append(
            m.Progress(fetch.number, grant.ticket, self._rank, fetch.reported, total)
        )

    def _is_stuck(self, fetch: LocalFetch, now: float) -> bool:
        """Process 0 keeps a fetch's timeout only once it has been told of the fetch."""
        overdue = not fetch.announced and now - fetch.began > fetch.wish.timeout
        return overdue and not fetch.destinations.is_ready()

    def _announce(self, fetch: LocalFetch, failure: m.Failure | None) -> None:
        fetch.announced = True
        wish = None if self._rank else fetch.wish
        self._outbox.append(
            m.Started(fetch.number, self._rank, fetch.wish.timeout, wish, failure, fetch.bases)
        )

    def _collect_next(self, fetch: LocalFetch) -> bool:
        part = fetch.collected
        if not self._links.get(fetch.grant.link if fetch.grant else 0):  # Ctrl-C has hit `cancel`.
            self._end_attempt(fetch, m.Failure("broken", "the fetch was being cancelled"))
            return True
        if fetch.preparing or not fetch.transfers[part].done():
            return False
        if failure := self._collect(fetch):
            self._end_attempt(fetch, failure)
            return True
        whole = fetch.collected == len(fetch.transfers)
        if fetch.grant and fetch.grant.ticket in self._store.held() and not fetch.patching:
            leaves = fetch.destinations.to_lend(fetch.wish.selection.parts[part].paths)
            self._store.put(fetch.grant.ticket, leaves, whole)
        if whole:
            self._end_attempt(fetch, None)
        return True

    def _collect(self, fetch: LocalFetch) -> m.Failure | None:
        """Takes back the destinations of the next transfer, which has ended."""
        part = fetch.collected
        fetch.collected += 1
        try:
            fetch.destinations.put_back(fetch.transfers[part].result())
        except Exception as error:
            fetch.destinations.put_back(getattr(error, "dsts", None))
            return _failure_of(error)
        return None

    def _end_attempt(self, fetch: LocalFetch, failure: m.Failure | None) -> None:
        assert fetch.grant
        if failure:
            self._stop(fetch)
        fetch.receiving = False
        fetch.touched |= not failure
        ticket, relayed = fetch.grant.ticket, fetch.grant.relayed
        totals = fetch.patching.totals() if fetch.patching and not failure else ()
        self._outbox.append(
            m.Outcome(fetch.number, ticket, self._rank, fetch.moved(), relayed, failure, totals)
        )

    def _stop(self, fetch: LocalFetch) -> None:
        """Afterwards, nothing writes or reads the fetch's destinations."""
        if not fetch.grant:
            return
        self._withdraw(fetch.grant.ticket)
        if fetch.receiving:
            self._links.close(fetch.grant.link)
            while fetch.collected < len(fetch.transfers):
                self._collect(fetch)
            # NCCL may have written more than it has reported.
            fetch.touched |= bool(fetch.moved() or (fetch.wish.on_gpu and fetch.transfers))
            fetch.receiving = fetch.preparing = False

    def _give_up(self, fetch: LocalFetch, failure: m.Failure) -> None:
        if fetch.announced:
            self._outbox.append(m.Outcome(fetch.number, 0, self._rank, 0, False, failure))
        else:
            self._announce(fetch, failure)
        self._end(fetch, None, failure)

    def _end(self, fetch: LocalFetch, version: int | None, failure: m.Failure | None) -> None:
        if version is None or not fetch.grant:
            self._stop(fetch)
        else:
            if fetch.grant.stamp:
                fetch.destinations.note_origin(fetch.grant.stamp)
            if fetch.patching and fetch.grant.ticket in self._store.held():  # Now it is checked.
                [everything] = fetch.wish.selection.as_one_part().parts
                leaves = fetch.destinations.to_lend(everything.paths)
                self._store.put(fetch.grant.ticket, leaves, whole=True)
            self._keep_lending(fetch.grant.ticket, version)
        if not fetch.announced:  # Process 0 remembers the fetch until every process has called.
            self._announce(fetch, failure)
        fetch.on_end(version, failure)
        del self.fetches[fetch.number]

    def _keep_lending(self, ticket: int, version: int) -> None:
        """A finished fetch replaces the copies that are older, and those that it covers."""
        lends = ticket in self._store.held()
        paths = self._store.leaves(ticket).keys() if lends else set[str]()
        for other, its_version in list(self._lent.items()):
            if its_version < version or self._store.leaves(other).keys() <= paths:
                self._withdraw(other)
        if lends:
            self._lent[ticket] = version

    def _withdraw(self, ticket: int) -> None:
        if ticket in self._store.held():
            self._outbox.append(m.Withdrawn(ticket))
            self._lent.pop(ticket, None)
            self._store.take(ticket)


def _failure_of(error: Exception) -> m.Failure:
    if isinstance(error, MismatchError):
        return m.Failure("mismatch", str(error))
    if isinstance(error, TransferTimeout):
        return m.Failure("timeout", str(error))
    if isinstance(error, m.ProtocolError):
        return m.Failure("refused", f"the publisher broke the protocol: {error}")
    if isinstance(error, PeerError):
        return m.Failure("broken", str(error))
    return m.Failure("failed", f"the fetch failed: {reason_of(error)}")
