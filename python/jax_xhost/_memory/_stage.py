"""Moves the chunks of a staged call between devices and the host buffers that the core is lent.

The session's workers read the sources and write the destinations, while the core moves the chunks
between. Each peer has a window of host memory of its own, so a late one holds up no other.
"""

from collections.abc import Sequence

from jax_xhost import _native
from jax_xhost._base._workers import Workers
from jax_xhost._memory import _chunks
from jax_xhost._memory._destinations import Destinations
from jax_xhost._memory._inflow import Inflow
from jax_xhost._memory._outflow import Given, Outflow
from jax_xhost._memory._pump import Pump
from jax_xhost._memory._shards import DeviceSources
from jax_xhost._memory._writer import Writer
from jax_xhost._plan._halves import Planned
from jax_xhost._tree._leaf import Side


class Stage:
    """Its buffers must outlive the call's turn."""

    def __init__(
        self,
        event: _native.Event,
        workers: Workers,
        planned: Planned,
        src: Side | None,
        parts: list[tuple[Sequence[int], Destinations]],
        budget: float,
    ) -> None:
        schedule = _chunks.schedule(planned, src, budget)
        self._event, self._chunks = event, schedule.chunks
        self.program, self.numbers = schedule.program, range(1, len(schedule.chunks) + 1)
        self._given: dict[int, Given] = {}
        self._writer = Writer(planned.dst, parts, planned.plan.accumulate)
        self._outflows, inflows = [], []
        for flow in schedule.groups:
            if flow.reads:
                assert src is not None
                self._outflows.append(Outflow(event, schedule, flow, src, self._given))
            else:
                inflows.append(Inflow(event, schedule, flow, self._writer))
        self._pumps = [
            Pump(event, workers, [flow.step for flow in self._outflows]),
            Pump(event, workers, [flow.step for flow in inflows]),
        ]

    def take_destinations(self) -> None:
        """Until this is called, making the stage has had no effect."""
        self._writer.attach()

    def give(self, members: Sequence[int], sources: DeviceSources) -> None:
        """These are the call's leaves `members`."""
        self._given.update({leaf: Given(sources, at) for at, leaf in enumerate(members)})

    def drain(self) -> bool:
        """Drops the sources given so far, if they have all been read."""
        wanted = [flow.wanted for flow in self._outflows]
        if any(n == 0 or (n > 0 and self._chunks[n].leaf in self._given) for n in wanted):
            return False
        self._given.clear()
        return True

    def poke(self) -> None:
        if self._event.bound:
            for pump in self._pumps:
                pump.poke()

    def close(self) -> None:
        """For when the core has let go. A worker may still hold the stage for a moment."""
        for flow in self._outflows:
            flow.close()
