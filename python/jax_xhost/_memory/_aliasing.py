"""Finds leaves that share memory. This must come before any fence, which would delete them all."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from jax_xhost._base import _compat
from jax_xhost._tree._trees import SPEC, Tree

Ties: TypeAlias = Sequence[tuple[int, int]]  # (leaf, the first leaf that is the same)


def _identities(tree: Tree, leaves: list[Any]) -> Iterator[tuple[Any, list[int]]]:
    """For each leaf: what is equal for tied leaves, and the memory that it has here."""
    for i, leaf in enumerate(tree.side.leaves):
        array = tree.plain(leaves, i)
        memory = [] if array is None or leaf.empty else _compat.memory_of(array)
        yield (leaf, *memory) if memory else id(leaves[i]), memory


def source_ties(tree: Tree, leaves: list[Any]) -> Ties:
    firsts: dict[Any, int] = {}
    identities = (identity for identity, _ in _identities(tree, leaves))
    pairs = [(i, firsts.setdefault(identity, i)) for i, identity in enumerate(identities)]
    return [(i, first) for i, first in pairs if i != first and tree.side.leaves[i].devices]


def destination_ties(
    dst: Tree, dsts: list[Any], src: Tree | None = None, sources: Sequence[Any] = ()
) -> Ties:
    """Raises if any sharing is not a tie. Without sources, it is for the sender to judge ties."""
    source_of = list(_identities(src, list(sources))) if src else []
    readers = {address: i for i, (_, memory) in enumerate(source_of) for address in memory}
    writers: dict[int, int] = {}
    firsts: dict[Any, int] = {}
    ties = []
    for i, (identity, memory) in enumerate(_identities(dst, dsts)):
        if dst.kinds[i] is SPEC or dst.side.leaves[i].host:
            continue
        for address in memory:
            if src and address in readers:
                raise ValueError(
                    f"{dst.side.name(i)} of dsts shares memory with "
                    f"{src.side.name(readers[address])} of arrays, which it would overwrite; give "
                    f"it its own, as with jnp.copy or reserve"
                )
        first = firsts.setdefault(identity, i)
        if first != i and (not src or source_of[i][0] == source_of[first][0]):
            ties.append((i, first))
            continue
        other = min([first, *(writers.setdefault(address, i) for address in memory)])
        if other != i:
            raise ValueError(
                f"{dst.side.name(i)} and {dst.side.name(other)} of the destinations share memory; "
                f"give each its own, as with jnp.copy. For tied weights, pass the same source "
                f"object and the same destination object for both."
            )
    return ties


def check_apart(dst: Tree, dsts: list[Any], src: Tree, sources: list[Any]) -> None:
    """For sources that are read by a program, after the destinations have been consumed."""
    read = set(_compat.addresses(src.held_shards(sources)))
    for i, (_, memory) in enumerate(_identities(dst, dsts)):
        if read.intersection(memory):
            raise ValueError(
                f"{dst.side.name(i)} of dsts shares memory with a leaf of arrays, which convert "
                f"would read too late; give it its own, as with jnp.copy or reserve"
            )


def any_shared(addresses: list[int], dsts: list[Any]) -> bool:
    """A quick test of whether there can be ties or errors to find."""
    return len(set(addresses)) < len(addresses) or (
        len(dsts) > 1 and len(set(map(id, dsts))) < len(dsts)
    )
