"""Every message of publishing. `_codec` checks those from other processes against these types.

A subscriber's process 0 has one connection, to the publisher's process 0, and each of the two talks
to the processes of its own job. Arrays travel on links between two jobs, which the publisher has
both ends open and close. A link carries one attempt of a fetch at a time, and is closed if that
attempt fails.

Links and tickets are numbered by the publisher. A ticket stands for one attempt, and for the copy
that a relay gets from it.
"""

from typing import Literal, TypeAlias

from jax_xhost._publishing._protocol._bases import Base, Patch
from jax_xhost._publishing._protocol._records import ProtocolError as ProtocolError
from jax_xhost._publishing._protocol._records import record, require

MAX_FETCHES = 64  # Of one subscriber at once.
MAX_PARTS = 64  # Of one fetch.
MAX_PROCESSES = 1 << 16  # Of one job.
_MAX_NAME, _MAX_CARD = 128, 1024  # Characters.


# What messages are made of.


@record
class Job:
    name: str
    hosts: tuple[str, ...]  # By process. Equal texts mean the same host.

    def __post_init__(self) -> None:
        require(0 < len(self.hosts) <= MAX_PROCESSES, "a job of no or of too many processes")
        require(max(map(len, (self.name, *self.hosts))) <= _MAX_NAME, "a name that is too long")


@record
class Route:
    """How a job reaches another. Links with equal `interface` and `encrypt` share a session."""

    interface: str  # Process 0's own address on its connection to the other job.
    towards: str  # The other job's address on that connection.
    encrypt: bool


@record
class LeafSpec:
    path: str
    kind: Literal["array", "key", "numpy", "scalar", "python", "callable"]  # A scalar is NumPy's.
    shape: tuple[int, ...]
    dtype: str  # For PRNG keys the name of their implementation, and for a Python value its type's.
    size: int  # In bytes.


@record
class Contents:
    """What a version has, apart from the values."""

    leaves: tuple[LeafSpec, ...] = ()
    containers: str = ""  # As `_tree._containers` writes them.
    digest: str = ""  # Of the other fields.


@record
class Index:
    """One entry of a fetch's `index`. With neither `rows` nor `span`, it asks for everything."""

    prefix: str
    rows: tuple[int, ...] | None
    span: tuple[int | None, ...] | None  # The start, stop and step of a slice.

    def __post_init__(self) -> None:
        require(self.span is None or len(self.span) == 3, "a malformed slice")


@record
class Axis:
    prefix: str
    axis: int


@record
class Part:
    """Leaves that travel in one transfer. A relay passes a part on as soon as it has it."""

    paths: tuple[str, ...]
    indices: tuple[int, ...] = ()  # Positions in `Selection.indices`.
    axes: tuple[Axis, ...] = ()


@record
class Selection:
    """What a fetch takes of a version."""

    parts: tuple[Part, ...]
    indices: tuple[Index, ...]
    budget: float  # For staging, for each part.

    def __post_init__(self) -> None:
        require(0 < len(self.parts) <= MAX_PARTS, "a request for no or for too many parts")
        used = (number for part in self.parts for number in part.indices)
        require(all(0 <= number < len(self.indices) for number in used), "an unknown index")
        require(self.budget > 0, "a budget that is not positive")

    def as_one_part(self) -> "Selection":
        paths = tuple(path for part in self.parts for path in part.paths)
        indices = dict.fromkeys(number for part in self.parts for number in part.indices)
        axes = dict.fromkeys(axis for part in self.parts for axis in part.axes)
        whole = Part(paths, tuple(indices), tuple(axes))
        return Selection((whole,), self.indices, self.budget * len(self.parts))


@record
class Wish:
    """The arguments of a fetch."""

    selection: Selection
    at_least: int | None
    timeout: float
    lends: bool  # Whether others may read what it gets.
    on_gpu: bool  # If so its link is costly to make again, because of NCCL's communicators.
    strict: bool = False  # Whether it must have every published path.
    # Only without a template. It then takes every path that starts so, whatever `selection` has.
    prefix: str | None = None

    def __post_init__(self) -> None:
        require(self.timeout > 0, "a timeout that is not positive")

    def as_it_travels(self, grant: "Grant") -> Selection:
        """The leaves that travel whole.

        Parts serve only to pass a version on early. Without a relay, one transfer is faster.
        """
        if grant.patches:
            patched = {path for patch in grant.patches for path in patch.base.paths}
            whole = self.selection.as_one_part()
            rest = Part(tuple(path for path in whole.parts[0].paths if path not in patched))
            return Selection((rest,), (), whole.budget)
        return self.selection if grant.relayed or self.lends else self.selection.as_one_part()


@record
class Failure:
    """Only after "broken" does a fetch start again. "refused" is a `PeerError`."""

    kind: Literal["broken", "cancelled", "failed", "mismatch", "refused", "timeout"]
    text: str


@record
class Card:
    """How to reach one process for one link."""

    address: str
    text: str  # For the core.

    def __post_init__(self) -> None:
        require(len(self.address) + len(self.text) <= _MAX_CARD, "a card that is too long")


# From a subscriber's process 0 to the publisher.


@record
class Hello:
    job: Job


@record
class Inspect:
    """In place of `Hello`. It is answered with a `Status`, and makes no subscriber."""


@record
class Watch:
    """Asks for one `Announce`, so that none pile up for a subscriber that is stopped."""


@record
class Ask:
    """Asks for a version. It also ends the fetch's earlier attempt, if there was one."""

    fetch: int
    attempt: int
    wish: Wish
    bases: tuple[Base, ...] = ()


@record
class Moving:
    """The fetch's bytes are arriving, so it still has a claim on its snapshot."""

    fetch: int
    moved: int  # Bytes, in all of its processes.
    total: int


@record
class Ended:
    fetch: int
    version: int | None  # None if it failed.


# From any process to the publisher's process 0, by way of its own.


@record
class LinkOpened:
    link: int
    rank: int
    card: Card


@record
class LinkLost:
    """This process has closed the link, or could not open it."""

    link: int
    why: str


@record
class ServeFailed:
    link: int
    failure: Failure


@record
class Withdrawn:
    """A relay no longer lends the copy with this ticket."""

    ticket: int


# From the publisher's process 0 to every process of a job, by way of that job's process 0.


@record
class OpenLink:
    link: int
    source: Job
    reader: Job
    serves: bool  # Whether this job is the source.
    route: Route | None  # A subscriber's process 0 fills this in.


@record
class Introduce:
    link: int
    cards: tuple[Card, ...]  # Of the other job's processes.


@record
class CloseLink:
    link: int
    why: str


@record
class Serve:
    link: int
    snapshot: int  # Its serial number, or at a relay its ticket.
    selection: Selection
    patches: tuple[Patch, ...] = ()


@record
class Grant:
    """Tells a fetch to receive a version on a link."""

    fetch: int
    attempt: int
    ticket: int
    version: int
    link: int
    relayed: bool
    contents: Contents | None = None  # For a fetch without a template.
    stamp: int = 0  # Of the snapshot, if the publisher keeps a history.
    patches: tuple[Patch, ...] = ()


# From the publisher to a subscriber's process 0.


@record
class Welcome:
    name: str


@record
class Refused:
    why: str


@record
class Announce:
    version: int | None
    contents: Contents | None  # None if they have not changed.
    problem: str  # Why there is no version any more, if so.


@record
class Rejected:
    """The publisher cannot send what this fetch asks for."""

    fetch: int
    failure: Failure


# From the publisher to whoever inspects it.


@record
class FetchStatus:
    version: int | None  # None while it waits for one.
    at_least: int | None
    moved: int
    total: int  # 0 until its subscriber has reported bytes.
    idle: float  # Seconds since it asked, was given its version, or last reported bytes.
    relay: str | None  # The name of the subscriber that it reads from.


@record
class SubscriberStatus:
    name: str
    address: str
    version: int | None  # The last that it fetched.
    fetches: tuple[FetchStatus, ...]

    @property
    def idle(self) -> float:
        """The longest that one of its fetches has stood still though it has a version, or 0."""
        return max((f.idle for f in self.fetches if f.version is not None), default=0.0)


@record
class Status:
    name: str
    version: int | None
    problem: str  # Why that version cannot be fetched, if so.
    leaves: int
    size: int  # In bytes.
    subscribers: tuple[SubscriberStatus, ...]


# Within the publisher's job, from process 0.


@record
class Admitted:
    subscriber: int
    name: str
    address: str
    route: Route


@record
class Fetched:
    subscriber: int
    version: int


@record
class Left:
    subscriber: int


@record
class Keep:
    """Of the snapshots up to `latest`, all but these are to be freed."""

    serials: tuple[int, ...]
    latest: int


# Within a subscriber's job, to process 0.


@record
class Profile:
    """A process has made its `Subscriber`, with these settings."""

    rank: int
    host: str
    encrypt: bool
    rdma: bool


@record
class Started:
    """A process has called `fetch`, and its destinations may be written unless it has `failure`."""

    fetch: int
    rank: int
    timeout: float
    wish: Wish | None  # From process 0 alone.
    failure: Failure | None
    bases: tuple[Base, ...] = ()


@record
class Progress:
    fetch: int
    ticket: int
    rank: int
    moved: int
    total: int


@record
class Outcome:
    """How an attempt has ended in one process. With the ticket 0, how the whole fetch has."""

    fetch: int
    ticket: int
    rank: int
    moved: int
    relayed: bool
    failure: Failure | None
    totals: tuple[int, ...] = ()  # For each patched leaf, its shards' shares of the digest.


# Within a subscriber's job, from process 0.


@record
class Connected:
    route: Route


@record
class Disconnected:
    """Every link is to be closed, and nothing is lent any more."""


@record
class Finish:
    fetch: int
    version: int | None
    failure: Failure | None


@record
class Waiting:
    """For logs and statistics: the fetch has stood still for `idle` seconds, or goes on again."""

    fetch: int
    idle: float
    source: str  # The publisher's name, or "".
    why: str  # "" once it goes on.
    for_version: bool  # Whether all is well, and only a version is missing.


@record
class Repairing:
    """For logs and statistics: these leaves were wrong after patching, and will come whole."""

    version: int
    paths: tuple[str, ...]


@record
class Alive:
    """Process 0 still keeps the deadlines."""


LinkReport: TypeAlias = LinkOpened | LinkLost | ServeFailed | Withdrawn
LinkOrder: TypeAlias = OpenLink | Introduce | CloseLink | Serve

FromSubscriber: TypeAlias = Hello | Inspect | Watch | Ask | Moving | Ended | LinkReport
FromPublisher: TypeAlias = Welcome | Refused | Announce | Rejected | Grant | LinkOrder
# What a member tells its process 0, and what it is told.
Report: TypeAlias = Profile | Started | Progress | Outcome | LinkReport
_PublisherOrder: TypeAlias = Admitted | Fetched | Left | Keep
_SubscriberOrder: TypeAlias = (
    Connected | Disconnected | Grant | Finish | Waiting | Repairing | Alive
)
Order: TypeAlias = _PublisherOrder | _SubscriberOrder | LinkOrder

Message: TypeAlias = FromSubscriber | FromPublisher | Status | Report | Order

# Addresses in an outbox. Subscribers have the numbers from 1 up.
OWN_JOB, PUBLISHER = 0, -1
