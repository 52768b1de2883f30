"""The digest of a tree's leaves. docs/changes.md defines it, and it must never change.

It is a sum with a term for each element, so each shard can be summed where it lies.
"""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jax_xhost import _native
from jax_xhost._base import _compat
from jax_xhost._publishing._changes import _shards
from jax_xhost._publishing._changes._shards import Box, Shard
from jax_xhost._runtime import _lifecycle
from jax_xhost._runtime._raw_bytes import RawChannels
from jax_xhost._runtime._turn import Turn
from jax_xhost._tree import _host, _trees
from jax_xhost._tree._flatten import flatten
from jax_xhost._tree._leaf import Leaf, Side, subset

MODULUS = 2**64


def digest(tree: Any) -> dict[str, int]:
    """Returns 64 bits for each leaf, by path, that depend on its shape, dtype and elements.

    Sharding, layout and platform make no difference, so two jobs can compare their weights by it.
    It guards against accidents, not forgery, and is the same in every release. It waits for the
    arrays' values and, if they span several processes, for each of those to call it too. If
    it raises in only some of them, the others get a `TransferError`, as do their later calls until
    `shutdown()`.

    Args:
        tree: An array or a pytree, which may have Python and NumPy leaves. Callables are left out.
    """
    if not _compat.not_tracing():
        raise _trees.refuse_tracing("digest")
    try:
        return _digest(tree)
    except BaseException as error:
        # The other processes' call must not be paired with this one's next, of other weights.
        holders = sorted(_trees.named_processes(tree))
        if len(holders) > 1 and (here := jax.process_index()) in holders:
            peers = holders[1:] if here == holders[0] else holders[:1]
            channels = [(peer, sends) for peer in peers for sends in (False, True)]
            Turn(_lifecycle.job(), _tag_of(holders)).refuse(channels, error)
        raise


def _digest(tree: Any) -> dict[str, int]:
    described, leaves = flatten(tree, "arrays")
    side = described.side
    _host.make_manifest(described, leaves)  # It refuses host leaves that are no plain data.
    # Each process has an uncommitted array of its own, as it has its own host leaves.
    shared = tuple(sorted(set(described.types) - set(described.uncommitted)))
    holders = sorted(subset(side, shared).processes)
    if holders and jax.process_index() not in holders:
        raise ValueError(
            f"this process holds no shard of the tree; call digest only in the processes that do, "
            f"such as process {holders[0]}"
        )
    shards = {i: _shards.shards_of(side.leaves[i], described.plain(leaves, i)) for i in side.held}
    sums = iter(_shards.sum_terms([shard for each in shards.values() for shard in each]))
    totals = dict.fromkeys(described.types, 0)
    for i, each in shards.items():
        totals[i] = sum(share_of(shard, side.leaves[i], next(sums)) for shard in each)
    if len(holders) > 1:
        added = _added_up([totals[i] for i in shared], holders, subset(side, shared))
        totals.update(zip(shared, added, strict=True))
    return {
        path: _of_total(totals[i], side.leaves[i]) if i in totals else _of_host_leaf(leaves[i])
        for i, path in enumerate(side.paths)
        if described.kinds[i] is not _trees.FUNCTION
    }


def share_of(shard: Shard, leaf: Leaf, terms: Any) -> int:
    """What a shard adds to its leaf's digest, given the sum of its terms."""
    of_type = 0 if shard.tile else _of_type(leaf.dtype, leaf.shape[: leaf.ndim])
    return (of_type + _shards.as_integer(terms)) % MODULUS


@functools.lru_cache(maxsize=4096)
def _of_type(dtype: str, shape: tuple[int, ...]) -> int:
    text = " ".join([dtype, *map(str, shape)])
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])


def _of_total(total: int, leaf: Leaf) -> int:
    """`total` has the shares of all replicas. If those differ, the result is the digest of none."""
    each, uneven = divmod(total, len(leaf.tiling.holders[0]))
    return (each + (_of_type("replicas", (uneven,)) if uneven else 0)) % MODULUS


def _of_host_leaf(value: Any) -> int:
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        array = array.astype(array.dtype.newbyteorder("=")) if not array.dtype.isnative else array
        name, shape, data = str(array.dtype), array.shape, _shards.bytes_of(array)
        count = array.size if _host.is_jax_dtype(array.dtype) else len(data)
    else:
        data = np.frombuffer(_text_of(value), np.uint8)
        name, shape, count = f"python {type(value).__name__}", (), len(data)
    return (_of_type(name, shape) + _native.sum_terms(data, Box.whole((count,)))) % MODULUS


def _text_of(value: bool | int | float | complex | str | bytes) -> bytes:
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    return hex(value).encode() if isinstance(value, int) else np.array(value).tobytes()


def _tag_of(holders: Sequence[int]) -> bytes:
    """No user's tag begins with its first byte."""
    return b"\xffdigest " + hashlib.sha256(repr(holders).encode()).hexdigest()[:16].encode()


def _added_up(own: list[int], holders: Sequence[int], side: Side) -> list[int]:
    """Each number's sum over these processes. The first of them adds."""

    def packed(numbers: list[int]) -> Any:
        return np.array([divmod(number, MODULUS) for number in numbers], np.uint64)

    def unpacked(data: Any) -> list[int]:
        return [high * MODULUS + low for high, low in data.view(np.uint64).reshape(-1, 2).tolist()]

    tag, subject = _tag_of(holders), f"the digests of {len(own)} leaves (tree {side.digest:x})"
    channels, (first, *others) = RawChannels(_lifecycle.job(), tag, subject, counted=False), holders
    size = packed(own).nbytes
    if jax.process_index() != first:
        channels.send(first, packed(own)).wait()
        return unpacked(channels.receive(first, size).wait())
    for receive in [channels.receive(rank, size) for rank in others]:
        own = [ours + theirs for ours, theirs in zip(own, unpacked(receive.wait()), strict=True)]
    for send in [channels.send(rank, packed(own)) for rank in others]:
        send.wait()
    return own
