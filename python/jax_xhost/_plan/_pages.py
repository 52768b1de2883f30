"""Shares the pages of a call's indices out among its pieces, and words what peers must agree on."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from jax_xhost._plan._pieces import Selector
from jax_xhost._tree._leaf import Side
from jax_xhost._tree._tiling import Ints

# A count, and the places in a source and a destination shard. None means the first `count`.
Selection: TypeAlias = tuple[int, Ints | None, Ints | None]

_UNKNOWN, _WHOLE = 0, 1
_NO_COUNT = 1 << 63  # With other bits, a digest of counts.


class Pages(NamedTuple):
    selections: list[Selection]
    claims: tuple[int, int, int]  # JaxXhost_Pages: what the peers' indices must agree with.


class Paging(NamedTuple):
    """What leaves have in common whose pages are chosen alike. Pairs are for src and dst."""

    axis: int
    owners: tuple[int, int]  # As in Rows.
    lengths: tuple[int, int] | None  # Along the axis, if they have it.
    split: bool  # Whether either side is sharded along it.
    paged: bool  # Otherwise they travel whole.


def _digest(values: ArrayLike) -> int:
    digest = hashlib.blake2b(np.asarray(values, np.uint64).tobytes(), digest_size=8).digest()
    return int.from_bytes(digest) | _NO_COUNT


def _choose(selection: Selection, selector: Selector) -> Selection:
    """The pages that go from one shard to another."""
    _, src, dst = selection
    if selector is None or src is None or dst is None:
        return selection
    src_length, src_shard, dst_length, dst_shard = selector
    ours = (src // src_length == src_shard) & (dst // dst_length == dst_shard)
    return int(ours.sum()), src[ours] % src_length, dst[ours] % dst_length


class Pager(NamedTuple):
    """The part of a plan that turns indices into pages."""

    src: Side
    held: tuple[bool, bool]  # For each side, whether passing no index means the whole axis.
    pagings: list[tuple[Paging, int]]  # Each with its first leaf.
    paging_of: Ints  # For each leaf but the host's.
    selectors: list[tuple[int, Selector]]  # Each with its paging.

    def _resolve(
        self, paging: Paging, end: int, indices: Sequence[Ints]
    ) -> tuple[Ints | None, int | None, int]:
        """One side's index, how many pages it names if that is known here, and its digest."""
        length = paging.lengths[end] if paging.lengths else _NO_COUNT - 1
        if paging.owners[end] >= 0:
            values = indices[paging.owners[end]]
        elif not (paging.split or self.held[end]):
            return None, None, _UNKNOWN
        elif not (paging.split and paging.paged):
            return None, length, _WHOLE
        else:
            values = np.arange(length, dtype=np.int64)
        whole = not paging.split and len(values) == length and (values == np.arange(length)).all()
        return values, len(values), _WHOLE if whole else _digest(values)

    def select(self, src_indices: Sequence[Ints], dst_indices: Sequence[Ints]) -> Pages:
        found, claims = [], []
        all_split = all(paging.split for paging, _ in self.pagings)
        for paging, first in self.pagings:
            src, src_count, src_digest = self._resolve(paging, 0, src_indices)
            dst, dst_count, dst_digest = self._resolve(paging, 1, dst_indices)
            if src_count is not None and dst_count is not None and src_count != dst_count:
                cure = (
                    "; as that axis is sharded, every process passes both" if paging.split else ""
                )
                raise ValueError(
                    f"for {self.src.name(first)}, src_index names {src_count} entries along axis "
                    f"{paging.axis} but dst_index names {dst_count} (passing none means the whole "
                    f"axis); make the counts equal{cure}"
                )
            count = (dst_count if src_count is None else src_count) or 0
            found.append((count, src, dst))
            claim = count + 1, src_digest, dst_digest
            # These digests must be compared even where another leaf's leave the call's unknown.
            claims.append((_digest(claim), *claim[1:]) if paging.split > all_split else claim)

        chosen = {each: _choose(found[each[0]], each[1]) for each in set(self.selectors)}
        count, src_digest, dst_digest = (
            claims[0]
            if len(claims) == 1
            else (self._join([claim[n] for claim in claims]) for n in range(3))
        )
        return Pages(list(map(chosen.__getitem__, self.selectors)), (count, src_digest, dst_digest))

    def _join(self, claims: list[int]) -> int:
        """It depends on what each leaf claims, and not on how this process has grouped them."""
        if _UNKNOWN in claims or len(set(claims)) < 2:
            return min(claims, default=_UNKNOWN)
        return _digest(np.array(claims, np.uint64)[self.paging_of])
