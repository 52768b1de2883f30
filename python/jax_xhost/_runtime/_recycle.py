"""Claims destinations ahead of their transfer, and makes slots of them."""

import functools
from typing import Any

from jax_xhost._base import _compat, _settings
from jax_xhost._memory import _backends, _held
from jax_xhost._memory._aliasing import Ties
from jax_xhost._memory._destinations import Destinations
from jax_xhost._memory._fence import Fence
from jax_xhost._memory._held import Held
from jax_xhost._memory._programs import MAX_PROGRAMS
from jax_xhost._runtime._session import reap_all
from jax_xhost._tree import _trees
from jax_xhost._tree._flatten import flatten, signature
from jax_xhost._tree._slot import Slot, make_slot
from jax_xhost._tree._trees import Tree


@functools.lru_cache(maxsize=MAX_PROGRAMS)
def _fence_for(tree: Tree, ties: Ties) -> Fence:
    return Fence(tree, ties, commits=False)  # The transfer that fills them decides that.


def locate_destinations(tree: Tree, leaves: list[Any]) -> Held:
    """Their memory and ties. It raises if they cannot be claimed, and consumes nothing."""
    reap_all()  # A source whose send has ended is no longer lent.
    can_copy_lent = _backends.choose(_settings.current().staging, False, tree.side).can_copy_lent
    held = _held.locate(tree, leaves, waits=not can_copy_lent)
    _held.find_ties(None, held)
    if not can_copy_lent:
        _held.check_not_lent(held)
    return held


def claim_ahead(held: Held) -> list[Any]:
    """Consumes the leaves, and returns arrays that nobody else holds. It waits for nothing."""
    return Destinations(held, _fence_for(held.tree, held.ties)).leaves()


def slot_of(array: Any) -> Slot:
    """For an array that has been claimed ahead, so that its transfer needs no second fence."""
    return make_slot(array, (_trees.SLOT, signature(array)))


def _slots(held: Held) -> Any:
    slots = list(map(slot_of, claim_ahead(held)))
    for i, first in held.ties:
        slots[i] = slots[first]
    return held.tree.unflatten(slots)


def recycle(arrays: Any) -> Any:
    """Consumes arrays whose values are no longer needed, and returns their memory as `Slot`s.

    Call it right after dispatching the last computation that reads the arrays: a transfer into the
    slots waits for the work dispatched up to here, and for none that comes later.

    Args:
        arrays: An array or a pytree of them. The result has the same structure.
    """
    if not _compat.not_tracing():
        raise _trees.refuse_tracing("recycle")
    return _slots(locate_destinations(*flatten(arrays, "recycle's arrays")))


def reserve(specs: Any) -> Any:
    """Allocates new memory to receive into, and returns it as `Slot`s.

    Args:
        specs: A `jax.ShapeDtypeStruct` with a sharding, or a pytree of them. The result has the
            same structure.
    """
    if not _compat.not_tracing():
        raise _trees.refuse_tracing("reserve")
    return _slots(_held.locate(*flatten(specs, "reserve's specs")))
