"""Destinations that are given as a sharding or a device, and take their shapes from the sources."""

from typing import Any

import jax
import numpy as np

from jax_xhost._tree._rows import Axes, Rows, axis_of
from jax_xhost._tree._trees import ARRAY, ROWS, SPEC, Tree, path_text


def as_specs(
    src: Tree, sources: list[Any], rows: Rows, axes: Axes, dst: Tree, leaves: list[Any]
) -> Any:
    """`dsts`, with each place replaced by the specs of the sources under its path."""
    places = {dst.side.paths[i]: i for i in dst.places}
    is_one_place = jax.tree_util.treedef_is_leaf(dst.structure)
    entries, _ = jax.tree_util.tree_flatten_with_path(
        src.unflatten(range(len(sources))),
        is_leaf=lambda path, _: path_text(path) in places if path else is_one_place,
        is_leaf_takes_path=True,
    )
    parts = {path_text(path): part for path, part in entries}

    def spec(i: int, place: Any) -> Any:
        if src.kinds[i] not in (ARRAY, SPEC, ROWS):
            return sources[i]
        shape, axis = list(np.shape(sources[i])), axis_of(axes, i)
        if (chosen := rows.of(i)) is not None:
            shape[axis] = len(chosen)
        return jax.ShapeDtypeStruct(shape, sources[i].dtype, sharding=place)

    leaves = leaves.copy()
    for path, i in places.items():
        if path not in parts:
            raise ValueError(
                f"{dst.side.name(i)} of dsts is a sharding, but arrays has nothing at that path; "
                f"give both the same paths, or rename the sources with convert="
            )
        place = leaves[i]
        if isinstance(place, jax.Device):
            place = jax.sharding.make_single_device_sharding(place)
        leaves[i] = jax.tree.map(lambda number, place=place: spec(number, place), parts[path])
    return dst.unflatten(leaves)
