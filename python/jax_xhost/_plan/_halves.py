"""The plan of a call whose two sides were described by two jobs."""

from jax_xhost._plan._pages import Pages
from jax_xhost._plan._plan import Plan, plan_call
from jax_xhost._tree._description import Description
from jax_xhost._tree._tiling import Place


def plan_halves(
    src: Description, dst: Description, here: Place, gathers: bool
) -> tuple[Plan, Pages]:
    """Raises if the two do not fit."""
    axes = [half.axis for half in (src, dst) if half.rows is not None]
    if len(set(axes)) > 1:
        raise ValueError(f"the sender passed axis={src.axis} and the receiver axis={dst.axis}")
    axis = axes[0] if axes else 0
    plan = plan_call(src.side, dst.side, here, axis, bool(axes), gathers, dst.accumulate, "link")
    return plan, plan.plain_pages or plan.axis.select(
        src.rows, dst.rows, dst.accumulate, plan.selectors
    )
