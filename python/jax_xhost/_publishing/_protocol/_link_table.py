"""The links that a publisher has had opened: to itself, and between subscribers and relays."""

import collections
import dataclasses
from collections.abc import Iterator

from jax_xhost._publishing._protocol._grants import Attempt
from jax_xhost._publishing._protocol._messages import (
    OWN_JOB,
    Card,
    CloseLink,
    Introduce,
    Job,
    LinkOpened,
    Message,
    OpenLink,
    ProtocolError,
    Route,
)

# A link to the publisher is kept for the subscriber's next fetch, which saves a few milliseconds.
# It holds descriptors and, within one host, 8 MiB, so only a few are kept, and only briefly.
# A link to GPUs takes far longer to make, so time alone does not close it.
MAX_IDLE_LINKS = 16
IDLE_SECONDS = 3.0


@dataclasses.dataclass(frozen=True)
class End:
    address: int  # In the outbox: a subscriber's number, or OWN_JOB.
    job: Job
    route: Route | None = None
    cards: dict[int, Card] = dataclasses.field(default_factory=dict)  # By rank, as they come.


@dataclasses.dataclass(eq=False)
class LinkRecord:
    number: int
    source: End
    reader: End
    attempt: Attempt | None = None  # None while it is idle.
    expires: float | None = None


class LinkTable:
    def __init__(
        self, numbers: Iterator[int], outbox: collections.deque[tuple[int, Message]]
    ) -> None:
        self._numbers, self._outbox = numbers, outbox
        self._links: dict[int, LinkRecord] = {}
        self._busy: dict[Attempt, LinkRecord] = {}
        self._idle: list[LinkRecord] = []  # The longest idle first.

    def __len__(self) -> int:
        return len(self._links)

    def find(self, number: int, asker: int) -> LinkRecord | None:
        """None if it is closed, or if the asker is at neither end."""
        link = self._links.get(number)
        return link if link and asker in (link.source.address, link.reader.address) else None

    def acquire(self, attempt: Attempt, source: End, reader: End) -> int:
        """Returns the number of a link between the two, which it has them open if none is idle."""
        idle = self._idle if source.address == OWN_JOB else []
        link = next((each for each in idle if each.reader.address == reader.address), None)
        if link:
            self._idle.remove(link)
        else:
            link = LinkRecord(next(self._numbers), source, reader)
            self._links[link.number] = link
            for end in source, reader:
                order = OpenLink(link.number, source.job, reader.job, end is source, end.route)
                self._outbox.append((end.address, order))
        link.attempt, self._busy[attempt] = attempt, link
        return link.number

    def release(self, attempt: Attempt, whole: bool, now: float) -> None:
        """The attempt is over. Unless it was `whole`, its link may hold unmatched transfers."""
        if not (link := self._busy.get(attempt)):
            return
        if not whole or link.source.address != OWN_JOB:
            return self.close(link, "the attempt has ended")
        del self._busy[attempt]
        link.attempt, link.expires = None, None if attempt.wish.on_gpu else now + IDLE_SECONDS
        self._idle.append(link)
        if len(self._idle) > MAX_IDLE_LINKS:
            self.close(self._idle[0], "it was idle")

    def opened(self, sender: int, report: LinkOpened) -> None:
        """Once all of one job's cards are there, the other job gets them."""
        if not (link := self.find(report.link, sender)):
            return
        end, other = link.source, link.reader
        if sender != end.address:
            end, other = other, end
        size = len(end.job.hosts)
        if report.rank in end.cards or not 0 <= report.rank < size:
            raise ProtocolError("a card of no process, or a second one")
        end.cards[report.rank] = report.card
        if len(end.cards) == size:
            cards = tuple(end.cards[rank] for rank in range(size))
            self._outbox.append((other.address, Introduce(link.number, cards)))

    def close(self, link: LinkRecord, why: str) -> None:
        del self._links[link.number]
        if link.attempt:
            del self._busy[link.attempt]
        else:
            self._idle.remove(link)
        for end in link.source, link.reader:
            self._outbox.append((end.address, CloseLink(link.number, why)))

    def close_all_of(self, subscriber: int, why: str) -> None:
        for link in list(self._links.values()):
            if subscriber in (link.source.address, link.reader.address):
                self.close(link, why)

    def close_expired(self, now: float) -> None:
        for link in self._idle.copy():
            if link.expires is not None and link.expires <= now:
                self.close(link, "it was idle")
