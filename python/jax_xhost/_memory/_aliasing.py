"""Finds leaves that share memory. This must come before any fence, which would delete them all."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, TypeAlias

from jax_xhost._tree._description import Description
from jax_xhost._tree._leaf import Side
from jax_xhost._tree._rows import axis_of
from jax_xhost._tree._trees import SPEC, Tree

Ties: TypeAlias = tuple[tuple[int, int], ...]  # (leaf, the first leaf that is the same)


def _identities(
    tree: Tree, leaves: list[Any], unknown: frozenset[int] = frozenset()
) -> Iterator[tuple[Any, list[int]]]:
    """For each leaf: what is equal for tied leaves, and the memory that it has here."""
    for i, leaf in enumerate(tree.side.leaves):
        array = tree.plain(leaves, i)
        has_memory = array is not None and not leaf.empty
        if has_memory and unknown:
            has_memory = unknown.isdisjoint(map(id, tree.shards_of([array])))
        memory = tree.memory_of(array) if has_memory else []
        yield (leaf, *memory) if memory else id(leaves[i]), memory


def source_ties(tree: Tree, leaves: list[Any]) -> Ties:
    firsts: dict[Any, int] = {}
    identities = (identity for identity, _ in _identities(tree, leaves))
    pairs = [(i, firsts.setdefault(identity, i)) for i, identity in enumerate(identities)]
    return tuple((i, first) for i, first in pairs if i != first and tree.side.leaves[i].devices)


def destination_ties(
    dst: Tree,
    dsts: list[Any],
    unknown: frozenset[int],
    src: Tree | None = None,
    sources: Sequence[Any] = (),
) -> Ties:
    """Raises if any sharing is not a tie. Without sources, it is for the sender to judge ties.

    Leaves with a shard in `unknown`, as `Held` has it, are compared as objects.
    """
    source_of = list(_identities(src, list(sources))) if src else []
    readers = {address: i for i, (_, memory) in enumerate(source_of) for address in memory}
    writers: dict[int, int] = {}
    firsts: dict[Any, int] = {}
    ties = []
    for i, (identity, memory) in enumerate(_identities(dst, dsts, unknown)):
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
    return tuple(ties)


def _entries(described: Description, i: int) -> Hashable:
    """Equal for leaves of one shape of which a call reads, or writes, the same entries."""
    rows = described.rows.of(i)
    if rows is None:
        return None
    return described.side.leaves[i].axis(axis_of(described.axes, i)), rows.tobytes()


def with_equal_indices(ties: Ties, sources: Description) -> Ties:
    """The ties among sources that send the same entries. The others are sent one by one."""
    if not sources.rows.owners:
        return ties
    firsts = {(first, _entries(sources, first)): first for _, first in ties}
    pairs = [(i, firsts.setdefault((first, _entries(sources, i)), i)) for i, first in ties]
    return tuple((i, first) for i, first in pairs if i != first)


def check_tied_indices(ties: Ties, described: Description) -> None:
    """Tied destinations are written once, so either side must index them alike."""
    for i, first in ties if described.rows.owners else ():
        if _entries(described, i) != _entries(described, first):
            raise tied_indices_differ(described.side, first, i)


def tied_indices_differ(side: Side, first: int, second: int) -> ValueError:
    return ValueError(
        f"{side.name(first)} and {side.name(second)} are tied, so they are written once, but their "
        f"indices differ; give both the same index and axis, or give each its own destination"
    )


def check_apart(dst: Tree, dsts: list[Any], src: Tree, sources: list[Any]) -> None:
    """For sources that are read by a program, after the destinations have been consumed."""
    if not (src.side.held and dst.side.held):
        return
    read = set(map(src.address, src.held_shards(sources)))
    for i, (_, memory) in enumerate(_identities(dst, dsts)):
        if read.intersection(memory):
            raise ValueError(
                f"{dst.side.name(i)} of dsts shares memory with a leaf of arrays, which convert "
                f"would read too late; give it its own, as with jnp.copy or reserve"
            )
