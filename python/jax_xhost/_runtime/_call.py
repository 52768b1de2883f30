"""A call, once its trees have been described."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

from jax_xhost._memory._backend import Backend
from jax_xhost._plan._pages import Pages
from jax_xhost._plan._plan import Plan
from jax_xhost._tree._description import Description
from jax_xhost._tree._trees import Tree

Channels: TypeAlias = Sequence[tuple[int, bool]]  # A peer, and whether we send to it.
Planned: TypeAlias = tuple[Plan, Pages]
# As the user gave them: src_index, dst_index, axis and accumulate.
Options: TypeAlias = tuple[Any, Any, Any, Any]


@dataclasses.dataclass(eq=False, slots=True)
class Call:
    """It holds no array. A side that belongs to another job is None."""

    src: Tree | None
    dst: Tree | None
    channels: Channels
    backend: Backend
    marks: tuple[int, int]  # The sides of its JaxXhost_Origin.
    gathers: bool
    planned: Planned | None  # None if that takes the peers' description of their side.
    description: Description | None = None  # Of our side, for them,
    side: bytes = b""  # encoded.
    size: int = 0  # An estimate of its bytes, until it is planned.


class Scope(Protocol):
    """Whom a call is made with: the processes of this job, or those of a linked one."""

    def describe(
        self, arrays: Any, dsts: Any, options: Options
    ) -> tuple[Call, list[Any], list[Any]]:
        """Checks the call. Returns it, and each side's leaves in the order of their paths."""

    def channels(self, arrays: Any, dsts: Any) -> Channels:
        """Those of a call that is refused, however wrong it is."""

    def voters(self, call: Call) -> frozenset[int]:
        """The processes of this job that answer `done(everywhere=True)` together."""


def parse_accumulate(accumulate: Any) -> bool:
    if accumulate not in (True, False):
        raise TypeError(f"accumulate must be True or False, not {accumulate!r}")
    return bool(accumulate)
