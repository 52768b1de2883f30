"""One publishing process's share of the changes that a fetch gets."""

import collections
import functools
import itertools
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jax_xhost import _native
from jax_xhost._publishing._changes import _codec, _pacing, _programs, _shards
from jax_xhost._publishing._changes._codec import Piece
from jax_xhost._publishing._changes._history import History
from jax_xhost._publishing._changes._shards import Box, Mask, Shard
from jax_xhost._publishing._protocol._bases import Patch, Split
from jax_xhost._runtime._raw_bytes import RawTransfer
from jax_xhost._runtime._session import Session
from jax_xhost._tree._tiling import Ints

# One can be encoded while the other is on the wire. Each is a copy in this process's memory.
_PARTS_UNDER_WAY = 2


class _Overlap(NamedTuple):
    """A piece whose values are yet to be read."""

    readers: list[int]  # Processes of the subscriber.
    corner: tuple[int, ...]
    extents: tuple[int, ...]
    gaps: NDArray[np.uint8]
    positions: Ints  # In the snapshot's shard.


class _Changed(NamedTuple):
    leaf: int  # Its number in the part.
    shard: Shard
    overlaps: list[_Overlap]

    def positions(self) -> Ints:
        return np.concatenate([overlap.positions for overlap in self.overlaps])


class ChangeSender:
    """The loop's calls of `done` start the parts, and the session's workers encode them.

    It is done once all have been sent. Until then it counts as reading the snapshot, so a reader
    that has stopped is cut off when that is overwritten.
    """

    def __init__(
        self,
        session: Session,
        readers: range,
        leaves: dict[str, Any],
        history: History,
        patches: Sequence[Patch],
        wake: Callable[[], None],
    ) -> None:
        self._session, self._readers, self._history, self._wake = session, readers, history, wake
        self._leaves = leaves
        self._stopped = False
        self._reading = threading.RLock()  # Held while the host reads a shard, which pins it.
        self._error: Exception | None = None
        patch_of = {path: patch for patch in patches for path in patch.paths}
        parts = _codec.in_parts({path: leaves[path] for path in patch_of})
        self._waiting = collections.deque(
            (number, [(path, patch_of[path]) for path in paths])
            for number, paths in enumerate(parts)
        )
        # By part, its sends, or None while it is being encoded.
        self._under_way: dict[int, list[RawTransfer] | None] = {}
        self.done()

    def done(self) -> bool:
        if self._error or self._stopped:
            return True
        for number, sends in self._under_way.copy().items():
            if sends is not None and all(send.done() for send in sends):
                del self._under_way[number]
        while self._waiting and len(self._under_way) < _PARTS_UNDER_WAY:
            number, part = self._waiting.popleft()
            self._under_way[number] = None
            self._session.workers.submit(functools.partial(next, self._task(number, part), None))
        if not self._under_way:
            self._leaves, self._history = {}, {}  # The link keeps this object.
        return not self._under_way

    def result(self) -> None:
        """Raises if the changes could not be read. Their reader tells if they did not arrive."""
        if self._error:
            raise type(self._error)(str(self._error))

    def stop(self) -> None:
        """Afterwards the snapshot may be overwritten. It waits for no device."""
        self._stopped = True
        with self._reading:
            self._leaves, self._history = {}, {}

    def _task(self, number: int, part: Sequence[tuple[str, Patch]]) -> Iterator[float]:
        try:
            yield from self._send(number, part)
        except Exception as error:
            if not self._stopped:  # Otherwise the snapshot or the link has gone meanwhile.
                kind = ValueError if isinstance(error, ValueError) else RuntimeError
                self._error = kind(f"the changes could not be read: {error}")
        self._wake()

    def _send(self, number: int, part: Sequence[tuple[str, Patch]]) -> Iterator[float]:
        changed, values = yield from self._read(part)
        if self._stopped:  # Some of the changes may have been left out.
            return

        pieces: list[Piece] = []
        wanted: list[list[int]] = [[] for _ in self._readers]
        for leaf, shard, overlaps in changed:
            unused = values[shard]
            for readers, corner, extents, gaps, positions in overlaps:
                for reader in readers:
                    wanted[reader].append(len(pieces))
                pieces.append(Piece(leaf, corner, extents, gaps, unused[: len(positions)]))
                unused = unused[len(positions) :]
        channels = _codec.channels_for(self._session, number)
        # Processes that hold replicas get the same bytes.
        encoded = {
            each: _codec.encode([pieces[i] for i in each]) for each in set(map(tuple, wanted))
        }
        sends = []
        for rank, chosen in zip(self._readers, wanted, strict=True):
            data = encoded[tuple(chosen)]
            sends.append(channels.send(rank, np.array([len(data)], _codec.SIZE_TYPE)))
            if len(data):
                sends.append(channels.send(rank, data))
        self._under_way[number] = sends

    def _read(
        self, part: Sequence[tuple[str, Patch]]
    ) -> Generator[float, None, tuple[list[_Changed], dict[Shard, NDArray[Any]]]]:
        """Returns the changes and each shard's values, unless it is stopped meanwhile."""
        values: dict[Shard, NDArray[Any]] = {}
        changed = []
        for each in self._changed(part):
            changed.append(each)
            if _shards.host_reads(each.shard.leaf):
                positions = each.positions()
                with self._reading:
                    if self._stopped:
                        return [], {}
                    values[each.shard] = _shards.read_on_host(each.shard, positions)
        others = [each for each in changed if each.shard not in values]
        chunks = collections.defaultdict(list)

        def keep(i: int, array: Any) -> None:
            chunks[others[i].shard].append(_shards.as_values([array], others[i].shard.leaf))

        reads = _programs.reads([x.shard for x in others], [x.positions() for x in others], keep)
        yield from _pacing.run(reads, lambda: self._stopped)
        return changed, values | {shard: np.concatenate(each) for shard, each in chunks.items()}

    def _changed(self, part: Sequence[tuple[str, Patch]]) -> Iterator[_Changed]:
        for number, (path, patch) in enumerate(part):
            if self._stopped or not (history := self._history.get(path)):
                continue
            split = patch.base.split
            if len(split.tiles) != len(self._readers):
                raise ValueError("the subscriber is wrong about the number of its processes")
            for shard in history.shards(self._leaves[path]):
                mask = history.changed_in(shard, patch.versions)
                if mask is not None and (overlaps := list(_overlaps(shard, mask, split))):
                    yield _Changed(number, shard, overlaps)


def _overlaps(shard: Shard, mask: Mask, split: Split) -> Iterator[_Overlap]:
    """Those of a shard with the subscriber's tiles in which something has changed."""
    shape, own_shape = shard.leaf.shape, shard.leaf.shard_shape
    if len(split.grid) != len(shape) or any(n % k for n, k in zip(shape, split.grid, strict=True)):
        raise ValueError(f"the subscriber's sharding does not fit the shape {shape}")
    # Along each axis: a tile's place, and where its overlap with the shard starts and stops.
    spans = []
    for start, extent, length, count in zip(
        shard.corner, own_shape, shape, split.grid, strict=True
    ):
        size, stop = length // count, start + extent
        places = range(start // size, -(-stop // size))
        spans.append([(at, max(at * size, start), min((at + 1) * size, stop)) for at in places])
    readers_of = _readers_by_tile(split)
    for overlap in itertools.product(*spans):
        tile = 0
        for (place, _, _), count in zip(overlap, split.grid, strict=True):
            tile = tile * count + place
        corner = tuple(start for _, start, _ in overlap)
        extents = tuple(stop - start for _, start, stop in overlap)
        inside = tuple(at - own for at, own in zip(corner, shard.corner, strict=True))
        box = Box(own_shape, inside, extents)
        encoded, changes = _native.encode_gaps(mask, box)
        if changes:
            gaps = np.frombuffer(encoded, np.uint8)
            positions = _codec.positions_of(gaps, changes, box)
            yield _Overlap(readers_of[tile], corner, extents, gaps, positions)


@functools.lru_cache(maxsize=64)
def _readers_by_tile(split: Split) -> dict[int, list[int]]:
    readers = collections.defaultdict(list)
    for process, tiles in enumerate(split.tiles):
        for tile in set(tiles):
            readers[tile].append(process)
    return dict(readers)
