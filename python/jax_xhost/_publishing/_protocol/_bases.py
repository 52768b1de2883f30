"""What a fetch's destinations hold already, and the patches that bring them up to date.

A stamp is a number that stands for one snapshot of one run of a trainer. A subscriber's process 0
tells the publisher its destinations' stamps as bases, and is granted patches for some of them.
"""

import dataclasses
import math
from collections.abc import Collection, Sequence

from jax_xhost._publishing._protocol._records import record, require

HELD_ELSEWHERE = 0  # In place of a stamp, from a process that has no shard of those leaves.
_MAX_AXES = 64


@record
class Split:
    """How a subscriber has sharded a leaf: into a grid of equal tiles, numbered row by row."""

    grid: tuple[int, ...]
    tiles: tuple[tuple[int, ...], ...]  # By process, the tile of each of its devices that has one.

    def __post_init__(self) -> None:
        held = {tile for tiles in self.tiles for tile in tiles}
        sane = len(self.grid) <= _MAX_AXES and all(0 < n <= len(held) for n in self.grid)
        require(sane and math.prod(self.grid) == len(held), "a malformed grid")
        require(held == set(range(len(held))), "an unknown tile")

    @property
    def replicas(self) -> int:
        return sum(map(len, self.tiles)) // math.prod(self.grid)


@record
class Base:
    """Destinations that hold what an earlier fetch gave them, and are sharded alike."""

    stamp: int  # Of that fetch's snapshot.
    split: Split
    paths: tuple[str, ...]
    tied: bool  # Whether they are all one array.

    def __post_init__(self) -> None:
        require(self.paths, "a base without leaves")


@record
class Patch:
    """Leaves of which only the elements travel that the last few versions have changed."""

    base: Base
    versions: int
    digests: tuple[int, ...]  # For `paths`.

    def __post_init__(self) -> None:
        require(len(self.digests) == len(self.paths), "a patch without its digests")

    @property
    def paths(self) -> tuple[str, ...]:
        """Those whose changes travel."""
        return self.base.paths[:1] if self.base.tied else self.base.paths


def common(ours: Sequence[Base], theirs: Sequence[Base]) -> tuple[Base, ...]:
    """What two processes agree on."""
    found = []
    for a in ours:
        for b in theirs:
            same_stamp = a.stamp == b.stamp or HELD_ELSEWHERE in (a.stamp, b.stamp)
            if not same_stamp or a.tied != b.tied or (a.tied and a.paths != b.paths):
                continue
            if a.split == b.split and (paths := set(a.paths).intersection(b.paths)):
                stamp = b.stamp if a.stamp == HELD_ELSEWHERE else a.stamp
                found.append(Base(stamp, a.split, tuple(sorted(paths)), a.tied))
    return tuple(found)


def were_asked_for(patches: Sequence[Patch], bases: Sequence[Base]) -> bool:
    """Whether each patch is for destinations that can take it, and none gets two."""
    unused = {path: base for base in bases for path in base.paths} if patches else {}
    for given in (patch.base for patch in patches):
        for path in given.paths:
            own = unused.pop(path, None)
            if not own or (own.split, own.tied) != (given.split, given.tied):
                return False
            if own.tied and own.paths != given.paths:
                return False
    return True


def spoilt_paths(patches: Sequence[Patch], totals: Collection[Sequence[int]]) -> tuple[str, ...]:
    """The leaves that differ from the publisher's, given each process's totals.

    Those add up the shares of all replicas without wrapping round, so each replica counts.
    """
    spoilt, sums = [], map(sum, zip(*totals, strict=True))
    for patch in patches:
        replicas = patch.base.split.replicas
        for path, digest in zip(patch.paths, patch.digests, strict=True):
            if next(sums) % (replicas << 64) != replicas * digest:
                spoilt.append(path)
    return tuple(spoilt)


def after(patches: Sequence[Patch], stamp: int, spoilt: Collection[str]) -> tuple[Base, ...]:
    """What the destinations hold once the patches are written, if the spoilt paths were wrong."""
    found, wrong = [], set(spoilt)
    for base in (patch.base for patch in patches):
        paths = tuple(path for path in base.paths if path not in wrong)
        if paths and (not base.tied or paths == base.paths):
            found.append(dataclasses.replace(base, stamp=stamp, paths=paths))
    return tuple(found)
