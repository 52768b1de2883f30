"""Which device sends which tile to which. Pure, and independent of shapes.

Every process runs the same rules on the same inputs, so all agree without talking, and each works
out only the routes that start or end at itself.
"""

import dataclasses
import functools
import hashlib
import itertools
import math
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from jax_xhost._abi import PROCESS_SHIFT

Ints: TypeAlias = NDArray[np.int64]
Tile: TypeAlias = tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Tiling:
    """A sharding as plain data: a grid of equal tiles, and the devices that hold each."""

    grid: tuple[int, ...]
    holders: tuple[
        tuple[int, ...], ...
    ]  # Device ids in rising order, for tiles in row-major order.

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


@dataclasses.dataclass(frozen=True, eq=False)
class Routes:
    """One row for each pair of overlapping tiles and each device that may need the overlap.

    A row's source is `choices[first + (turn + salt) % count]`, so that leaves with different salts
    draw on different replicas.
    """

    src_grid: Ints
    dst_grid: Ints
    src_tiles: Ints
    dst_tiles: Ints
    dst_devices: Ints
    origins: Ints  # The row that brings the bytes into this process, for a row that copies them on.
    choices: Ints
    first: Ints
    count: Ints
    turn: Ints
    period: int  # Salts that differ by this give the same sources.

    def src_devices(self, salt: int) -> Ints:
        return self.choices[self.first + (self.turn + salt) % self.count]


def _overlap(tile: Tile, grid: Tile, other: Tile, paged_axis: int | None) -> list[range]:
    """The tiles of the other grid that overlap this one. Pages may go anywhere along their axis."""
    return [
        range(m) if axis == paged_axis else range(i * m // n, -(-(i + 1) * m // n))
        for axis, (i, n, m) in enumerate(zip(tile, grid, other, strict=True))
    ]


def _position(tile: Tile, box: list[range]) -> int:
    position = 0
    for i, span in zip(tile, box, strict=True):
        position = position * len(span) + i - span.start
    return position


def _needs(
    src: Tiling, dst: Tiling, rank: int, paged_axis: int | None
) -> Iterator[tuple[Tile, Tile, int, int]]:
    """(destination tile, source tile, receiving process, its place among the tile's processes)."""
    for s, senders in src.tiles.items():
        if rank in senders:
            for d in itertools.product(*_overlap(s, src.grid, dst.grid, paged_axis)):
                for place, process in enumerate(dst.tiles[d]):
                    if process not in senders:
                        yield d, s, process, place
    for d, receivers in dst.tiles.items():
        if rank in receivers:
            place = list(receivers).index(rank)
            for s in itertools.product(*_overlap(d, dst.grid, src.grid, paged_axis)):
                yield d, s, rank, place


@functools.lru_cache(maxsize=256)
def find_routes(src: Tiling, dst: Tiling, here: Place, paged_axis: int | None) -> Routes:
    """Rows are in one order everywhere: between processes, then onward copies, then local."""
    numbers = {tile: number for number, tile in enumerate(src.tiles)}
    choices: list[int] = []

    @functools.cache
    def replicas(s: Tile, host: int) -> tuple[int, int]:
        held = src.holders[numbers[s]]
        near = [device for device in held if here.hosts[device >> PROCESS_SHIFT] == host] or held
        choices.extend(near)
        return len(choices) - len(near), len(near)

    def only(device: int) -> tuple[int, int, int]:
        choices.append(device)
        return len(choices) - 1, 1, 0

    reach = functools.cache(lambda s: _overlap(s, src.grid, dst.grid, paged_axis))
    remote: list[tuple[int, ...]] = []
    onward: list[tuple[int, ...]] = []
    local: list[tuple[int, ...]] = []
    for d, s, process, place in sorted(_needs(src, dst, here.rank, paged_axis)):
        takers = dst.tiles[d][process]
        if givers := src.tiles[s].get(process):
            for i, taker in enumerate(takers):
                giver = taker if taker in givers else givers[i % len(givers)]
                local.append((*s, *d, taker, -1, *only(giver)))
            continue
        # Those who want one tile take its replicas in turn.
        turn = numbers[s] + _position(d, reach(s)) * len(dst.tiles[d]) + place
        # Pages from several tiles may be added to one place, so they must enter at one device.
        entry = takers[numbers[s] % len(takers) if paged_axis is None else 0]
        if process == here.rank:
            onward += [(*s, *d, t, len(remote), *only(entry)) for t in takers if t != entry]
        remote.append((*s, *d, entry, -1, *replicas(s, here.hosts[process]), turn))

    rank = len(src.grid)
    rows = np.array(remote + onward + local, np.int64).reshape(-1, 2 * rank + 5)
    dst_devices, origins, first, count, turns = rows[:, 2 * rank :].T
    return Routes(
        src_grid=np.array(src.grid, np.int64),
        dst_grid=np.array(dst.grid, np.int64),
        src_tiles=rows[:, :rank],
        dst_tiles=rows[:, rank : 2 * rank],
        dst_devices=dst_devices,
        origins=origins,
        choices=np.array(choices, np.int64),
        first=first,
        count=count,
        turn=turns,
        period=math.lcm(*set(count.tolist())),
    )
