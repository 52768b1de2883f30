"""One side of a call as plain data."""

import dataclasses
import functools
import hashlib
import math
from typing import Any

from jax_xhost._base._errors import printable
from jax_xhost._tree._tiling import Tiling


@dataclasses.dataclass(frozen=True, eq=False)
class Leaf:
    """What an array is and where it lies. Equal leaves are one object, so they hash cheaply."""

    shape: tuple[int, ...]  # As stored: typed PRNG keys have further, trailing dimensions.
    ndim: int  # Without those.
    dtype: str
    bits: int  # Of a stored element.
    tiling: Tiling
    platform: str  # With its memory kind, if that is not the device's own. Empty without memory.
    # Known only to the process that holds it.
    devices: tuple[int, ...] = ()  # The indices of its local shards' devices, in their order.
    order: tuple[int, ...] | None = None  # Its dimensions from major to minor, unless row-major.
    host: bool = False  # Whether users see a Python or NumPy value, and no jax.Array.
    layout: Any = None  # JAX's Layout of its shards, unless that is row-major and has no tiles.

    @functools.cached_property
    def shard_shape(self) -> tuple[int, ...]:
        return tuple(n // parts for n, parts in zip(self.shape, self.tiling.grid, strict=True))

    @functools.cached_property
    def empty(self) -> bool:
        return math.prod(self.shape) == 0

    @functools.cached_property
    def type_text(self) -> str:
        return f"{self.dtype} {self.shape[: self.ndim]}"

    @functools.cached_property
    def text(self) -> str:
        """What all processes must agree on. A host leaf's type is for one of them to say."""
        if self.host:
            return (self if self in (CALLABLE, ANY_LEAF) else HOST_LEAF).dtype
        return f"{self.type_text} {self.tiling.text}"

    @property
    def borrowable(self) -> bool:
        """Whether DLPack, which is how a source is kept intact, takes its type."""
        return self.bits >= 8 and not self.dtype.startswith("float6_")

    def axis(self, axis: int) -> int | None:
        return axis % self.ndim if -self.ndim <= axis < self.ndim else None


# Host leaves without memory: any whose value is not known, one that is no NumPy value and so
# travels in the call's description, one that does not travel, and a destination that takes a
# `jax.Array` of any size too, as a NumPy array.
HOST_LEAF, VALUE, CALLABLE, ANY_LEAF = (
    Leaf((0,), 1, name, 8, Tiling((1,), ((),)), "", host=True)
    for name in ("host leaf", "Python value", "callable", "any value")
)


@dataclasses.dataclass(frozen=True, eq=False)
class Side:
    """All leaves of `arrays` or of `dsts`, in the order of their paths."""

    paths: tuple[str, ...]
    leaves: tuple[Leaf, ...]

    @functools.cached_property
    def processes(self) -> frozenset[int]:
        return frozenset().union(*{leaf.tiling.processes for leaf in self.leaves})

    @functools.cached_property
    def held(self) -> list[int]:
        """The leaves of which this process has a shard."""
        return [i for i, leaf in enumerate(self.leaves) if leaf.devices]

    @functools.cached_property
    def host(self) -> list[int]:
        return [i for i, leaf in enumerate(self.leaves) if leaf.host]

    @functools.cached_property
    def takes_any_value(self) -> bool:
        return ANY_LEAF in self.leaves

    @functools.cached_property
    def unsharded(self) -> bool:
        """Whether each leaf lies on one device, and so is its own only shard."""
        tilings = {leaf.tiling for leaf in self.leaves}
        return all(len(t.holders) == len(t.holders[0]) == 1 for t in tilings)

    @functools.cached_property
    def borrowable(self) -> bool:
        return all(leaf.borrowable for leaf in self.leaves)

    @functools.cached_property
    def wide(self) -> bool:
        """Whether JAX might narrow a leaf, with 64-bit types turned off."""
        return any(leaf.bits >= 64 for leaf in self.leaves)

    @functools.cached_property
    def local_bytes(self) -> int:
        return sum(math.prod(x.shard_shape) * len(x.devices) * x.bits // 8 for x in self.leaves)

    @functools.cached_property
    def platform(self) -> str:
        platforms = {leaf.platform for leaf in self.leaves} - {""} or {"cpu"}
        return platforms.pop() if len(platforms) == 1 else "mixed"

    @functools.cached_property
    def digest(self) -> int:
        """63 bits that are equal in all processes which see the side alike."""
        text = repr((self.paths, [leaf.text for leaf in self.leaves]))
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1

    def name(self, index: int) -> str:
        return name_of(self.paths[index])


@functools.lru_cache(maxsize=1024)
def subset(side: Side, members: tuple[int, ...]) -> Side:
    return Side(tuple(side.paths[i] for i in members), tuple(side.leaves[i] for i in members))


def name_of(path: str) -> str:
    return f"leaf '{printable(path, 300)}'" if path else "the only leaf"
