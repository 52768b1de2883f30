"""Which elements of a snapshot changed in each of the last versions.

Only positions are kept. Values are read from the snapshot when they are sent, so the changes of
several versions are a union, and no error can build up. Each tile of a leaf is looked after by one
of the devices that hold it. A snapshot's history shares its steps with that of the one before.
"""

import collections
import dataclasses
import functools
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import numpy as np

from jax_xhost import _native
from jax_xhost._base import _compat
from jax_xhost._base._cache import Cache
from jax_xhost._base._workers import Workers
from jax_xhost._publishing._changes import _codec, _digest, _programs, _shards
from jax_xhost._publishing._changes._shards import Box, Mask, Shard
from jax_xhost._publishing._protocol._change_log import Finding
from jax_xhost._tree import _placement
from jax_xhost._tree._leaf import Leaf
from jax_xhost._tree._trees import describe

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_leaves: Cache[Leaf] = Cache(4096)  # By the signature of an array.


class Step(NamedTuple):
    """The elements of a tile that one version changed."""

    changes: int
    marks: bytes | Mask  # The gaps between them or, if that is smaller, a mask.

    @classmethod
    def of(cls, mask: Mask, leaf: Leaf) -> "Step":
        changes = _native.count_marks(mask)
        if changes >= mask.nbytes:
            return cls(changes, mask)
        return cls(changes, _native.encode_gaps(mask, Box.whole(leaf.shard_shape))[0])

    @property
    def nbytes(self) -> int:
        return len(self.marks) if isinstance(self.marks, bytes) else self.marks.nbytes

    def size_on_wire(self, leaf: Leaf) -> int:
        """About what it takes to send these changes."""
        gaps = len(self.marks) if isinstance(self.marks, bytes) else self.changes
        return self.changes and _codec.piece_size(leaf, gaps, self.changes)


@dataclasses.dataclass
class LeafHistory:
    leaf: Leaf  # As it was published.
    steps: dict[int, tuple[Step, ...]]  # By the device that looks after a tile. The newest first.

    def shards(self, array: Any) -> list[Shard]:
        """Those of the snapshot's leaf that this process looks after."""
        return [shard for shard in _shards_of(array) if shard.device in self.steps]

    def changed_in(self, shard: Shard, versions: int) -> Mask | None:
        """The elements that any of the last versions changed, or None if there are none."""
        steps = self.steps[shard.device][:versions]
        assert len(steps) == versions
        if not any(step.changes for step in steps):
            return None
        mask = np.zeros(_shards.mask_words(self.leaf), np.uint64)
        for step in steps:
            if isinstance(step.marks, bytes):
                _native.mark_gaps(np.frombuffer(step.marks, np.uint8), mask)
            else:
                mask |= step.marks
        return mask


History: TypeAlias = dict[str, LeafHistory]  # By path.


def size_of(history: History) -> int:
    """In bytes."""
    tiles = (steps for leaf in history.values() for steps in leaf.steps.values())
    return sum({id(step): step.nbytes for steps in tiles for step in steps}.values())


class NewLeaf(NamedTuple):
    path: str
    leaf: Leaf
    array: Any  # The plain one.
    uncommitted: bool  # Each process then has its own, and process 0's is sent.


class _Pair(NamedTuple):
    shard: Shard
    before: Shard | None  # None if the last version has nothing to compare it with.


class _Compared(NamedTuple):
    terms: int
    step: Step | None


class Recorder:
    """Makes the history of a new snapshot, from its leaves and those of the last one.

    Attributes:
        findings: By path, for the job's process 0.
    """

    def __init__(self, last: dict[str, Any], last_history: History, workers: Workers) -> None:
        self.history: History = {}
        self.findings: dict[str, Finding] = {}
        self._last, self._last_history, self._workers = dict(last), last_history, workers

    def look_at(self, leaves: Sequence[NewLeaf]) -> None:
        """Waits for their values. Call it before the last version's leaves are overwritten."""
        pairs = {new.path: self._pairs(new) for new in leaves}
        # Leaves that are tied in both versions are compared once.
        keys = {new.path: (id(new.array), id(self._last.get(new.path))) for new in leaves}
        firsts: dict[Any, str] = {}
        for path, key in keys.items():
            firsts.setdefault((key, *(pair.shard.device for pair in pairs[path])), path)
        unique = [pair for path in firsts.values() for pair in pairs[path]]
        compared = dict(zip(unique, self._compare(unique), strict=True))
        for new in leaves:
            own = pairs[new.path]
            first = firsts[keys[new.path], *(pair.shard.device for pair in own)]
            self._record(new, own, [compared[pair] for pair in pairs[first]])
            self._last.pop(new.path, None)

    def keep(self, versions: dict[str, int]) -> None:
        """Drops all but so many steps of each leaf, as process 0 has decided."""
        for path, leaf in self.history.items():
            count = versions.get(path, 0)  # Process 0's tree may lack the path.
            leaf.steps = {device: steps[:count] for device, steps in leaf.steps.items()}

    def _pairs(self, new: NewLeaf) -> list[_Pair]:
        if new.leaf.empty or (new.uncommitted and jax.process_index()):
            return []
        turn = zlib.crc32(new.path.encode(errors="surrogatepass"))  # Replicas share the work.
        own = []
        for shard in _shards_of(new.array):
            holders = shard.leaf.tiling.holders[shard.tile]
            if shard.device == holders[(turn + shard.tile) % len(holders)]:
                own.append(shard)
        earlier, last = self._last_history.get(new.path), self._last.get(new.path)
        # Its memory may be gone if it was tied to a leaf that has been copied already.
        usable = last is not None and earlier and not last.is_deleted()
        before = {}
        if earlier and usable and earlier.leaf.type_text == new.leaf.type_text:
            before = {shard.device: shard for shard in earlier.shards(last)}
        return [_Pair(shard, _if_same_box(shard, before.get(shard.device))) for shard in own]

    def _compare(self, pairs: list[_Pair]) -> list[_Compared]:
        on_devices = [
            pair
            for pair in pairs
            if not _shards.host_reads(pair.shard.leaf)
            and not (pair.before and _shards.host_reads(pair.before.leaf))
        ]
        sums = _programs.sum_terms([pair.shard for pair in on_devices])
        both = [(shard, before.array) for shard, before in on_devices if before]
        masks = _programs.compare([shard for shard, _ in both], [array for _, array in both])
        terms_of = dict(zip(on_devices, sums, strict=True))
        mask_of = dict(zip((shard for shard, _ in both), masks, strict=True))
        viewers = {
            each: _shards.viewer(each)
            for pair in pairs
            if pair.before and pair not in terms_of
            for each in (pair.shard, pair.before)
        }

        def finish(pair: _Pair) -> _Compared:
            shard, before = pair
            if not before:
                terms = terms_of[pair] if pair in terms_of else _shards.sum_terms([shard])[0]
                return _Compared(_shards.as_integer(terms), None)
            if pair in terms_of:
                terms, mask = _shards.as_integer(terms_of[pair]), _shards.as_mask(mask_of[shard])
            else:
                # No view may outlast this call, or the memory could not be donated.
                new, old = viewers.pop(shard)(), viewers.pop(before)()
                terms, mask = _shards.compare_on_host(shard, new, old)
            return _Compared(terms, Step.of(mask, shard.leaf))

        largest_first = sorted(pairs, key=lambda pair: -_shards.mask_words(pair.shard.leaf))
        results = dict(zip(largest_first, _map(self._workers, finish, largest_first), strict=True))
        return [results[pair] for pair in pairs]

    def _record(self, new: NewLeaf, pairs: list[_Pair], compared: list[_Compared]) -> None:
        if not pairs:
            return
        share, sizes, steps = 0, [], dict[int, tuple[Step, ...]]()
        for (shard, before), (terms, step) in zip(pairs, compared, strict=True):
            share += _digest.share_of(shard, new.leaf, terms)
            steps[shard.device] = ()
            if before and step:
                steps[shard.device] = (step, *self._last_history[new.path].steps[shard.device])
                sizes.append(step.size_on_wire(new.leaf))
        self.history[new.path] = LeafHistory(new.leaf, steps)
        self.findings[new.path] = Finding(share, sum(sizes) if len(sizes) == len(pairs) else None)


def _shards_of(array: Any) -> list[Shard]:
    """Of an array or of PRNG keys."""
    plain = _compat.key_data(array) if _placement.is_key_dtype(array.dtype) else array
    signature = _compat.array_signature(plain)
    leaf = _leaves.get(signature) or _leaves.put(
        signature, describe(plain, "arrays").side.leaves[0]
    )
    return _shards.shards_of(leaf, plain)


def _if_same_box(shard: Shard, before: Shard | None) -> Shard | None:
    if not before or before.leaf is shard.leaf:
        return before
    return before if (before.box, before.array.device) == (shard.box, shard.array.device) else None


def _map(
    workers: Workers, function: Callable[[_Item], _Result], items: list[_Item]
) -> list[_Result]:
    """The caller does its share, and so all of it if the workers have been stopped."""
    waiting, results = collections.deque(enumerate(items)), dict[int, _Result]()

    def work() -> None:
        while True:
            try:
                number, item = waiting.popleft()
            except IndexError:
                return
            results[number] = function(item)

    def help_out(future: Future[None]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                work()
                future.set_result(None)
            except Exception as error:
                future.set_exception(error.with_traceback(None))

    helpers = [Future[None]() for _ in workers.threads]
    try:
        for number in range(len(helpers)):
            workers.submit(functools.partial(help_out, helpers[number]))
        work()
        while helpers:
            if not helpers[-1].cancel():
                helpers[-1].result()
            helpers.pop()
        return [results[number] for number in range(len(items))]
    finally:
        waiting.clear()
        helpers.clear()  # An error's traceback refers to this frame, and so to the error.
