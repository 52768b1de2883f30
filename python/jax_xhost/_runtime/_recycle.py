"""Making slots."""

from typing import Any

import jax

from jax_xhost._base import _compat
from jax_xhost._memory import _backends, _fence
from jax_xhost._memory._aliasing import Ties
from jax_xhost._memory._backend import Destinations
from jax_xhost._runtime._call import Call
from jax_xhost._runtime._repeats import Repeats
from jax_xhost._runtime._session import reap_all
from jax_xhost._tree import _trees
from jax_xhost._tree._description import Description
from jax_xhost._tree._flatten import flatten, signature
from jax_xhost._tree._slot import Slot, make_slot

_repeats = Repeats()


def slot_of(array: Any) -> Slot:
    """For an array that has been fenced, or that nobody else has held."""
    return make_slot(array, (_trees.SLOT, signature(array)))


def _slots(tree: _trees.Tree, arrays: list[Any], ties: Ties) -> Any:
    slots = list(map(slot_of, arrays))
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
    reap_all()  # A source whose send has ended is no longer borrowed.
    if taken := _repeats.find(recycle, None, arrays):
        _repeats.claim(taken, False)
        return jax.tree.map(slot_of, taken.as_they_are())
    tree, leaves = flatten(arrays, "recycle's arrays")
    _, held, shared = _backends.find_memory(None, [], tree, leaves)
    assert held is not None
    _backends.check_not_lent(held)
    if not shared:
        backend = _backends.choose(False, tree.side)
        call = Call(None, tree, (), backend, (0, 0), False, Description(tree.side), None)
        _repeats.learn(recycle, call, [], leaves)
    fenced = Destinations(held)
    return _slots(tree, fenced.leaves(), fenced.ties)


def reserve(specs: Any) -> Any:
    """Allocates a `Slot` for each `jax.ShapeDtypeStruct`, which must have a sharding."""
    if not _compat.not_tracing():
        raise _trees.refuse_tracing("reserve")
    tree, leaves = flatten(specs, "reserve's specs")
    return _slots(tree, list(map(_fence.allocate, leaves, tree.side.leaves)), ())
