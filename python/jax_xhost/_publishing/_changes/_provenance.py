"""Which snapshot each of the arrays that a subscriber has returned was filled from."""

import collections
import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jax_xhost._base import _abi
from jax_xhost._publishing._changes import _shards
from jax_xhost._publishing._protocol._bases import HELD_ELSEWHERE, Base, Split
from jax_xhost._tree._tiling import Tiling
from jax_xhost._tree._trees import Tree


class _Origin(NamedTuple):
    array: "weakref.ref[Any]"
    stamp: int


class Provenance:
    """It keeps no array alive. The loop writes it, and any thread may read it."""

    def __init__(self) -> None:
        # By the array's id and its path. None until a publisher with a history has been met.
        self._origins: dict[tuple[int, str], _Origin] | None = None

    def note(self, tree: Tree, leaves: Sequence[Any], stamp: int) -> None:
        """These leaves now hold the snapshot with this stamp."""
        origins = {
            key: origin
            for key, origin in (self._origins or {}).items()
            if (array := origin.array()) is not None and not array.is_deleted()
        }
        for i in tree.side.held:
            origins[id(leaves[i]), tree.side.paths[i]] = _Origin(weakref.ref(leaves[i]), stamp)
        self._origins = origins

    def bases(self, tree: Tree, leaves: Sequence[Any], ties: dict[int, int]) -> tuple[Base, ...]:
        """What these destinations hold. `ties` gives the earlier leaf that a leaf is tied to."""
        if (origins := self._origins) is None:
            return ()
        side = tree.side

        def stamp_of(i: int) -> int | None:
            if not side.leaves[i].devices:
                return HELD_ELSEWHERE
            origin = origins.get((id(leaves[i]), side.paths[i]))
            known = origin and origin.array() is leaves[i] and _shards.can_write(side.leaves[i])
            return origin.stamp if origin and known else None

        arrays = collections.defaultdict(list)
        for i in tree.types:
            arrays[ties.get(i, i)].append(i)
        bases, untied = [], collections.defaultdict(list)
        for first, members in arrays.items():
            stamp, *others = set(map(stamp_of, members))
            if stamp is None or others:
                continue
            where = side.leaves[first].tiling, tree.types[first].committed
            if len(members) == 1:
                untied[stamp, where].append(side.paths[first])
            else:
                paths = tuple(side.paths[i] for i in members)
                bases.append(Base(stamp, _split(*where), paths, tied=True))
        for (stamp, where), alike in untied.items():
            bases.append(Base(stamp, _split(*where), tuple(alike), tied=False))
        return tuple(bases)


@functools.lru_cache(maxsize=256)
def _split(tiling: Tiling, committed: bool) -> Split:
    if not committed:  # Every process has its own.
        return Split(tiling.grid, ((0,),) * jax.process_count())
    tiles: list[list[int]] = [[] for _ in range(jax.process_count())]
    for tile, devices in enumerate(tiling.holders):
        for device in devices:
            tiles[device >> _abi.PROCESS_SHIFT].append(tile)
    return Split(tiling.grid, tuple(map(tuple, tiles)))
