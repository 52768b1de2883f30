"""Which device sends which tile to which. Pure, and independent of shapes.

Every process runs the same rules on the same inputs, so all agree without talking, and each works
out only the overlaps that start or end at itself.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from jax_xhost._base._abi import PROCESS_SHIFT
from jax_xhost._tree._tiling import Ints, Place, Tile, Tiling


@dataclasses.dataclass(frozen=True, eq=False)
class Overlaps:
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
def find_overlaps(src: Tiling, dst: Tiling, here: Place, paged_axis: int | None) -> Overlaps:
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
    return Overlaps(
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
