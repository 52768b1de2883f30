"""The plan of a call, from the descriptions of its two sides."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax_xhost._base import _abi
from jax_xhost._plan import _agreement
from jax_xhost._plan._pages import Pages
from jax_xhost._plan._plan import Plan, plan_call
from jax_xhost._tree._description import Description
from jax_xhost._tree._leaf import ANY_LEAF, CALLABLE, HOST_LEAF, VALUE, Side
from jax_xhost._tree._rows import Axes, Rows, axis_of
from jax_xhost._tree._tiling import Place, Tiling


class Planned(NamedTuple):
    """All that one call needs to be bound, apart from its memory."""

    plan: Plan
    pages: Pages
    dst: Side  # Its host leaves have their sources' types, and a device in each receiving process.
    arrivals: dict[int, Any] | None  # By host leaf of `src`, its manifest's entry. For receivers.

    def part(self, members: tuple[int, ...] | None) -> "Planned":
        """For a backend that is given only these leaves. None means all."""
        return self if members is None else self._replace(plan=self.plan.part(members))


class Outline(NamedTuple):
    """A plan without what changes from call to call: the indices' values and the host leaves'."""

    plan: Plan
    dst: Side
    arriving: list[int] | None  # The sources' host leaves, if this process receives them.

    def fill(self, src_rows: Rows, dst_rows: Rows, entries: Sequence[Any] = ()) -> Planned:
        """Raises if the indices do not fit. `entries` are those of the sources' manifest."""
        pages = self.plan.plain_pages or self.plan.pager.select(src_rows.values, dst_rows.values)
        if self.arriving is None:
            return Planned(self.plan, pages, self.dst, None)
        return Planned(self.plan, pages, self.dst, dict(zip(self.arriving, entries, strict=True)))


def outline(
    src: Description,
    dst: Description,
    here: Place,
    gathers: bool,
    link_receivers: frozenset[int] | None = None,
) -> Outline:
    """Raises if the two sides do not fit."""
    scope, axes = ("link", _common_axes(src, dst)) if link_receivers else ("job", src.axes)
    side, arriving = dst.side, None
    if src.side.host or side.host:
        receivers = link_receivers or side.processes
        sent = src.side_as_indexed() if side.takes_any_value else src.side
        side = _settled(sent, side, receivers, here.rank)
        if here.rank in receivers:
            arriving = src.side.host
    plan = plan_call(
        src.side,
        side,
        here,
        axes,
        (src.rows.owners, dst.rows.owners),
        gathers,
        dst.accumulate,
        src.order,
        scope,
        src.nccl and dst.nccl,
    )
    return Outline(plan, side, arriving)


def _common_axes(src: Description, dst: Description) -> Axes:
    """A job's axis counts only for the leaves to which it gives an index."""
    if not (src.rows.owners or dst.rows.owners):
        return 0
    _agreement.check_paths(src.side, dst.side)
    return _merged(src.side, src.axes, src.rows.owners, dst.axes, dst.rows.owners)


@functools.lru_cache(maxsize=256)
def _merged(
    side: Side, src: Axes, src_owners: tuple[int, ...], dst: Axes, dst_owners: tuple[int, ...]
) -> Axes:
    axes = []
    for i in range(len(side.leaves)):
        ends = (src, src_owners), (dst, dst_owners)
        given = [axis_of(each, i) for each, owners in ends if owners and owners[i] >= 0] or [0]
        if given[0] != given[-1]:
            raise ValueError(
                f"for {side.name(i)}, the sender passed axis={given[0]} and the receiver "
                f"axis={given[-1]}"
            )
        axes.append(given[0])
    return axes[0] if len(set(axes)) == 1 else tuple(axes)


@functools.lru_cache(maxsize=256)
def _settled(src: Side, dst: Side, receivers: frozenset[int], rank: int) -> Side:
    """The destinations, once their host leaves have taken the types of what is sent."""
    _agreement.check_paths(src, dst)
    leaves = list(dst.leaves)
    holders = (tuple(process << _abi.PROCESS_SHIFT for process in sorted(receivers)),)
    for i in {*src.host, *dst.host}:
        s, d = src.leaves[i], dst.leaves[i]
        if (s is CALLABLE) != (d is CALLABLE):
            raise TypeError(
                f"{src.name(i)} is a callable on one side only; callables are not sent, so give "
                f"both sides one there, or neither"
            )
        if s is VALUE and not d.host:
            raise TypeError(
                f"{src.name(i)} is a Python value in arrays but a jax.Array in dsts; make the "
                f"destination a Python value too, or the source np.asarray(value, '{d.dtype}')"
            )
        if d is HOST_LEAF and not s.host and s.shape:
            raise TypeError(
                f"{src.name(i)} is a jax.Array in arrays but a host leaf in dsts, which takes only "
                f"scalar ones; make the destination a jax.Array or, inside a job, a sharding"
            )
        if d in (HOST_LEAF, ANY_LEAF):
            tiling, local = Tiling((1,) * len(s.shape), holders), (0,) * (rank in receivers)
            moved = dataclasses.replace(
                s, tiling=tiling, devices=local, order=None, layout=None, host=True
            )
            leaves[i] = s if s is VALUE else moved
    return Side(dst.paths, tuple(leaves))
