"""Describes a published tree to subscribers, and reads that description for them."""

import functools
import hashlib
import math
from typing import Any

import jax
import jax.numpy as jnp

from jax_xhost._base import _compat
from jax_xhost._base._errors import MismatchError, printable
from jax_xhost._publishing._protocol import _codec
from jax_xhost._publishing._protocol._messages import Contents, LeafSpec
from jax_xhost._tree import _containers, _host
from jax_xhost._tree._template import Sent, Template
from jax_xhost._tree._trees import PYTHON_TYPES, Tree

_PYTHON_TYPES = {kind.__name__: kind for kind in PYTHON_TYPES}


def describe(tree: Tree, leaves: list[Any]) -> Contents:
    """Raises if a leaf could not be sent, or if the tree is too large to describe."""
    entries = _host.read_manifest(_host.make_manifest(tree, leaves))
    types = (
        x if x is None or isinstance(x, _host.NumPyType) else type(x).__name__ for x in entries
    )
    return _describe(tree, tuple(types))


@functools.lru_cache(maxsize=16)
def _describe(tree: Tree, host_types: tuple[_host.NumPyType | str | None, ...]) -> Contents:
    """A Python value goes by its type's name, and a callable by None."""
    side, keys = tree.side, tree.key_dtypes
    on_host = dict(zip(side.host, host_types, strict=True))

    def spec(i: int) -> LeafSpec:
        path, leaf, kind = side.paths[i], side.leaves[i], on_host.get(i)
        if not leaf.host:
            shape, size = leaf.shape[: leaf.ndim], math.prod(leaf.shape) * leaf.bits // 8
            if i in keys:
                return LeafSpec(path, "key", shape, _compat.key_name(keys[i]), size)
            return LeafSpec(path, "array", shape, leaf.dtype, size)
        if isinstance(kind, _host.NumPyType):
            dtype = kind.dtype.str if kind.raw else str(kind.dtype)
            size = math.prod(kind.shape) * kind.dtype.itemsize
            return LeafSpec(path, "scalar" if kind.scalar else "numpy", kind.shape, dtype, size)
        if kind is None:
            return LeafSpec(path, "callable", (), "", 0)
        return LeafSpec(path, "python", (), kind, 0)

    specs, containers = tuple(map(spec, range(len(side.paths)))), tree.containers.decode()
    room = _codec.MAX_CONTENT_BYTES - _codec.encoded_size(specs)
    if room < 0:
        raise ValueError(
            f"this tree's leaves take more than {_codec.MAX_CONTENT_BYTES} bytes to describe; use "
            f"shorter paths, or several Publishers"
        )
    if _codec.encoded_size(containers) > room:
        containers = ""  # It can still be fetched with a template.
    digest = hashlib.sha256(repr((specs, containers)).encode()).hexdigest()
    return Contents(specs, containers, digest)


def spec_of(leaf: LeafSpec) -> jax.ShapeDtypeStruct | type:
    """What `Subscriber.specs` lists for a leaf that is no callable."""
    if leaf.kind == "python":
        return _PYTHON_TYPES.get(leaf.dtype, object)
    try:
        dtype = jax.random.key_dtype(leaf.dtype) if leaf.kind == "key" else jnp.dtype(leaf.dtype)
    except (TypeError, ValueError):
        raise MismatchError(
            f"the published leaf '{printable(leaf.path)}' has the type '{printable(leaf.dtype)}', "
            f"which this JAX does not know; install the publisher's version of JAX"
        ) from None
    return jax.ShapeDtypeStruct(leaf.shape, dtype)


def destinations(template: Template, contents: Contents) -> Any:
    """The `dsts` for a whole version."""
    kinds: dict[str, Any] = {"array": "array", "key": "array", "callable": "callable"}
    sent = {
        x.path: Sent(kinds.get(x.kind, "host"), x.shape, x.dtype, x.size) for x in contents.leaves
    }
    return template.destinations(contents.containers.encode(), sent)


def flat_destinations(prefix: str, contents: Contents) -> Any:
    """`dsts` in the host's memory, by path, for the leaves whose paths start with `prefix`."""
    leaves = tuple(leaf for leaf in contents.leaves if leaf.path.startswith(prefix))
    notes = [leaf.dtype if leaf.kind == "key" else _containers.PLAIN for leaf in leaves]
    flat = _containers.encode_dict([leaf.path for leaf in leaves], notes)
    return destinations(Template("host"), Contents(leaves, flat.decode()))
