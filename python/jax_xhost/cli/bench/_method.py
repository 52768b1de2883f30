"""What the ping-pong needs from a way of moving arrays."""

import abc
import dataclasses
import time
from collections.abc import Callable

from jax_xhost.cli._ranks import Ranks
from jax_xhost.cli.bench import _data
from jax_xhost.cli.bench._cases import Case
from jax_xhost.cli.bench._data import CHECKED_SEED, Leaves
from jax_xhost.cli.bench._options import Options


class Unavailable(Exception):
    """A measurement cannot be made here. Every process raises it, with the reason."""


@dataclasses.dataclass(frozen=True, eq=False)
class Context:
    """One process's place in a run. Processes play in pairs, and the even one serves."""

    ranks: Ranks
    options: Options
    # The address that this process's listeners bind, the peers' too.
    host: str

    @property
    def me(self) -> int:
        return self.ranks.rank

    @property
    def peer(self) -> int:
        return self.ranks.rank ^ 1

    @property
    def serves(self) -> bool:
        return self.ranks.rank % 2 == 0

    def require(self, problem: str | None) -> None:
        """Raises `Unavailable` on every process if any of them has a problem."""
        for reason in self.ranks.gather(problem):
            if reason:
                raise Unavailable(reason)


def address_of(host: str, port: int = 0) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class Contender(abc.ABC):
    """One row of a table. Both processes of a pair make every call."""

    def __init__(self, context: Context, case: Case) -> None:
        self.context = context
        self.case = case

    @abc.abstractmethod
    def play(self, trips: int) -> list[float]:
        """Makes round trips. The serving process gets the seconds that each took."""

    @abc.abstractmethod
    def count_wrong(self, sources: _data.Sources) -> int:
        """This process's count after moving new values, so that bytes left over count as wrong."""

    def close(self) -> None:  # noqa: B027
        """Releases what it opened."""


class Method(Contender):
    """One end of a pair. It sends from one set of arrays and receives into another.

    Work that a careful user would do once belongs in `__init__` or `load`, which are not timed.
    """

    # After this many round trips, all of the case has moved.
    trips_to_fill = 1

    @abc.abstractmethod
    def load(self, sources: Leaves) -> None:
        """Sets what `send` sends."""

    @abc.abstractmethod
    def send(self) -> None:
        """Starts a transfer to the peer. It may return before the bytes have left."""

    @abc.abstractmethod
    def receive(self) -> None:
        """Returns when the peer's arrays are here and can be computed on."""

    @abc.abstractmethod
    def received(self) -> Leaves | None:
        """What last arrived, or None on a process that takes no part."""

    def play(self, trips: int) -> list[float]:
        return round_trips(self.send, self.receive, self.context.serves, trips)

    def count_wrong(self, sources: _data.Sources) -> int:
        self.load(sources(self.case, CHECKED_SEED))
        self.play(self.trips_to_fill)
        received = self.received()
        return 0 if received is None else _data.wrong_elements(self.case, received, CHECKED_SEED)


def round_trips(
    send: Callable[[], None], receive: Callable[[], None], serves: bool, trips: int
) -> list[float]:
    clock = time.perf_counter
    if not serves:
        for _ in range(trips):
            receive()
            send()
        return []
    times = []
    for _ in range(trips):
        start = clock()
        send()
        receive()
        times.append(clock() - start)
    return times
