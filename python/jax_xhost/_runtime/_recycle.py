"""Making slots."""

from typing import Any

from jax_xhost._base import _compat
from jax_xhost._memory import _backends, _fence
from jax_xhost._memory._aliasing import Ties
from jax_xhost._memory._backend import Destinations
from jax_xhost._runtime._session import reap_all
from jax_xhost._tree import _trees
from jax_xhost._tree._flatten import flatten, signature
from jax_xhost._tree._slot import make_slot


def _slots(tree: _trees.Tree, arrays: list[Any], ties: Ties) -> Any:
    slots = [make_slot(array, (_trees.SLOT, signature(array))) for array in arrays]
    for i, first in ties:
        slots[i] = slots[first]
    return tree.unflatten(slots)


def recycle(arrays: Any) -> Any:
    """Consumes a pytree of arrays, and returns their memory as a pytree of `Slot`s.

    Call it right after dispatching the last computation that reads the arrays: a transfer into the
    slots waits for the work dispatched up to here, and for none that comes later.
    """
    if not _compat.not_tracing():
        raise _trees.refuse_tracing("recycle")
    tree, leaves = flatten(arrays, "recycle's arrays")
    reap_all()  # A source whose send has ended is no longer borrowed.
    _, held, _ = _backends.find_memory(None, [], tree, leaves)
    assert held is not None
    _backends.check_not_lent(held)
    fenced = Destinations(held)
    return _slots(tree, fenced.leaves(), fenced.ties)


def reserve(specs: Any) -> Any:
    """Allocates a `Slot` for each `jax.ShapeDtypeStruct`, which must have a sharding."""
    if not _compat.not_tracing():
        raise _trees.refuse_tracing("reserve")
    tree, leaves = flatten(specs, "reserve's specs")
    return _slots(tree, list(map(_fence.allocate, leaves, tree.side.leaves)), ())
