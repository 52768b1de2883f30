"""The state of a subscriber's process 0, which decides for all how each fetch goes on.

Each attempt takes every byte from one snapshot, and a fetch ends well only when all processes
report the same attempt whole. So a result is never a mixture, whatever was overwritten, killed or
restarted meanwhile.

An attempt may get only the elements that have changed since an earlier fetch. A failed attempt does
not spoil that for the next: within one run of the trainer it has written only values of later
versions, and wherever those differ from the old ones, the next attempt writes again.
"""

import collections
import dataclasses

from jax_xhost._publishing._protocol import _bases, _grants
from jax_xhost._publishing._protocol import _messages as m
from jax_xhost._publishing._protocol._bases import Base
from jax_xhost._publishing._protocol._messages import OWN_JOB, PUBLISHER, Failure, ProtocolError

BEAT_SECONDS = 0.2  # Between reports of progress. It is also the longest pause before a retry.
ALIVE_SECONDS = 5.0
# The core keeps the same timeout and can say more about the cause, so it gets a head start.
_DIAGNOSIS_SECONDS = 1.0
_STILL_SECONDS = 1.0  # Bytes that have stood still for this long are no longer said to be moving.


@dataclasses.dataclass
class _Fetch:
    number: int
    timeout: float
    gained_at: float  # When it began, or an attempt last got further than the ones before.
    started: set[int] = dataclasses.field(default_factory=set)  # Ranks.
    wish: m.Wish | None = None
    bases: tuple[Base, ...] = ()  # What its destinations hold, in all processes that have called.
    finish: m.Finish | None = None  # It is kept until every process has called, and been told.
    attempts: int = 0
    asked: bool = False  # Whether the publisher on this connection knows of it.
    ask_at: float | None = 0.0  # When to ask next. None while an answer or bytes are awaited.
    setback: str = ""  # Why the last attempt failed.
    best: tuple[int | None, int] = None, 0  # The last version read directly, and the most bytes.
    waiting: tuple[float, str, bool] | None = None  # What the processes were last told of that.
    # Of the attempt that is running:
    grant: m.Grant | None = None
    moved: dict[int, int] = dataclasses.field(default_factory=dict)  # By rank.
    total: dict[int, int] = dataclasses.field(default_factory=dict)  # Of those that have reported.
    # Those that have all of it, each with its totals for the leaves that were patched.
    whole: dict[int, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    moved_at: float = 0.0
    told_at: float = 0.0  # When the publisher last heard that.


class FetchLeader:
    """
    Attributes:
        outbox: Pairs of an address and a message.
        profiles: By rank. The subscriber connects once all are there.
        newest, contents: What the publisher has last announced.
        publisher: Its name, or "" until it has been heard from.
    """

    def __init__(self, size: int, address: str) -> None:
        self.outbox: collections.deque[tuple[int, m.Message]] = collections.deque()
        self.profiles: dict[int, m.Profile] = {}
        self.newest: int | None = None
        self.contents: m.Contents | None = None
        self.publisher = ""
        self.obstacle: Failure | None = Failure("broken", "it has not answered yet")
        self._size, self._address = size, address
        self._route: m.Route | None = None
        self._problem = ""
        self._offered: int | None = None  # The newest version that this connection has told of.
        self._fetches: dict[int, _Fetch] = {}
        self._alive_at = 0.0

    @property
    def busy(self) -> bool:
        """Whether `tick` has any deadline to keep."""
        return any(not fetch.finish for fetch in self._fetches.values())

    @property
    def source(self) -> str:
        """The publisher, for messages."""
        return f"{self.publisher} at {self._address}" if self.publisher else self._address

    # The connection.

    def connected(self, route: m.Route) -> None:
        """The publisher has been greeted. Its first message says whether it admits us."""
        self._route = route

    def disconnected(self, obstacle: Failure) -> None:
        """Unless the obstacle is of the kind "broken", waiting will not help, and fetches fail."""
        if not self.obstacle:
            self.outbox.append((OWN_JOB, m.Disconnected()))
        self.obstacle, self._route, self._problem = obstacle, None, ""
        for fetch in self._fetches.values():
            fetch.asked = False
            if not fetch.grant:  # Otherwise its processes are about to report how far it came.
                fetch.ask_at = 0.0

    def from_publisher(self, message: m.FromPublisher, now: float) -> None:
        """After a `ProtocolError`, the connection is to be closed."""
        assert self._route
        if isinstance(message, m.Welcome) != bool(self.obstacle):
            raise ProtocolError("a greeting out of place")
        match message:
            case m.Welcome(name):
                self.publisher, self.obstacle, self._offered = name, None, None
                self.outbox.append((OWN_JOB, m.Connected(self._route)))
                self.outbox.append((PUBLISHER, m.Watch()))
            case m.Announce(version, contents, problem):
                self.newest, self._offered, self._problem = version, version, problem
                self.contents = contents or self.contents
                self.outbox.append((PUBLISHER, m.Watch()))
            case m.Grant():
                self._on_grant(message, now)
            case m.Rejected(number, failure):
                if number in self._fetches:
                    self._finish(self._fetches[number], None, failure)
            case m.Refused():
                raise ProtocolError("a refusal out of place")
            case m.OpenLink():
                self.outbox.append((OWN_JOB, dataclasses.replace(message, route=self._route)))
            case _:
                self.outbox.append((OWN_JOB, message))

    def _on_grant(self, grant: m.Grant, now: float) -> None:
        self.newest = self._offered = grant.version
        fetch = self._fetches.get(grant.fetch)
        if not fetch or not fetch.asked or fetch.grant or fetch.attempts != grant.attempt:
            return  # The publisher will hear that it has ended.
        if fetch.wish and (fetch.wish.prefix is None) != (grant.contents is None):
            raise ProtocolError("a grant for another kind of fetch")
        if not _bases.were_asked_for(grant.patches, fetch.bases):
            raise ProtocolError("changes to leaves that were asked for whole")
        fetch.grant, fetch.ask_at = grant, None
        fetch.moved, fetch.total, fetch.whole = {}, {}, {}
        fetch.moved_at = fetch.told_at = now
        self.outbox.append((OWN_JOB, grant))

    # This job's processes.

    def from_member(self, report: m.Report, now: float) -> None:
        match report:
            case m.Profile():
                self.profiles[report.rank] = report
            case m.Started():
                self._on_started(report, now)
            case m.Progress() | m.Outcome():
                if (fetch := self._fetches.get(report.fetch)) and not fetch.finish:
                    self._on_news(fetch, report, now)
            case _ if not self.obstacle:
                self.outbox.append((PUBLISHER, report))

    def _on_started(self, report: m.Started, now: float) -> None:
        fetch = self._fetches.setdefault(report.fetch, _Fetch(report.fetch, report.timeout, now))
        fetch.bases = _bases.common(fetch.bases, report.bases) if fetch.started else report.bases
        fetch.started.add(report.rank)
        fetch.wish = fetch.wish or report.wish
        if fetch.finish:
            self._tell_finish(fetch)
        elif report.failure:
            self._finish(fetch, None, report.failure)

    def _on_news(self, fetch: _Fetch, report: m.Progress | m.Outcome, now: float) -> None:
        current = fetch.grant is not None and fetch.grant.ticket == report.ticket
        if current and report.rank not in fetch.total:
            fetch.total[report.rank] = report.moved
            if fetch.grant and fetch.grant.contents:  # It has made its destinations.
                fetch.moved_at = now
        if current and isinstance(report, m.Progress):
            fetch.total[report.rank] = report.total
        if current and report.moved > fetch.moved.get(report.rank, 0):
            fetch.moved[report.rank], fetch.moved_at = report.moved, now
            if fetch.asked and now - fetch.told_at >= BEAT_SECONDS:
                fetch.told_at = now
                moved, total = sum(fetch.moved.values()), sum(fetch.total.values())
                self.outbox.append((PUBLISHER, m.Moving(fetch.number, moved, total)))
        if isinstance(report, m.Progress):
            return
        if report.failure and _is_final(report.failure, report.relayed):
            self._finish(fetch, None, report.failure)  # Even if another process broke off first.
        elif current and report.failure:
            self._retry(fetch, report.failure.text, now)
        elif current and fetch.grant:
            fetch.whole[report.rank] = report.totals
            if len(fetch.whole) == self._size:
                self._check(fetch, fetch.grant, now)

    def _check(self, fetch: _Fetch, grant: m.Grant, now: float) -> None:
        """Ends the fetch, unless patched leaves are wrong. It then asks for those whole."""
        if not (spoilt := _bases.spoilt_paths(grant.patches, fetch.whole.values())):
            return self._finish(fetch, grant.version, None)
        self.outbox.append((OWN_JOB, m.Repairing(grant.version, spoilt)))
        fetch.bases, fetch.best = _bases.after(grant.patches, grant.stamp, spoilt), (None, 0)
        fetch.grant, fetch.ask_at, fetch.gained_at = None, now, now

    def _retry(self, fetch: _Fetch, why: str, now: float) -> None:
        assert fetch.grant
        grant, moved = fetch.grant, sum(fetch.moved.values())
        fetch.grant, fetch.setback, fetch.ask_at = None, why, now
        self.outbox.append((OWN_JOB, m.CloseLink(grant.link, why)))
        # A link that always breaks at the same byte makes no progress, however much it carries.
        best = fetch.best[1] if fetch.best[0] == grant.version else 0
        if not grant.relayed:
            fetch.best = grant.version, max(moved, best)
        if moved > best or grant.relayed:
            fetch.gained_at = now
        elif now - fetch.gained_at > fetch.timeout:
            self._time_out(fetch, why)
        elif fetch.attempts > 1:
            fetch.ask_at = now + BEAT_SECONDS

    def _finish(self, fetch: _Fetch, version: int | None, failure: Failure | None) -> None:
        if fetch.finish:
            return
        was_asked, fetch.finish = fetch.asked, m.Finish(fetch.number, version, failure)
        fetch.asked, fetch.grant, fetch.wish = False, None, None
        self._tell_finish(fetch)  # First, since the user is waiting and the publisher is not.
        if was_asked:
            self.outbox.append((PUBLISHER, m.Ended(fetch.number, version)))

    def _tell_finish(self, fetch: _Fetch) -> None:
        assert fetch.finish
        self.outbox.append((OWN_JOB, fetch.finish))
        if len(fetch.started) == self._size:
            del self._fetches[fetch.number]

    # Time.

    def step(self, now: float) -> bool:
        """Asks for one fetch that is due to, if there is one, and says whether it has."""
        for fetch in self._fetches.values():
            ready = len(fetch.started) == self._size and fetch.wish
            if not ready or fetch.ask_at is None or fetch.ask_at > now:
                continue
            if not self.obstacle and fetch.wish:
                fetch.attempts += 1
                fetch.asked, fetch.ask_at = True, None
                ask = m.Ask(fetch.number, fetch.attempts, fetch.wish, fetch.bases)
                self.outbox.append((PUBLISHER, ask))
                return True
            if self.obstacle and self.obstacle.kind != "broken":
                self._finish(fetch, None, self.obstacle)
                return True
        return False

    def tick(self, now: float) -> None:
        if self._size > 1 and self.busy and now - self._alive_at >= ALIVE_SECONDS:
            self._alive_at = now
            self.outbox.append((OWN_JOB, m.Alive()))
        for fetch in list(self._fetches.values()):
            still = now - fetch.moved_at
            if fetch.finish:
                continue
            self._tell_wait(fetch, now)
            if not fetch.grant:
                if now - fetch.gained_at > fetch.timeout:
                    self._time_out(fetch, self._awaited(fetch))
            elif fetch.grant.relayed and not self._allocating(fetch):
                if still > min(_grants.STALL_SECONDS, fetch.timeout / 2):
                    self._retry(fetch, "its relay has stalled", now)
            elif still > fetch.timeout + _DIAGNOSIS_SECONDS:
                self._time_out(fetch, self._awaited(fetch))

    def _tell_wait(self, fetch: _Fetch, now: float) -> None:
        """Tells the job's processes what the fetch waits for, whenever that changes."""
        # To be granted a version once more, after a link has broken, is no progress.
        afresh = fetch.grant and (fetch.moved or not fetch.setback)
        since = fetch.moved_at if afresh else fetch.gained_at
        moves = now - since < (_STILL_SECONDS if fetch.grant else BEAT_SECONDS)
        why = "" if moves else self._awaited(fetch)
        for_version = fetch.asked and not fetch.grant and not self._has_version_for(fetch)
        if (waiting := None if moves else (since, why, for_version)) != fetch.waiting:
            fetch.waiting = waiting
            order = m.Waiting(fetch.number, now - since, self.publisher, why, for_version)
            self.outbox.append((OWN_JOB, order))

    def _allocating(self, fetch: _Fetch) -> set[int]:
        """The processes that have yet to make destinations for the version that was granted."""
        without_template = fetch.grant and fetch.grant.contents
        return set(range(self._size)) - fetch.total.keys() if without_template else set()

    def _has_version_for(self, fetch: _Fetch) -> bool:
        lowest = fetch.wish.at_least if fetch.wish else None
        return self._offered is not None and (lowest is None or lowest <= self._offered)

    def _awaited(self, fetch: _Fetch) -> str:
        if allocating := self._allocating(fetch):
            return f"process {min(allocating)} of this job is still making its destinations"
        if fetch.grant:
            late = min(set(range(self._size)) - fetch.whole.keys())
            return f"process {late} of this job gets no more bytes"
        if absent := set(range(self._size)) - fetch.started:
            return (
                f"process {min(absent)} of this job has not called fetch, or a computation there "
                f"still uses its destinations"
            )
        assert fetch.wish
        lowest = fetch.wish.at_least
        if self._has_version_for(fetch) and not self.obstacle:
            return fetch.setback or "it does not answer"
        wanted = "a version" if lowest is None else f"version {lowest} or later"
        why = self.obstacle.text if self.obstacle else self._problem
        return f"it has not published {wanted} ({why or f'its newest is {self._offered}'})"

    def _time_out(self, fetch: _Fetch, why: str) -> None:
        text = (
            f"no progress for {fetch.timeout:g} s on a fetch from {self.source}: {why}. "
            f"Check that a Publisher runs there, or raise the timeout"
        )
        self._finish(fetch, None, Failure("timeout", text))


def _is_final(failure: Failure, relayed: bool) -> bool:
    """A relay may be to blame for a mismatch or a timeout, so then the fetch asks again."""
    return failure.kind not in (("broken", "mismatch", "timeout") if relayed else ("broken",))
