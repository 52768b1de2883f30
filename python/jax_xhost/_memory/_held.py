"""Finds the memory that this process holds of a call's leaves, and checks how it is shared."""

import dataclasses
from typing import Any

from jax_xhost import _native
from jax_xhost._base import _compat
from jax_xhost._memory import _aliasing
from jax_xhost._memory._aliasing import Ties
from jax_xhost._tree._trees import Tree


@dataclasses.dataclass(slots=True)
class Held:
    """One side of a call, as far as this process holds it."""

    tree: Tree
    leaves: list[Any]
    shards: list[Any]
    addresses: list[int]  # Of the shards, as `Tree.address` gives them.
    ties: Ties = ()
    # Those of `addresses` that only stand in for a shard which is still being computed.
    unknown: frozenset[int] = frozenset()


def locate(tree: Tree, leaves: list[Any], waits: bool = True) -> Held:
    """On CPU, a shard has no address before its computation starts. Unless this `waits`, the
    shard's identity then stands in for its address, if no other shard could be the same."""
    if not tree.side.held:
        return Held(tree, leaves, [], [])
    shards = tree.held_shards(leaves)
    if waits or tree.side.platform != "cpu" or all(map(_compat.is_ready, shards)):
        return Held(tree, leaves, shards, list(map(tree.address, shards)))
    # Two objects of one type may be handles on one buffer, which only their addresses can tell.
    alike: dict[Any, set[int]] = {}
    for shard in shards:
        if not shard.is_ready():
            alike.setdefault((shard.shape, shard.dtype, shard.device), set()).add(id(shard))
    unknown = frozenset().union(*(ids for ids in alike.values() if len(ids) == 1))
    addresses = [id(shard) if id(shard) in unknown else tree.address(shard) for shard in shards]
    return Held(tree, leaves, shards, addresses, unknown=unknown)


def find_ties(src: Held | None, dst: Held | None) -> None:
    """Sets the `ties` of both. Raises if leaves share memory in a way that is no tie."""
    addresses = (src.addresses if src else []) + (dst.addresses if dst else [])
    leaves = dst.leaves if dst else ()
    # Leaves that another process holds have no address here, so they are compared as objects.
    if (len(addresses) < 2 or len(set(addresses)) == len(addresses)) and (
        len(leaves) < 2 or len(set(map(id, leaves))) == len(leaves)
    ):
        return
    if src:
        src.ties = _aliasing.source_ties(src.tree, src.leaves)
    if dst:
        sources = (src.tree, src.leaves) if src else ()
        dst.ties = _aliasing.destination_ties(dst.tree, dst.leaves, dst.unknown, *sources)


def is_lent(held: Held) -> bool:
    return bool(_native.Loans.lenders(held.addresses))


def check_not_lent(held: Held) -> None:
    """For memory that JAX would refuse to donate while it is lent, halfway through our fences."""
    if not is_lent(held):
        return
    side = held.tree.side
    for i in side.held:
        array = held.tree.plain(held.leaves, i)
        if array is None or side.leaves[i].empty:
            continue
        if _native.Loans.lenders(held.tree.memory_of(array)):
            raise ValueError(
                f"{side.name(i)} is still being sent, so it cannot be consumed yet; call wait() on "
                f"that transfer, or synchronize(), first"
            )
