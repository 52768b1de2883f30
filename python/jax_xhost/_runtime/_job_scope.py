"""Calls inside one job, where the caller describes both sides and so can plan at once."""

import functools
from collections.abc import Callable
from typing import Any

from jax_xhost._memory import _backends
from jax_xhost._plan import _agreement, _halves
from jax_xhost._plan._halves import Planned
from jax_xhost._plan._plan import channels_of, check_addable
from jax_xhost._runtime._call import Call, Channels, Signature
from jax_xhost._runtime._prepared import PreparedCall
from jax_xhost._runtime._session import Session
from jax_xhost._tree import _host, _trees
from jax_xhost._tree._description import Description
from jax_xhost._tree._rows import NO_ROWS, Rows
from jax_xhost._tree._tiling import Place
from jax_xhost._tree._trees import Tree


class JobScope:
    sends = receives = True

    def __init__(self, session: Session) -> None:
        self.session = session

    def prepare(self, signature: Signature) -> PreparedCall:
        return _JobCall(self.session, signature)

    def prepare_for_any_index(self, signature: Signature) -> "_JobCall":
        """Sides whose shapes differ along one axis are taken to have an index there."""
        assert signature.src and signature.dst
        differing = _agreement.differing_axes(signature.src.side, signature.dst.side)
        if any(axis is not None for axis in differing):
            owners = tuple(-1 if axis is None else 0 for axis in differing)
            axes = tuple(axis or 0 for axis in differing)
            signature = signature._replace(src_owners=owners, dst_owners=owners, axes=axes)
        prepared: _JobCall = self.session.prepare(signature)
        return prepared

    def channels(self, arrays: Any, dsts: Any) -> Channels:
        senders, receivers = _trees.named_processes(arrays), _trees.named_processes(dsts)
        return channels_of(senders, receivers, self.session.here.rank)


class _JobCall(PreparedCall):
    """Only the types of host leaves take word from a peer: one process has their values."""

    def __init__(self, session: Session, signature: Signature) -> None:
        src, dst, here = signature.src, signature.dst, session.here
        assert src and dst
        if signature.accumulate:
            check_addable(dst.side)
        nccl = _backends.takes_nccl(signature.staging, here, signature.encrypt, src.side, dst.side)
        sent = Description(
            src.side, Rows(signature.src_owners), signature.axes, order=signature.order, nccl=nccl
        )
        received = Description(
            dst.side, Rows(signature.dst_owners), signature.axes, signature.accumulate, nccl=nccl
        )
        backend = _backends.choose(signature.staging, nccl, src.side, dst.side)
        gathers = not signature.streamed and (
            bool(signature.src_owners) or _backends.is_cheaper_to_gather(backend, src.side)
        )
        self._outline = _halves.outline(sent, received, here, gathers)
        super().__init__(session, signature, sent, received, gathers, (src.mark, dst.mark))

        self.channels, self.program = self._outline.plan.channels, self._outline.plan.program
        self.voters = _voters(src.side.processes, dst.side.processes, here.rank)
        if len(here.hosts) > 1:
            self.advice = _advise_committing(src, "arrays") or _advise_committing(dst, "dsts")
        self._size = src.side.local_bytes + dst.side.local_bytes
        self._speaks = bool(src.side.host) and here.rank == min(src.side.processes)
        is_fixed = not (signature.src_owners or signature.dst_owners or src.side.host)
        self._fixed_plan = self._outline.fill(NO_ROWS, NO_ROWS) if is_fixed else None

    def plan(self, call: Call) -> Planned | None:
        if self._fixed_plan:
            return self._fixed_plan
        entries = _host.read_manifest(call.manifest) if call.manifest else ()
        # This checks the indices, so it is needed even where its plan is not.
        planned = self._outline.fill(call.src_rows, call.dst_rows, entries)
        return None if call.manifest and self.channels else planned

    def plan_without_indices(self) -> Planned | None:
        """For `warm_up`. None if it takes an index. Host leaves have this process's own types."""
        outline = self._outline
        pages = outline.plan.plain_pages
        return pages and Planned(outline.plan, pages, outline.dst, None)

    def announce(self, call: Call) -> bytes:
        """All processes must say the same, but one may say more. That one adds its manifest."""
        return b"\n" + call.manifest if self._speaks else b"\n"

    def planner(self, call: Call) -> Callable[[bytes], Callable[[bool], Planned]]:
        listens = self.holds_destinations and not self._speaks
        sent, received = self.sent(call), self.received(call)
        assert sent and received
        return functools.partial(_hear, sent, received, self._session.here, listens)

    def estimate(self, call: Call) -> int:
        return self._size


def _hear(
    src: Description, dst: Description, here: Place, listens: bool, text: bytes
) -> Callable[[bool], Planned]:
    """Unless it `listens`, this process has the host leaves' values, or has no use for them."""
    manifest = text[1:] if listens else src.manifest
    entries = _host.read_manifest(manifest) if manifest else []  # The peer may have none at all.

    def plan(gathers: bool) -> Planned:
        side = src.side
        if listens:
            side = _host.with_types(side, entries, min(side.processes), False)
        outline = _halves.outline(src._replace(side=side), dst, here, gathers)
        return outline.fill(src.rows, dst.rows, entries)

    return plan


def _voters(senders: frozenset[int], receivers: frozenset[int], rank: int) -> frozenset[int]:
    # A process that holds both sides has one answer to give, so then all vote together.
    groups = [senders | receivers] if senders & receivers else [senders, receivers]
    return next((group for group in groups if rank in group), frozenset())


def _advise_committing(tree: Tree, role: str) -> str:
    if not tree.uncommitted:
        return ""
    return (
        f"Note that {tree.side.name(tree.uncommitted[0])} of {role} is uncommitted, so each "
        f"process has it on a device of its own; commit it to the same devices in all, as with "
        f"jax.device_put(x, jax.NamedSharding(mesh, jax.P()))."
    )
