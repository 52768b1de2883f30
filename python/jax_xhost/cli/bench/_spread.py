"""How far samples scatter, and which ratios they can support."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

# With five, one round that went wrong moves neither the median nor a quartile.
FEWEST_ROUNDS = 5
# The widest gap between quartiles that still gives a figure: for a ratio, as a part of its median.
# Wider lets a noisy machine report more, and lets more of what it reports be noise.
_WIDEST_RATIO = 0.5
_WIDEST_SHARE = 0.25


class Figure(NamedTuple):
    """The median and the quartiles of a quantity that each round measured once."""

    low: float
    median: float
    high: float
    rounds: int
    # Why the median must not be reported, if it must not.
    withheld: str | None


def spread(samples: Sequence[float]) -> dict[str, float]:
    """A row's field: half the gap between the quartiles, over the median. One sample has none."""
    low, median, high = _quartiles(samples)
    return {"spread": (high - low) / 2 / median} if len(samples) > 1 else {}


def timing(seconds: Sequence[float]) -> dict[str, Any]:
    """The fields of a timed row."""
    p50, p99 = map(float, np.percentile(seconds, [50, 99]))
    return {"samples": len(seconds), "p50": p50, "p99": p99, **spread(seconds)}


def ratio(above: Sequence[float], below: Sequence[float]) -> Figure:
    """Divides round by round, so that a change in the machine's speed cancels."""
    values = [a / b for a, b in zip(above, below, strict=True)]
    return _figure(values, _WIDEST_RATIO * float(np.median(values)))


def share(values: Sequence[float]) -> Figure:
    """For a part of a whole, whose median may well be 0."""
    return _figure(values, _WIDEST_SHARE)


def _figure(values: Sequence[float], widest: float) -> Figure:
    low, median, high = _quartiles(values)
    withheld = None
    if len(values) < FEWEST_ROUNDS:
        withheld = "too few"
    elif high - low > widest:
        withheld = "too wide"
    return Figure(low, median, high, len(values), withheld)


def _quartiles(values: Sequence[float]) -> list[float]:
    return [float(value) for value in np.percentile(values, [25, 50, 75])]
