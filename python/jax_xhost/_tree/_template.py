"""Makes the `dsts` of a receive that has none, from the sender's description and `sharding`."""

import math
import os
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, NoReturn, TypeAlias

import jax
import numpy as np
from jax.sharding import Sharding

from jax_xhost._base import _compat
from jax_xhost._base._errors import printable
from jax_xhost._tree import _containers, _host, _placement, _trees
from jax_xhost._tree._description import Description
from jax_xhost._tree._leaf import CALLABLE, name_of

_Place: TypeAlias = Sharding | jax.Device | jax.P | Literal["host"] | None  # type: ignore[name-defined,unused-ignore]
ShardingChoice: TypeAlias = _Place | Callable[[str, jax.ShapeDtypeStruct], _Place]

_HOST = "host"
_CHOICES = "a Sharding, a Device, a PartitionSpec or 'host'"


class NotGiven:
    """The default of `dsts`, for which `None` would be an empty tree."""

    def __repr__(self) -> str:
        return "<not given>"


NOT_GIVEN: Any = NotGiven()


class Sent(NamedTuple):
    """What the sender has at one path."""

    kind: Literal["array", "host", "callable"]
    shape: tuple[int, ...]  # Of an array or a NumPy value, after the sender's index.
    dtype: str  # Of an array.
    size: int  # In bytes.


def sent_leaves(theirs: Description) -> dict[str, Sent]:
    """Of a description whose host leaves have their types."""
    side, found = theirs.side_as_indexed(), {}
    for path, leaf in zip(side.paths, side.leaves, strict=True):
        kind: Any = "callable" if leaf is CALLABLE else "host" if leaf.host else "array"
        size = math.prod(leaf.shape) * leaf.bits // 8
        found[path] = Sent(kind, leaf.shape[: leaf.ndim], leaf.dtype, size)
    return found


def was_not_sent(*args: Any, **kwargs: Any) -> NoReturn:
    """Stands where the sender had a callable."""
    raise TypeError("the sender had a callable here, and callables are not sent; put yours here")


class Template:
    """Make it on the user's thread, whose current mesh it keeps. Any thread may then use it."""

    def __init__(self, sharding: ShardingChoice) -> None:
        self._mesh = _compat.current_mesh()
        self._choose: Callable[[str, jax.ShapeDtypeStruct], Any]
        if callable(sharding):
            self._choose = sharding
        else:
            self._place(sharding, "sharding", f"{_CHOICES}, or a function that returns one")
            self._choose = lambda path, spec: sharding

    def destinations(self, containers: bytes, sent: Mapping[str, Sent]) -> Any:
        """Raises ValueError if what is sent is malformed, or could never fit this host's memory."""
        on_host = 0

        def make_leaf(path: str, note: _containers.Note) -> Any:
            nonlocal on_host
            if path not in sent:
                raise ValueError(_containers.MALFORMED)
            leaf = self._destination(path, sent[path], note)
            on_host += _bytes_on_host(leaf, sent[path])
            return leaf

        with jax.set_mesh(None if self._mesh.empty else self._mesh):
            tree = _containers.decode(containers, make_leaf)
        if on_host > (memory := os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")):
            raise ValueError(
                f"what is sent would take {on_host} bytes here, and this host has {memory}; send "
                f"less at once, or spread it over more hosts with sharding="
            )
        return tree

    def _destination(self, path: str, sent: Sent, note: _containers.Note) -> Any:
        if sent.kind != "array":
            return was_not_sent if sent.kind == "callable" else _trees.ANY_VALUE
        is_key, weak_type = isinstance(note, str), note == _containers.WEAK
        dtype = jax.random.key_dtype(note) if isinstance(note, str) else _numbers(path, sent.dtype)
        spec = jax.ShapeDtypeStruct(sent.shape, dtype, weak_type=weak_type)
        subject = f"what sharding returned for {name_of(path)}"
        place = self._place(self._choose(path, spec), subject, _CHOICES)
        if place is _HOST and not is_key:  # NumPy has no type for keys.
            return _trees.ANY_VALUE
        make: Callable[..., Any] = jax.ShapeDtypeStruct
        if place is None or place is _HOST:
            make = _trees.UncommittedSpec
            place = jax.sharding.make_single_device_sharding(jax.local_devices()[0])
        return make(sent.shape, dtype, sharding=place, weak_type=weak_type)

    def _place(self, choice: Any, subject: str, choices: str) -> Any:
        """A sharding, `_HOST` or None."""
        if isinstance(choice, str):
            if choice.strip().lower() != _HOST:
                raise ValueError(f"{subject} is {choice!r}; make it {choices}")
            return _HOST
        if choice is not None and _trees.simple_kind(choice) is not _trees.PLACE:
            raise TypeError(f"{subject} is of type {type(choice).__name__}; make it {choices}")
        return _trees.resolve_place(choice, subject)


def _numbers(path: str, name: str) -> np.dtype[Any]:
    if (dtype := _host.jax_dtype(name)) is None:
        raise ValueError(f"{name_of(path)} has dtype '{printable(name)}', which this JAX lacks")
    return dtype


def _bytes_on_host(destination: Any, sent: Sent) -> int:
    """The share of a leaf that this process would keep in the host's memory."""
    if not isinstance(destination, jax.ShapeDtypeStruct):
        return sent.size
    sharding = destination.sharding
    local = [device for device in sharding.addressable_devices if device.platform == "cpu"]
    # At least so much, since replicas take more. The peer's size need not fit the dtype it named.
    dtype = destination.dtype
    bits = 8 * dtype.itemsize if _placement.is_key_dtype(dtype) else _placement.stored_bits(dtype)
    return math.prod(sent.shape) * bits // 8 * len(local) // int(sharding.num_devices)


def check_no_dsts(dsts: Any) -> None:
    if dsts is not NOT_GIVEN:
        raise TypeError(
            "pass dsts or sharding, and not both; sharding says where to allocate what is sent "
            "when there are no dsts"
        )
