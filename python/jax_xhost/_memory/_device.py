"""The backends' common part for device memory, which NCCL carries or which is staged."""

import time

from jax_xhost import _native
from jax_xhost._base import _abi
from jax_xhost._memory import _allocation, _chunks, _stage_warm_up
from jax_xhost._memory._arrivals import DeviceArrivals
from jax_xhost._memory._backend import CallMemory, Rehearsal, Sources, Terms, Wait
from jax_xhost._memory._destinations import Destinations, Exposed
from jax_xhost._memory._fence import Fence
from jax_xhost._memory._held import Held, check_not_lent
from jax_xhost._memory._shards import DeviceSources
from jax_xhost._memory._stage import Stage
from jax_xhost._plan._halves import Planned
from jax_xhost._tree._description import Description

_DRAIN_POLL = 0.002  # Seconds between looks at whether a `Stage` has read its sources.


class DeviceMemory(CallMemory):
    """It stages the call, unless the plan says that NCCL carries it.

    On a link, only the peer's description tells which of the two it will be.
    """

    __slots__ = ("_stage",)
    can_copy_lent = False
    can_bind_ahead = False

    def __init__(
        self,
        terms: Terms,
        event: _native.Event,
        sent: Description | None,
        planned: Planned | None,
    ) -> None:
        super().__init__(terms, event, sent, planned)
        self._stage: Stage | None = None

    def claim(self, held: Held, fence: Fence) -> None:
        check_not_lent(held)
        super().claim(held, fence)

    def is_ready(self) -> bool:
        return True  # The device orders what writes the destinations behind their readers.

    def wait_until_ready(self) -> None:
        pass

    def bind(self, planned: Planned, timeout: float, if_peer_side: bytes = b"") -> None:
        if planned.plan.cuda:
            super().bind(planned, timeout)
            return
        destinations, terms = self.destinations, self._terms
        assert isinstance(destinations, Destinations | DeviceArrivals | None)
        made = self._stage or Stage(
            self._event,
            terms.core.workers,
            planned,
            self._sent.side if self._sent else None,
            destinations.parts(planned) if destinations else [],
            terms.budget,
        )
        # A signal handler may have bound the call meanwhile, and even seen it end.
        if self._released:
            return
        self._planned = planned
        stage = self._stage = self._stage or made
        stage.take_destinations()
        if not terms.streamed:
            for sources in self.batches:
                self._give(stage, sources)
        selections, claims = planned.pages
        self._event.bind(
            timeout,
            terms.marks,
            stage.program,
            stage.numbers,
            stage.numbers,
            selections,
            claims,
            self.source_ties,
            destinations.ties if destinations else (),
            (),
        )
        stage.poke()

    def _give(self, stage: Stage, sources: Sources) -> None:
        assert isinstance(sources, DeviceSources) and self._sent is not None
        sources.detach(self._sent)
        stage.give(sources.members or range(len(self._sent.side.leaves)), sources)

    def _supply(self, sources: Sources) -> None:
        if stage := self._stage:
            self._give(stage, sources)
            stage.poke()
        elif self._planned and self._planned.plan.cuda:
            super()._supply(sources)

    def drain(self, wait: Wait, seconds: float) -> bool:
        if not (stage := self._stage):
            return super().drain(wait, seconds)
        deadline = time.monotonic() + seconds
        while not stage.drain() and wait(_abi.RELEASED, min(seconds, _DRAIN_POLL)) is False:
            if time.monotonic() >= deadline:
                return False
        return True

    def advance(self) -> None:
        if (stage := self._stage) and self._event.wait(_abi.RELEASED, 0) is False:
            stage.poke()

    def release(self) -> None:
        super().release()
        if stage := self._stage:
            stage.close()
        self._stage = None


class StagedMemory(DeviceMemory):
    """For any platform and any kind of memory."""

    __slots__ = ()

    @classmethod
    def warm_up(cls, terms: Terms, call: Rehearsal) -> None:
        _allocation.run_allocators(call.dst.tree)
        if call.planned:
            _stage_warm_up.compile_programs(
                call.planned, call.src, call.batches, call.dst, terms.budget
            )

    def borrow(
        self, held: Held, members: tuple[int, ...] | None, loans: _native.Loans, given: bool
    ) -> None:
        terms = self._terms
        copies = terms.gathers or (given and _chunks.is_copied(held.tree.side, terms.budget))
        self.batches.append(_Sources(terms.core, held, members, copies, loans))

    def _claim(self, held: Held, fence: Fence) -> Destinations:
        return Destinations(held, fence)


class _Sources(DeviceSources):
    __slots__ = ()

    def _keep(self, i: int, shards: list[object]) -> None:
        self._loans.add((), list(map(self._tree.address, shards)))

    def expose(self, planned: Planned) -> Exposed:
        return (), ()  # The core reads only the stage's buffers.
