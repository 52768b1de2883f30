"""Lets a job's processes take one decision, though each sees a link's events at its own time."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.experimental import multihost_utils


def highest(numbers: Sequence[int]) -> list[int]:
    """For each position, the highest number that any process passes. All of them must call it."""
    if jax.process_count() == 1 or not numbers:
        return list(numbers)
    with jax.transfer_guard("allow"):  # Tunix forbids host transfers while it syncs weights.
        seen = multihost_utils.process_allgather(np.array(numbers, np.int32))
    return [int(number) for number in seen.max(axis=0)]
