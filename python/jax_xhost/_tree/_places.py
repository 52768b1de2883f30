"""Destinations that are given as a sharding or a device, and take their shapes from the sources."""

import functools
from typing import Any

import jax
import numpy as np

from jax_xhost._tree._flatten import flatten
from jax_xhost._tree._rows import Axes, Rows, axis_of
from jax_xhost._tree._trees import ROWS, Tree, path_text


def allocate_there(
    src: Tree, sources: list[Any], rows: Rows, axes: Axes, dst: Tree, leaves: list[Any]
) -> tuple[Tree, list[Any]]:
    """Flattens `dsts` again, with each place replaced by specs of the sources under its path."""
    # Each source's number stands in for it, so that only their types make the cache's key.
    lengths = tuple(map(len, rows.values))
    numpy_types = tuple(
        (i, sources[i].shape, sources[i].dtype) for i in src.side.host if src.kinds[i] is ROWS
    )
    structure, parts = _expand(src, numpy_types, rows.owners, lengths, axes, dst)
    given = sources + leaves
    expanded = [given[part] if type(part) is int else part for part in parts]
    return flatten(structure.unflatten(expanded), "dsts")


@functools.lru_cache(maxsize=256)
def _expand(
    src: Tree,
    numpy_types: tuple[tuple[int, tuple[int, ...], np.dtype[Any]], ...],
    owners: tuple[int, ...],
    lengths: tuple[int, ...],
    axes: Axes,
    dst: Tree,
) -> tuple[Any, list[Any]]:
    """The new tree's structure and leaves.

    A leaf is a spec, or the number of a leaf that stays as it is: first come those of the sources,
    then those of the destinations.
    """
    numpy_specs = {i: (shape, dtype, False) for i, shape, dtype in numpy_types}

    def spec(i: int, place: Any) -> Any:
        if i in src.types:
            leaf, (dtype, _, weak_type, _) = src.side.leaves[i], src.types[i]
            shape = leaf.shape[: leaf.ndim]
        elif i in numpy_specs:
            shape, dtype, weak_type = numpy_specs[i]
        else:
            return i
        extents = list(shape)
        if owners and owners[i] >= 0:
            extents[axis_of(axes, i)] = lengths[owners[i]]
        return jax.ShapeDtypeStruct(extents, dtype, sharding=place, weak_type=weak_type)

    subtrees = _subtrees(src, dst)
    parts: list[Any] = [len(src.kinds) + i for i in range(len(dst.kinds))]
    for i, place in dst.places.items():
        if dst.side.paths[i] not in subtrees:
            raise ValueError(
                f"{dst.side.name(i)} of dsts is a sharding, but arrays has nothing at that path; "
                f"give both the same paths, or rename the sources with convert="
            )
        parts[i] = jax.tree.map(functools.partial(spec, place=place), subtrees[dst.side.paths[i]])
    leaves, structure = jax.tree.flatten(dst.unflatten(parts))
    return structure, leaves


def _subtrees(src: Tree, dst: Tree) -> dict[str, Any]:
    """By path, the parts of the sources that lie under places, with numbers for leaves."""
    paths = {dst.side.paths[i] for i in dst.places}
    is_one_place = jax.tree_util.treedef_is_leaf(dst.structure)
    entries, _ = jax.tree_util.tree_flatten_with_path(
        src.unflatten(range(len(src.kinds))),
        is_leaf=lambda path, _: path_text(path) in paths if path else is_one_place,
        is_leaf_takes_path=True,
    )
    return {path_text(path): part for path, part in entries}
