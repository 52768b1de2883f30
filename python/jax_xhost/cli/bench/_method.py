"""What the ping-pong needs from a way of moving arrays."""

import abc
import dataclasses
import time

from jax_xhost.cli._ranks import Ranks
from jax_xhost.cli.bench._cases import Case
from jax_xhost.cli.bench._data import Leaves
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


class Method(abc.ABC):
    """One end of a pair. It sends from one set of arrays and receives into another.

    Work that a careful user would do once belongs in `__init__` or `load`, which are not timed.
    """

    def __init__(self, context: Context, case: Case) -> None:
        self.context = context
        self.case = case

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

    def close(self) -> None:  # noqa: B027
        """Releases what `__init__` opened."""


def play(method: Method, trips: int) -> list[float]:
    """Makes round trips. The serving process gets the seconds that each took."""
    send, receive, clock = method.send, method.receive, time.perf_counter
    if not method.context.serves:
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
