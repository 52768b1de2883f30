"""The state of a publisher's process 0: its subscribers, their fetches, and its snapshots."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable

from jax_xhost._publishing._protocol import _messages as m
from jax_xhost._publishing._protocol import _selecting
from jax_xhost._publishing._protocol._bases import Patch
from jax_xhost._publishing._protocol._change_log import ChangeLog, Findings
from jax_xhost._publishing._protocol._grants import Attempt, Grants
from jax_xhost._publishing._protocol._link_table import End, LinkTable
from jax_xhost._publishing._protocol._messages import OWN_JOB, ProtocolError

MAX_SUBSCRIBERS = 1024


@dataclasses.dataclass
class _Subscriber:
    job: m.Job
    address: str
    route: m.Route
    version: int | None = None  # The last that it fetched.
    told: tuple[int, str] = 0, ""  # The serial and the problem of its last announcement.
    digest: str | None = None  # Of the last contents that it has been sent.


class Coordinator:
    """No method does more than a moment's work, since `publish` may be waiting to call the next.

    Attributes:
        outbox: Pairs of an address and a message. Those for a subscriber that has left are void.
    """

    def __init__(self, job: m.Job, first_number: int, history: int = 0) -> None:
        """Links, tickets and stamps count from `first_number`, so that two runs share none."""
        self.outbox: collections.deque[tuple[int, m.Message]] = collections.deque()
        self._job, self._first_number, self._history = job, first_number, history
        self._numbers = itertools.count(first_number)
        self._grants = Grants()
        self._links = LinkTable(self._numbers, self.outbox)
        self._subscribers: dict[int, _Subscriber] = {}
        self._by_encryption: dict[bool, set[int]] = {False: set(), True: set()}
        self._watching: dict[
            int, None
        ] = {}  # Subscribers that have heard the news, and ask for more.
        self._due: dict[int, None] = {}  # Those that ask, and have not heard it.
        self._known = self._grants.snapshots  # As this job and `_due` last took note of them.
        self._closing = False

    # Subscribers.

    def admit(self, number: int, job: m.Job, address: str, route: m.Route) -> bool:
        if len(self._subscribers) >= MAX_SUBSCRIBERS:
            why = (
                f"has {MAX_SUBSCRIBERS} subscribers, which is the limit; close some, or start "
                f"another Publisher"
            )
            self.outbox.append((number, m.Refused(why)))
            return False
        self._subscribers[number] = _Subscriber(job, address, route)
        self._by_encryption[route.encrypt].add(number)
        self.outbox.append((OWN_JOB, m.Admitted(number, job.name, address, route)))
        self.outbox.append((number, m.Welcome(self._job.name)))
        return True

    def leave(self, number: int) -> None:
        if not (subscriber := self._subscribers.pop(number, None)):
            return
        self._by_encryption[subscriber.route.encrypt].remove(number)
        self._watching.pop(number, None)
        self._due.pop(number, None)
        self._links.close_all_of(number, f"{subscriber.job.name} has gone")
        self._grants.leave(number)
        self.outbox.append((OWN_JOB, m.Left(number)))

    def from_subscriber(self, number: int, message: m.FromSubscriber, now: float) -> None:
        """After a `ProtocolError`, the subscriber is to be disconnected."""
        attempts = self._grants.of(number)
        match message:
            case m.Hello() | m.Inspect():
                raise ProtocolError("a second greeting")
            case m.Watch():
                has_heard = self._subscribers[number].told == (
                    self._known.newest,
                    self._known.problem,
                )
                (self._watching if has_heard else self._due)[number] = None
            case m.Ask(fetch, attempt, wish, bases):
                if fetch in attempts:
                    self._links.release(attempts[fetch], False, now)
                elif len(attempts) >= m.MAX_FETCHES:
                    raise ProtocolError("too many fetches")
                self._grants.ask(Attempt(number, fetch, attempt, wish, now, bases))
            case m.Moving(fetch, moved, total):
                if running := attempts.get(fetch):
                    running.heard, running.moved, running.total = now, moved, total
            case m.Ended(fetch, version):
                if fetch in attempts:
                    if version is not None:
                        self._subscribers[number].version = attempts[fetch].version
                    self._links.release(attempts[fetch], version is not None, now)
                    self._grants.end(attempts[fetch], version is not None)
                if version is not None:
                    self.outbox.append((OWN_JOB, m.Fetched(number, version)))
            case _:
                self._on_link_report(number, message)

    def from_member(self, report: m.Report, now: float) -> None:
        assert isinstance(report, m.LinkReport)
        self._on_link_report(OWN_JOB, report)

    def _on_link_report(self, sender: int, report: m.LinkReport) -> None:
        if isinstance(report, m.LinkOpened):
            self._links.opened(sender, report)
        elif isinstance(report, m.Withdrawn):
            self._grants.withdraw(sender, report.ticket)
        elif not (link := self._links.find(report.link, sender)):
            return
        elif isinstance(report, m.LinkLost):
            self._links.close(link, report.why)
        else:
            # What a relay cannot send, the publisher may yet.
            if sender == OWN_JOB and link.attempt:
                rejection = m.Rejected(link.attempt.fetch, report.failure)
                self.outbox.append((link.reader.address, rejection))
            self._links.close(link, report.failure.text)

    def step(self, now: float) -> bool:
        """Makes one announcement or one grant, if any is due, and says whether it has."""
        if self._grants.snapshots is not self._known:
            self._take_note()
            return True
        if attempt := self._grants.next_to_grant(newcomers=not self._closing):
            self._grant(attempt, now)
        elif self._due:
            self._announce(next(iter(self._due)))
        else:
            return False
        return True

    def tick(self, now: float) -> None:
        self._links.close_expired(now)
        self._grants.free_spare(now)
        self._take_note()

    def _take_note(self) -> None:
        """Draws the consequences of a change of snapshots, which `publish` leaves to the loop."""
        old, new = self._known, self._grants.snapshots
        self._known = new
        if (old.kept, old.last_call) != (new.kept, new.last_call):
            self.outbox.append((OWN_JOB, m.Keep(new.kept, new.last_call)))
        if old.newest != new.newest or old.problem != new.problem:
            self._due |= self._watching
            self._watching.clear()

    def _announce(self, number: int) -> None:
        del self._due[number]
        subscriber, known = self._subscribers[number], self._known
        subscriber.told, contents = (known.newest, known.problem), None
        if known.newest and subscriber.digest != known.contents.digest:
            subscriber.digest, contents = known.contents.digest, known.contents
        version = known.version if known.newest else None
        self.outbox.append((number, m.Announce(version, contents, known.problem)))

    def _grant(self, attempt: Attempt, now: float) -> None:
        subscriber, version = self._subscribers[attempt.subscriber], self._grants.snapshots.version
        assert version is not None
        contents = self._grants.snapshots.contents
        if without_template := attempt.wish.prefix is not None:
            attempt.wish = _selecting.for_contents(attempt.wish, contents)
        elif attempt.wish.strict and (
            failure := _selecting.left_out(attempt.wish.selection, contents)
        ):
            self._grants.end(attempt, whole=False)
            return self.outbox.append((attempt.subscriber, m.Rejected(attempt.fetch, failure)))
        # Both ends of a link must agree on encryption, and neither may be denied it.
        alike = self._by_encryption[subscriber.route.encrypt]
        patches, save_most = self._patches_for(attempt)
        self._grants.grant(attempt, next(self._numbers), set() if save_most else alike, now)
        # A relay has no history, and passes nothing on before its own patches have been checked.
        if not save_most and (attempt.relay or attempt.wish.lends):
            patches = ()
        if relay := attempt.relay:
            source = End(relay.subscriber, self._subscribers[relay.subscriber].job)
        else:
            source = End(OWN_JOB, self._job, subscriber.route)
        link = self._links.acquire(attempt, source, End(attempt.subscriber, subscriber.job))
        grant = m.Grant(
            attempt.fetch,
            attempt.number,
            attempt.ticket,
            version,
            link,
            relayed=bool(relay),
            contents=contents if without_template else None,
            stamp=self._grants.snapshots.log.stamp,
            patches=patches,
        )
        snapshot = relay.ticket if relay else attempt.serial
        self.outbox.append((attempt.subscriber, grant))
        selection = attempt.wish.as_it_travels(grant)
        self.outbox.append((source.address, m.Serve(link, snapshot, selection, patches)))

    def _patches_for(self, attempt: Attempt) -> tuple[tuple[Patch, ...], bool]:
        """Also whether they save at least half of the fetch's bytes."""
        known, selection = self._grants.snapshots, attempt.wish.selection
        patches, saving = known.log.patches_for(attempt.bases, selection)
        if not patches:
            return (), False
        paths = {path for part in selection.parts for path in part.paths}
        return patches, 2 * saving >= sum(x.size for x in known.contents.leaves if x.path in paths)

    # Publishing. Between the beginning and the end of a call, no snapshot is freed, so all of the
    # job's processes still have the one that they are told to reuse.

    @property
    def version(self) -> int | None:
        """The last that was published."""
        return self._grants.snapshots.version

    @property
    def kept(self) -> tuple[int, ...]:
        """The serials of the snapshots that every process holds."""
        return self._grants.snapshots.kept

    @property
    def newest(self) -> int:
        """The serial of the snapshot that fetches are given, or 0."""
        return self._grants.snapshots.newest

    def begin_publish(self, serial: int, now: float) -> int:
        """Returns the serial of the snapshot whose memory is to be reused, or 0."""
        return self._grants.begin_publish(serial, now)

    def commit_publish(
        self, version: int, contents: m.Contents, now: float, findings: Iterable[Findings] = ()
    ) -> dict[str, int]:
        """Every process has the new snapshot. Returns how much history each leaf is to keep."""
        known, log = self._grants.snapshots, ChangeLog()
        if self._history and known.publishing:
            stamp = self._first_number + known.publishing.serial
            log = known.log.followed_by(stamp, contents, findings, self._history)
        self._grants.commit_publish(version, contents, log, now)
        return log.versions()

    def abort_publish(self, overwritten: bool, why: str) -> None:
        """`overwritten` says whether any process may have touched the memory to be reused."""
        self._grants.abort_publish(overwritten, why)

    # For `jax-xhost ls`, metrics and warnings.

    def status(self, now: float) -> m.Status:
        known, leaves = self._grants.snapshots, self._grants.snapshots.contents.leaves
        size, subscribers = sum(leaf.size for leaf in leaves), self.subscriber_statuses(now)
        return m.Status(
            self._job.name, known.version, known.problem, len(leaves), size, subscribers
        )

    def subscriber_statuses(self, now: float, idle: float = 0.0) -> tuple[m.SubscriberStatus, ...]:
        """With `idle`, only of those with a fetch that has not been heard of for so long."""

        def of_fetch(attempt: Attempt) -> m.FetchStatus:
            relay = attempt.relay and self._subscribers.get(attempt.relay.subscriber)
            return m.FetchStatus(
                version=attempt.version,
                at_least=attempt.wish.at_least,
                moved=attempt.moved,
                total=attempt.total,
                idle=now - attempt.heard,
                relay=relay.job.name if relay else None,
            )

        found = []
        for number, each in self._subscribers.items():
            attempts = self._grants.of(number).values()
            if not idle or any(now - attempt.heard >= idle for attempt in attempts):
                fetches = tuple(map(of_fetch, attempts))
                found.append(m.SubscriberStatus(each.job.name, each.address, each.version, fetches))
        return tuple(found)

    # Closing.

    def begin_closing(self, now: float) -> None:
        """Fetches that are running or that wait for the last version go on. No other starts."""
        self._closing = True
        for attempt in self._grants.satisfiable():
            attempt.heard = now
            if attempt.since is None:
                attempt.since = now

    def any_running(self, now: float) -> bool:
        return self._grants.any_running(now)
