"""This library as a method, inside a job."""

import itertools
from typing import Any

import jax

import jax_xhost
from jax_xhost.cli.bench import _data
from jax_xhost.cli.bench._cases import Case
from jax_xhost.cli.bench._data import Leaves
from jax_xhost.cli.bench._method import Context, Method

SECRET_VARIABLE = "JAX_XHOST_BENCH_SECRET"


def transport_used(requested: str) -> str:
    """What this process's transfers really went over."""
    return "+".join(sorted(set(jax_xhost.stats()["transports"].values()))) or requested


def _tree(leaves: Leaves) -> Any:
    return leaves[0] if len(leaves) == 1 else leaves


class Xhost(Method):
    """`jax_xhost.transfer`, with all its checks, into the same destinations every time."""

    def __init__(self, context: Context, case: Case) -> None:
        super().__init__(context, case)
        self._their_sources, self._their_dsts = (
            _tree(_data.elsewhere(case.shapes, _data.placement(case, context.peer, side)))
            for side in ("source", "destination")
        )
        self._dsts = _tree(_data.destinations(case))
        indices: Any = case.page_indices() if case.kind == "pages" else (None, None)
        self._read, self._written = indices
        self._only_enqueues = jax.default_backend() != "cpu"

    def load(self, sources: Leaves) -> None:
        self._sources = _tree(sources)

    def send(self) -> None:
        self._their_dsts = jax_xhost.transfer(self._sources, self._their_dsts, src_index=self._read)

    def receive(self) -> None:
        self._dsts = jax_xhost.transfer(self._their_sources, self._dsts, dst_index=self._written)
        if self._only_enqueues:
            jax.block_until_ready(self._dsts)

    def received(self) -> Leaves:
        return jax.tree.leaves(self._dsts)


class ToSharding(Xhost):
    """`jax_xhost.transfer` in place of `jax.device_put`: each call allocates its result."""

    def __init__(self, context: Context, case: Case) -> None:
        super().__init__(context, case)
        self._here, self._there = _data.on_device(context.me), _data.on_device(context.peer)

    def send(self) -> None:
        jax_xhost.transfer(self._sources, self._there)

    def receive(self) -> None:
        self._dsts = jax_xhost.transfer(self._their_sources, self._here)
        if self._only_enqueues:
            jax.block_until_ready(self._dsts)


class IntoSlot(Xhost):
    """The loop that overlaps with compute: two buffers take turns, each recycled into a slot."""

    def __init__(self, context: Context, case: Case) -> None:
        super().__init__(context, case)
        self._spare = _tree(_data.destinations(case))

    def receive(self) -> None:
        arrived = jax_xhost.transfer(self._their_sources, jax_xhost.recycle(self._spare))
        self._dsts, self._spare = arrived, self._dsts
        if self._only_enqueues:
            jax.block_until_ready(arrived)


class OnePage(Xhost):
    """Each call moves the next page, from and to a random place."""

    def __init__(self, context: Context, case: Case) -> None:
        super().__init__(context, case)
        read, written = (index[:, None].tolist() for index in case.page_indices())
        self._reads, self._writes = itertools.cycle(read), itertools.cycle(written)
        self.trips_to_fill = len(read)

    def send(self) -> None:
        self._read = next(self._reads)
        super().send()

    def receive(self) -> None:
        self._written = next(self._writes)
        super().receive()


class Shuttle(Xhost):
    """`b = transfer(a, b); a = transfer(b, a)`, with `a` in one process and `b` in the other."""

    def load(self, sources: Leaves) -> None:
        """The values start at the far end, so that each direction must work for them to return."""
        if self.context.serves:
            self.receive()
        else:
            self._their_dsts = jax_xhost.transfer(_tree(sources), self._their_dsts)

    def send(self) -> None:
        self._their_dsts = jax_xhost.transfer(self._dsts, self._their_dsts)

    def receive(self) -> None:
        self._dsts = jax_xhost.transfer(self._their_dsts, self._dsts)
        if self._only_enqueues:
            jax.block_until_ready(self._dsts)
