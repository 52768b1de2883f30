"""The versions that one process of a publisher or a relay can send, and the sending of them."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any

from jax_xhost._publishing._protocol import _messages as m
from jax_xhost._publishing._protocol._links import Encoding, Links, Running
from jax_xhost._tree._leaf import name_of

_WITHDRAWN = "its version was overwritten or withdrawn"


@dataclasses.dataclass
class _Snapshot:
    leaves: dict[str, Any] = dataclasses.field(default_factory=dict)  # By path.
    whole: bool = False  # A relay's leaves come part by part.
    computing: list[Any] = dataclasses.field(default_factory=list)  # Arrays not yet seen ready.
    history: Any = None  # If the publisher keeps one.

    def is_ready(self) -> bool:
        """Sending an array that is not would wait for it. Raises the error of a computation."""
        while self.computing and self.computing[-1].is_ready():
            self.computing[-1].block_until_ready()
            self.computing.pop()
        return not self.computing


@dataclasses.dataclass
class _Read:
    order: m.Serve
    sends: list[Running] = dataclasses.field(default_factory=list)  # One for each part so far.
    changes: Encoding | None = None  # Until they have been sent.

    def has_ended(self) -> bool:
        started = len(self.sends) == len(self.order.selection.parts)
        return started and not self.changes and all(send.done() for send in self.sends)


class SnapshotStore:
    """A publisher's snapshots go by their serial numbers, and a relay's by their tickets."""

    def __init__(self, links: Links, outbox: collections.deque[m.Report]) -> None:
        self._links, self._outbox = links, outbox
        self._snapshots: dict[int, _Snapshot] = {}
        self._reads: dict[int, _Read] = {}  # By link, the latest on it.
        self._unsent: dict[int, _Read] = {}  # Those of them with parts that are yet to start.
        self._encoding: dict[int, _Read] = {}  # Those of them that have `changes`.

    def held(self) -> list[int]:
        return list(self._snapshots)

    def leaves(self, key: int) -> dict[str, Any]:
        return self._snapshots[key].leaves

    def history(self, key: int) -> Any:
        return self._snapshots[key].history

    def failed(self) -> list[int]:
        """The snapshots whose computation is known to have failed. It waits for none."""
        found = []
        for key, snapshot in self._snapshots.items():
            try:
                snapshot.is_ready()
            except Exception:
                found.append(key)
        return found

    def put(self, key: int, leaves: dict[str, Any], whole: bool, history: Any = None) -> None:
        """Adds leaves to a snapshot, which it makes if there is none."""
        snapshot = self._snapshots.setdefault(key, _Snapshot())
        snapshot.leaves |= leaves
        snapshot.whole, snapshot.history = whole, history
        snapshot.computing += [leaf for leaf in leaves.values() if hasattr(leaf, "is_ready")]

    def take(self, key: int) -> None:
        """Cuts its readers off, and waits for none. Its memory may then be overwritten."""
        for link, read in list(self._reads.items()):
            if read.order.snapshot == key:
                if not read.has_ended():
                    self._links.break_off(link, _WITHDRAWN)
                self.forget(link)
        self._snapshots.pop(key, None)

    def serve(self, order: m.Serve) -> None:
        if not self._links.get(order.link):
            return
        if order.snapshot in self._snapshots:
            self._reads[order.link] = self._unsent[order.link] = _Read(order)
        else:
            self._links.break_off(order.link, _WITHDRAWN)

    def forget(self, link: int) -> None:
        """The link has been closed."""
        self._reads.pop(link, None)
        self._encoding.pop(link, None)
        self._unsent.pop(link, None)

    @property
    def waits_for_device(self) -> bool:
        """If so, nothing will tell when `step` can go on."""
        return any(self._snapshots[r.order.snapshot].computing for r in self._unsent.values())

    def step(self) -> bool:
        """Starts to send one part, if any can be, and says whether it has.

        While that send starts, another thread may `put` and `take` snapshots.
        """
        for link, read in itertools.chain(self._unsent.items(), self._encoding.items()):
            try:
                if self._end_encoding(read) or (link in self._unsent and self._send_next(read)):
                    return True
            except Exception as error:
                wrong = isinstance(error, ValueError | TypeError | IndexError)
                failure = m.Failure("mismatch" if wrong else "failed", str(error))
                self._outbox.append(m.ServeFailed(link, failure))
                self._unsent.pop(link, None)
                return True
        return False

    def _end_encoding(self, read: _Read) -> bool:
        if not ((changes := read.changes) and changes.done()):
            return False
        self._encoding.pop(read.order.link, None)
        changes.result()
        read.changes = None
        return True

    def _send_next(self, read: _Read) -> bool:
        selection, snapshot = read.order.selection, self._snapshots[read.order.snapshot]
        part = selection.parts[len(read.sends)]
        if not snapshot.is_ready():
            return False
        if missing := next(([path] for path in part.paths if path not in snapshot.leaves), None):
            if not snapshot.whole:
                return False
            raise _not_published(missing[0], snapshot.leaves)
        if link := self._links.get(read.order.link):
            if read.order.patches and not read.sends:
                if snapshot.history is None:
                    raise ValueError("this snapshot has no history")
                patches = read.order.patches
                read.changes = link.send_changes(snapshot.leaves, snapshot.history, patches)
                self._encoding[read.order.link] = read
            leaves = {path: snapshot.leaves[path] for path in part.paths}
            read.sends.append(link.send(leaves, part, selection))
        if not link or len(read.sends) == len(selection.parts):
            self._unsent.pop(read.order.link, None)
        return True


def _not_published(path: str, published: Iterable[str]) -> ValueError:
    """It names a path that differs only in its depth, as those of `nnx.to_pure_dict` do."""
    near = (
        each for each in published if each.startswith(f"{path}/") or path.startswith(f"{each}/")
    )
    hint = next((f", though {name_of(each)} is" for each in near), "")
    return ValueError(
        f"{name_of(path)} of dsts is not published{hint}; subscriber.specs() lists the paths "
        f"that are"
    )
