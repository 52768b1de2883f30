"""One subscribing process's share of a fetch's changes: it receives, writes and sums them."""

import collections
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from jax_xhost._base import _compat
from jax_xhost._base._errors import PeerError, TransferError, reason_of
from jax_xhost._publishing._changes import _codec, _digest, _pacing, _programs, _shards
from jax_xhost._publishing._changes._shards import Shard
from jax_xhost._publishing._protocol._messages import ProtocolError
from jax_xhost._runtime._raw_bytes import RawChannels, RawTransfer
from jax_xhost._runtime._session import Session
from jax_xhost._tree._flatten import flatten
from jax_xhost._tree._leaf import Leaf
from jax_xhost._tree._tiling import Ints


@dataclasses.dataclass(eq=False)
class _Part:
    members: list[int]  # Its leaves, by their numbers in the tree.
    leaves: list[Leaf]
    channels: RawChannels
    sizes: dict[int, RawTransfer]  # By source, those that have not been read yet.
    pieces: list[RawTransfer] = dataclasses.field(default_factory=list)
    # By leaf, the shards of those that programs are consuming, which must be put together again.
    opened: dict[int, list[Shard]] = dataclasses.field(default_factory=dict)
    # Held while the host writes or reads its leaves, and while one program that consumes them is
    # dispatched. The loop takes it, so nothing is compiled or awaited under it.
    lock: threading.RLock = dataclasses.field(default_factory=threading.RLock)


class _Changes(NamedTuple):
    """Lists with an item for each shard."""

    shards: list[Shard]
    positions: list[Ints]
    values: list[NDArray[Any]]


class Patcher:
    """The loop's calls of `done` keep the bytes coming, and the session's workers do the rest."""

    def __init__(
        self, session: Session, sources: range, dsts: dict[str, Any], wake: Callable[[], None]
    ) -> None:
        """`dsts` have been claimed, and are in the order of the patches."""
        self._session, self._wake = session, wake
        self._tree, self._leaves = flatten(dsts, "dsts")
        number_of = {path: i for i, path in enumerate(self._tree.side.paths)}
        self._order = [number_of[path] for path in dsts]
        self._totals: dict[int, int] = {}  # By leaf, the sum of its local shards' shares.
        self._stopped = False
        self._failure: Callable[[], Exception] | None = None  # Makes the error to raise.
        self._parts = []
        for number, paths in enumerate(_codec.in_parts(dsts)):
            members = [number_of[path] for path in paths]
            channels = _codec.channels_for(session, number)
            sizes = {rank: channels.receive(rank, _codec.SIZE_TYPE.itemsize) for rank in sources}
            leaves = [self._tree.side.leaves[i] for i in members]
            self._parts.append(_Part(members, leaves, channels, sizes))
        self._arriving = self._parts.copy()
        self._unread = [each for part in self._parts for each in part.sizes.values()]
        self._read_bytes = 0  # Of the transfers that are no longer among those.

    def done(self) -> bool:
        try:
            for part in [] if self._failure or self._stopped else self._arriving.copy():
                self._receive(part)
        except Exception as error:
            self._fail(error)
        return bool(self._failure) or len(self._totals) == len(self._order)

    def progress(self) -> tuple[int, int]:
        read, each = self._read_bytes, [transfer.progress() for transfer in self._unread]
        return read + sum(moved for moved, _ in each), read + sum(total for _, total in each)

    def result(self) -> dict[str, Any]:
        """The destinations, which an error has as `dsts`. Unless all went well, it stops first."""
        whole = not self._failure and len(self._totals) == len(self._order)
        self.stop()
        dsts = dict(zip(self._tree.side.paths, self._leaves, strict=True))
        self._leaves = []  # The link keeps this object.
        if whole:
            return dsts
        raise self._error(dsts)

    def totals(self) -> tuple[int, ...]:
        return tuple(self._totals[i] for i in self._order)

    def stop(self) -> None:
        """Afterwards, nothing touches the destinations."""
        self._stopped = True
        for part in self._parts:
            with part.lock:
                self._assemble(part)

    def _error(self, dsts: dict[str, Any]) -> Exception:
        error: Any = self._failure() if self._failure else PeerError("its link has been closed")
        error.dsts = dsts
        return error  # type: ignore[no-any-return]

    def _fail(self, error: Exception) -> None:
        """The error itself is not kept, since its traceback would keep the destinations."""
        known = isinstance(error, TransferError | ProtocolError)
        kind, text = (type(error), str(error)) if known else (RuntimeError, reason_of(error))
        self._failure = self._failure or functools.partial(kind, text)

    def _receive(self, part: _Part) -> None:
        for rank in [rank for rank, size in part.sizes.items() if size.done()]:
            size = int(part.sizes.pop(rank).wait().view(_codec.SIZE_TYPE)[0])
            if size > _codec.size_limit(part.leaves):
                raise ProtocolError("more changes than elements")
            if size:
                part.pieces.append(part.channels.receive(rank, size))
                self._unread = [*self._unread, part.pieces[-1]]
        arrived = [each.wait() for each in part.pieces if each.done()]
        if not part.sizes and len(arrived) == len(part.pieces):
            self._arriving.remove(part)
            self._unread = [each for each in self._unread if each not in part.pieces]
            self._read_bytes += sum(map(len, arrived))
            part.pieces = []
            self._session.workers.submit(functools.partial(next, self._task(part, arrived), None))

    def _task(self, part: _Part, arrived: list[NDArray[np.uint8]]) -> Iterator[float]:
        try:
            yield from self._patch(part, arrived)
        except Exception as error:
            if not self._stopped:  # Otherwise the destinations are the user's again.
                self._fail(error)
        self._wake()

    def _patch(self, part: _Part, arrived: list[NDArray[np.uint8]]) -> Iterator[float]:
        with part.lock:
            if self._stopped:
                return
            shards = [
                _shards.shards_of(leaf, self._tree.plain(self._leaves, i))
                for i, leaf in zip(part.members, part.leaves, strict=True)
            ]
        in_place, by_program = _decode(arrived, part.leaves, shards)
        with part.lock:
            if self._stopped:
                return
            _shards.write_on_host(*in_place)
            consumed = set(by_program.shards)
            for i, each in zip(part.members, shards, strict=True):
                if not consumed.isdisjoint(each):
                    part.opened[i] = each

        terms: dict[Shard, Any] = {}
        every = [shard for each in shards for shard in each]
        on_devices = [shard for shard in every if not _shards.host_reads(shard.leaf)]
        writes = (self._unless_stopped(part, each) for each in _programs.writes(*by_program))
        sums = _programs.sums(on_devices, lambda i, result: terms.update({on_devices[i]: result}))
        yield from _pacing.run(itertools.chain(writes, sums), lambda: self._stopped)
        with part.lock:
            if self._stopped:
                return
            self._assemble(part)
            on_host = [shard for shard in every if shard not in terms]
            terms.update(zip(on_host, _shards.sum_terms(on_host), strict=True))
        for i, leaf, each in zip(part.members, part.leaves, shards, strict=True):
            self._totals[i] = sum(_digest.share_of(shard, leaf, terms[shard]) for shard in each)

    def _unless_stopped(self, part: _Part, launch: _pacing.Launch) -> _pacing.Launch:
        def start() -> Callable[[], bool]:
            with part.lock:
                return (lambda: True) if self._stopped else launch.start()

        return launch._replace(start=start)

    def _assemble(self, part: _Part) -> None:
        for i, shards in part.opened.items():
            self._leaves[i] = self._assembled(i, shards)
        part.opened = {}

    def _assembled(self, i: int, shards: list[Shard]) -> Any:
        """The leaf, after programs have consumed some of its shards."""
        tree, own = self._tree, self._tree.types[i]
        with _compat.plain_context(wide=True):
            plain = jax.make_array_from_single_device_arrays(
                tree.side.leaves[i].shape, own.sharding, [shard.array for shard in shards]
            )
            plain = _compat.relabelled(plain, own.weak_type, own.committed)
            return _compat.wrap_keys(plain, own.dtype) if i in tree.key_dtypes else plain


def _decode(
    arrived: list[NDArray[np.uint8]], leaves: list[Leaf], shards: list[list[Shard]]
) -> tuple[_Changes, _Changes]:
    """Checks all of a part's changes. Returns those that the host writes, and the others."""
    positions, values = collections.defaultdict(list), collections.defaultdict(list)
    for data in arrived:
        for piece in _codec.decode(data, leaves):
            replicas, located = _codec.locate(piece, shards[piece.leaf])
            for shard in replicas:
                positions[shard].append(located)
                values[shard].append(piece.values)
    in_place, by_program = _Changes([], [], []), _Changes([], [], [])
    for shard in positions:
        changes = in_place if _shards.lies_plainly(shard.leaf) else by_program
        changes.shards.append(shard)
        changes.positions.append(np.concatenate(positions[shard]))
        changes.values.append(np.concatenate(values[shard]))
    return in_place, by_program
