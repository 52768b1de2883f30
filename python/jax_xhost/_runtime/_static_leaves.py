"""Lets a traced function take and return leaves that `jax.jit` would refuse.

Text, bytes, callables and NumPy arrays of strings or times cannot be traced. They cross the border
of the traced function inside `Static`, a pytree node without leaves. JAX then treats each as part
of the tree's structure: the function sees the value itself, and a new value traces again.
"""

from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from jax_xhost._tree import _host, _trees


@jax.tree_util.register_static
class Static:
    """A leaf that is compared by its type and value."""

    def __init__(self, value: Any) -> None:
        # JAX keeps this object in its caches, so it must not change with the user's array.
        self.value = np.array(value) if isinstance(value, np.ndarray) else value
        self._key = type(value), _comparable(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def _comparable(value: Any) -> Hashable:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype, value.shape, value.tobytes()
    return value if isinstance(value, Hashable) else id(value)


def is_static(leaf: Any) -> bool:
    return _trees.simple_kind(leaf) is not None and not _host.is_number(leaf)


def hide(leaf: Any) -> Any:
    return Static(leaf) if is_static(leaf) else leaf


def reveal(tree: Any) -> Any:
    """The tree with the value of each `Static` in its place."""
    return jax.tree.map(
        lambda node: node.value if isinstance(node, Static) else node,
        tree,
        is_leaf=lambda node: isinstance(node, Static),
    )
