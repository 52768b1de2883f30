"""Shardings and processes as plain data."""

import dataclasses
import functools
import hashlib
import itertools
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from jax_xhost._base._abi import PROCESS_SHIFT

Ints: TypeAlias = NDArray[np.int64]
Tile: TypeAlias = tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Tiling:
    """A sharding as plain data: a grid of equal tiles, and the devices that hold each."""

    grid: tuple[int, ...]
    # Device ids in rising order, for tiles in row-major order.
    holders: tuple[tuple[int, ...], ...]

    @functools.cached_property
    def processes(self) -> frozenset[int]:
        return frozenset(device >> PROCESS_SHIFT for tile in self.holders for device in tile)

    @functools.cached_property
    def tiles(self) -> dict[Tile, dict[int, list[int]]]:
        """For each tile, its devices by process."""
        return {
            tile: {p: list(ids) for p, ids in itertools.groupby(held, lambda d: d >> PROCESS_SHIFT)}
            for tile, held in zip(
                itertools.product(*map(range, self.grid)), self.holders, strict=True
            )
        }

    @functools.cached_property
    def text(self) -> str:
        """Equal for equal tilings, and short enough to show."""
        devices = [device for tile in self.holders for device in tile]
        names = [f"{p}.{i}" for p, i in (divmod(d, 1 << PROCESS_SHIFT) for d in devices[:8])]
        if len(devices) > len(names):
            names.append(
                "...#" + hashlib.blake2b(repr(devices).encode(), digest_size=8).hexdigest()
            )
        split = f"split {'x'.join(map(str, self.grid))} " if len(self.holders) > 1 else ""
        return f"{split}on process.device {' '.join(names)}"


@dataclasses.dataclass(frozen=True, eq=False)
class Place:
    """Where this process stands."""

    rank: int
    hosts: tuple[int, ...]  # By process. Equal numbers mean the same host.
