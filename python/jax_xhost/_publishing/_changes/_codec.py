"""How changes travel. This is the one place where a peer's are checked.

The leaves that are patched are cut into parts, so that one is being read while another is on the
wire and a third is being written. For each part, every process of the publisher sends every process
of the subscriber a size and then, unless that is 0, so many bytes of pieces. A piece is:

    a header    of little-endian uint64: the leaf's number in the part, the number of changes, the
                size of the gaps, and the corner and the extents of a box in the leaf
    the gaps    between the changed elements of that box, as plugin/bindings/gaps.h describes them
    the values  of those elements
"""

import math
import operator
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jax_xhost import _native
from jax_xhost._publishing._changes._shards import Box, Shard, value_type
from jax_xhost._publishing._protocol._messages import ProtocolError
from jax_xhost._runtime._raw_bytes import RawChannels
from jax_xhost._runtime._session import Session
from jax_xhost._tree._leaf import Leaf
from jax_xhost._tree._tiling import Ints

# More parts overlap more of the work. Each costs two transfers for each pair of processes.
_MAX_PARTS = 8
_WORK_PER_LEAF = 1 << 18  # However small a leaf is, it takes as long as so many elements.
_COUNTS = struct.Struct("<3Q")
SIZE_TYPE = np.dtype("<u8")


class Piece(NamedTuple):
    """The changes in the overlap of a publisher's tile and a subscriber's."""

    leaf: int
    corner: tuple[int, ...]
    extents: tuple[int, ...]
    gaps: NDArray[np.uint8]
    values: NDArray[Any]


def in_parts(arrays: dict[str, Any]) -> list[list[str]]:
    """The paths of each part. The largest come first, so that none is left to work on alone."""
    work = {path: math.prod(array.shape) + _WORK_PER_LEAF for path, array in arrays.items()}
    enough = sum(work.values()) / _MAX_PARTS
    parts: list[list[str]] = []
    filled = enough
    for path in sorted(work, key=lambda path: -work[path]):
        if filled >= enough:
            parts.append([])
            filled = 0
        parts[-1].append(path)
        filled += work[path]
    return parts


def channels_for(session: Session, part: int) -> RawChannels:
    """They have no timeout, since the subscriber's process 0 keeps that and closes the link."""
    return RawChannels(
        session, f"changes {part}".encode(), "changes", counted=True, timeout=math.inf
    )


def piece_size(leaf: Leaf, gaps: int, changes: int) -> int:
    return _COUNTS.size + 16 * len(leaf.shape) + gaps + changes * value_type(leaf).itemsize


def size_limit(leaves: Sequence[Leaf]) -> int:
    """No process can have more to send to this one: a piece of its own for each element."""
    return sum(math.prod(x.shard_shape) * len(x.devices) * piece_size(x, 1, 1) for x in leaves)


def encode(pieces: Sequence[Piece]) -> NDArray[np.uint8]:
    chunks = [np.empty(0, np.uint8)]
    for leaf, corner, extents, gaps, values in pieces:
        header = np.array([leaf, len(values), len(gaps), *corner, *extents], SIZE_TYPE)
        chunks += [header.view(np.uint8), gaps, values.view(np.uint8)]
    return np.concatenate(chunks)


def decode(data: NDArray[np.uint8], leaves: Sequence[Leaf]) -> Iterator[Piece]:
    """Raises only `ProtocolError`. `locate` checks the boxes and the gaps."""
    at = 0

    def take(size: int) -> NDArray[np.uint8]:
        nonlocal at
        if size > len(data) - at:
            raise ProtocolError("changes that are cut short")
        at += size
        return data[at - size : at]

    while at < len(data):
        number, changes, gap_bytes = _COUNTS.unpack(take(_COUNTS.size).data)
        if number >= len(leaves):
            raise ProtocolError("changes to no leaf")
        rank, dtype = len(leaves[number].shape), value_type(leaves[number])
        box = tuple(take(16 * rank).view(SIZE_TYPE).tolist())
        gaps, values = take(gap_bytes), take(changes * dtype.itemsize).view(dtype)
        yield Piece(number, box[:rank], box[rank:], gaps, values)


def locate(piece: Piece, shards: Sequence[Shard]) -> tuple[list[Shard], Ints]:
    """The replicas that a piece is for, and its positions in them. Raises only `ProtocolError`."""
    for shard in shards:
        shape, inside = shard.leaf.shard_shape, tuple(map(operator.sub, piece.corner, shard.corner))
        if all(0 <= at < length for at, length in zip(inside, shape, strict=True)):
            break
    else:
        raise ProtocolError("changes to a shard that is not here")
    try:
        positions = positions_of(piece.gaps, len(piece.values), Box(shape, inside, piece.extents))
        return [each for each in shards if each.tile == shard.tile], positions
    except ValueError as error:
        raise ProtocolError(str(error)) from None


def positions_of(gaps: NDArray[np.uint8], count: int, box: Box) -> Ints:
    """In the box's array."""
    positions = np.empty(count, np.int64)
    _native.decode_gaps(gaps, box, positions)
    return positions
