"""What the publisher's process 0 knows of the history, and so which leaves travel as changes."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from jax_xhost._publishing._protocol import _messages as m
from jax_xhost._publishing._protocol._bases import Base, Patch


class Finding(NamedTuple):
    """What one process has found of a new leaf, in the tiles that it looks after."""

    share: int  # Of the digest.
    size: int | None  # Of its changes on the wire. None if there was nothing to compare it with.


# By path. They may have been through JSON, which makes a list of each.
Findings: TypeAlias = Mapping[str, Sequence[int | None]]


class _Since(NamedTuple):
    stamp: int  # Of an earlier snapshot.
    size: int  # Of all changes since then. An element that changed twice counts twice.


class _Entry(NamedTuple):
    digest: int
    size: int  # Of the whole leaf.
    # The snapshot itself, and then the earlier ones since which the changes are smaller than that.
    since: tuple[_Since, ...]


class Patches(NamedTuple):
    patches: tuple[Patch, ...] = ()
    saving: int = 0  # Bytes.


@dataclasses.dataclass(frozen=True)
class ChangeLog:
    """Of one snapshot.

    Attributes:
        stamp: It stands for the snapshot, in no other run of a trainer. 0 if there is no history.
    """

    stamp: int = 0
    entries: Mapping[str, _Entry] = dataclasses.field(default_factory=dict)  # By path.

    def followed_by(
        self, stamp: int, contents: m.Contents, findings: Iterable[Findings], history: int
    ) -> "ChangeLog":
        """The log of the next snapshot, from each process's findings."""
        shares: dict[str, int] = {}
        sizes: dict[str, int | None] = {}
        for path, (share, size) in (pair for each in findings for pair in each.items()):
            shares[path], so_far = shares.get(path, 0) + (share or 0), sizes.get(path, 0)
            sizes[path] = None if size is None or so_far is None else so_far + size
        entries = {}
        for leaf in (leaf for leaf in contents.leaves if leaf.path in shares):
            since, size = [_Since(stamp, 0)], sizes[leaf.path]
            if size is not None and (last := self.entries.get(leaf.path)):
                grown = (_Since(each.stamp, each.size + size) for each in last.since[:history])
                since += [each for each in grown if each.size < leaf.size]
            entries[leaf.path] = _Entry(shares[leaf.path] % 2**64, leaf.size, tuple(since))
        return ChangeLog(stamp, entries)

    def versions(self) -> dict[str, int]:
        """By path, of how many versions the processes are to keep the changes."""
        return {path: len(entry.since) - 1 for path, entry in self.entries.items()}

    def patches_for(self, bases: Sequence[Base], selection: m.Selection) -> Patches:
        """For those of a fetch's leaves that are better sent as changes."""
        if not (bases and self.entries) or selection.indices:
            return Patches()
        unused = {path for part in selection.parts for path in part.paths}
        patches, saving = [], 0
        for base in bases:
            found: dict[str, _Entry] = {}
            versions = gain = 0
            for path in base.paths:
                entry = self.entries.get(path) if path in unused else None
                stamps = [each.stamp for each in entry.since] if entry else []
                if entry and base.stamp in stamps:
                    unused.remove(path)
                    # Every leaf's list counts back from this snapshot, so all give one number.
                    found[path], versions = entry, stamps.index(base.stamp)
                    gain += entry.size - entry.since[versions].size
            digests = tuple(entry.digest for entry in found.values())
            if base.tied:
                if len(found) < len(base.paths) or len(set(digests)) > 1:
                    continue
                digests = digests[:1]
            if found:
                patches.append(Patch(dataclasses.replace(base, paths=(*found,)), versions, digests))
                saving += gain
        return Patches(tuple(patches), saving)
