"""What our small JAX programs have in common."""

from typing import Any

from jax.experimental.layout import Format

from jax_xhost._tree._leaf import Leaf

# Of each kind. A compiled program takes about 300 KiB, and 10 ms or more to compile again.
#
# JAX keeps all that it has compiled for a function for as long as that function lives. So each of
# our programs is a function of its own, for one list of types, and is freed when it is dropped.
MAX_PROGRAMS = 256


def placement(sharding: Any, leaf: Leaf) -> Any:
    """What to pass as `out_shardings` to keep an array as it lies."""
    return sharding if leaf.layout is None else Format(leaf.layout, sharding)
