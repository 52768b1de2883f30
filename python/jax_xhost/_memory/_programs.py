"""What our small JAX programs have in common."""

import itertools
import math
from collections.abc import Callable
from typing import Any

from jax.experimental.layout import Format

from jax_xhost._tree._leaf import Leaf

# Compile time grows faster than the number of operands; each program costs about 6 µs to call.
BATCH = 128
# Of each kind. A compiled program takes about 300 KiB, and 10 ms or more to compile again.
#
# JAX keeps all that it has compiled for a function for as long as that function lives. So each of
# our programs is a function of its own, for one list of types, and is freed when it is dropped.
MAX_PROGRAMS = 256


def placement(sharding: Any, leaf: Leaf) -> Any:
    """What to pass as `out_shardings` to keep an array as it lies."""
    return sharding if leaf.layout is None else Format(leaf.layout, sharding)


def in_batches(members: list[int], type_of: Callable[[int], str]) -> list[list[int]]:
    """Deals the leaves out so that many batches have the same types, and so share one program."""
    groups = [list(g) for _, g in itertools.groupby(sorted(members, key=type_of), type_of)]
    batches: list[list[int]] = []
    while (total := sum(map(len, groups))) > BATCH:
        fewest = -(-total // BATCH)
        sizes = list(map(len, groups))
        # By the operands that are left to compile: those of one batch, and the remainders.
        count = min(range(max(fewest // 2, 2), 2 * fewest + 1), key=lambda n: _to_compile(sizes, n))
        if _to_compile(sizes, count) >= total:
            break
        shares = [(group, len(group) // count) for group in groups]
        batches += [[i for g, n in shares for i in g[at * n : (at + 1) * n]] for at in range(count)]
        groups = [group[n * count :] for group, n in shares if len(group) % count]
    rest = list(itertools.chain.from_iterable(groups))
    return batches + [rest[start : start + BATCH] for start in range(0, len(rest), BATCH)]


def _to_compile(sizes: list[int], count: int) -> float:
    batch = sum(size // count for size in sizes)
    return batch + sum(size % count for size in sizes) if batch <= BATCH else math.inf
