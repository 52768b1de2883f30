"""One call of `publish`, in which all of the job's processes agree twice.

First they agree on the version and on whose memory to reuse, so that all launch the same programs.
Then each copies, and they agree on whether all have succeeded. Only then is anything announced.
"""

import contextlib
import time
from collections.abc import Callable
from typing import Any

from jax_xhost._base import _settings
from jax_xhost._base._errors import PeerError, TransferError, reason_of
from jax_xhost._base._workers import Workers
from jax_xhost._link._consensus import Consensus, deadline_after
from jax_xhost._publishing._changes._history import Recorder
from jax_xhost._publishing._protocol import _messages as m
from jax_xhost._publishing._publisher_loop import PublisherLoop
from jax_xhost._publishing._snapshot import Snapshot

_STEPS = 2


class PublishCall:
    def __init__(self, loop: PublisherLoop, serial: int, comparers: Workers | None) -> None:
        """`serial` counts the calls, and so is the same in all processes.

        There are `comparers` if the publisher keeps a history.
        """
        self._loop, self._serial, self._comparers = loop, serial, comparers
        self._recorder: Recorder | None = None
        self._consensus = Consensus(loop.channel, f"publish {serial}")
        self._overwritten = False  # Whether this process has begun to reuse a snapshot's memory.

    def run(self, check: Callable[[], tuple[int, Snapshot]]) -> int:
        """`check` gives the version and the snapshot to take. Returns the version."""
        loop = self._loop
        if loop.ended:
            raise PeerError(f"this publisher can publish no more: {loop.ended}")
        try:
            return self._run(check)
        except BaseException as error:
            # Whatever step it was in, nobody may be left waiting for this process.
            self._consensus.abandon(_STEPS, self._report(error))
            # Unless process 0 has heard from the others, they may have overwritten their share.
            self._abort(self._overwritten or loop.channel.size > 1, reason_of(error))
            raise

    def _run(self, check: Callable[[], tuple[int, Snapshot]]) -> int:
        try:
            version, snapshot = check()
        except Exception:
            with contextlib.suppress(ValueError, TransferError):
                self._decide(None, self._begin)
            raise
        failed = self._loop.between_steps(self._loop.member.store.failed)
        reused, kept, last = self._decide([version, failed], self._begin)

        def end(reports: list[Any]) -> dict[str, int]:
            return self._end(reports, version, snapshot.contents)

        try:
            self._copy(snapshot, reused, tuple(kept), last)
        except BaseException as error:
            with contextlib.suppress(TransferError):
                self._decide(self._report(error), end)
            raise
        versions = self._decide(self._report(None), end)
        if self._recorder:
            self._recorder.keep(versions)
        return version

    def _decide(self, own: Any, act: Callable[[list[Any]], Any]) -> Any:
        return self._consensus.decide(own, act, deadline_after(_settings.current().timeout))

    def _report(self, error: BaseException | None) -> dict[str, Any]:
        return {
            "failure": error and reason_of(error),
            "overwritten": self._overwritten,
            "findings": self._recorder.findings if self._recorder and not error else {},
        }

    def _copy(self, snapshot: Snapshot, reused: int, kept: tuple[int, ...], last: int) -> None:
        loop, store = self._loop, self._loop.member.store

        def find_memory() -> dict[str, Any]:
            # Process 0's last word may still be on its way, and the memory is needed now.
            loop.member.keep(m.Keep(kept, self._serial - 1))
            if self._comparers:
                held = last in store.held()  # Not if there is none, or the publisher has ended.
                arrays, history = (store.leaves(last), store.history(last)) if held else ({}, {})
                self._recorder = Recorder(arrays, history, self._comparers)
            return dict(store.leaves(reused)) if reused in store.held() else {}

        def cut_off_readers() -> None:
            self._overwritten = True
            store.take(reused)

        def put() -> None:
            if loop.ended:
                raise PeerError(f"this publisher can publish no more: {loop.ended}")
            store.put(self._serial, leaves, True, self._recorder and self._recorder.history)

        old = loop.between_steps(find_memory)
        leaves = snapshot.take(old, lambda: loop.between_steps(cut_off_readers), self._recorder)
        loop.between_steps(put)

    # In process 0.

    def _begin(self, proposals: list[Any]) -> tuple[int, tuple[int, ...], int]:
        """Returns the snapshot to reuse, all that the job holds, and the one to compare with.

        Each process whose call is sound proposes a version, and lists its failed snapshots.
        A serial of 0 means no snapshot.
        """
        coordinator = self._loop.coordinator
        assert coordinator
        versions = [each[0] if type(each) is list else None for each in proposals]
        last, lowest = (
            coordinator.version,
            min((v for v in versions if v is not None), default=None),
        )
        if last is not None and lowest is not None and lowest <= last:
            raise ValueError(
                f"version is {lowest}, but {last} has been published; versions must rise"
            )
        if None in versions or len(set(versions)) > 1:
            raise ValueError(
                f"this job's processes passed the versions {versions[:8]} (None where the call was "
                f"wrong), so nothing was published; pass the same one in all"
            )
        reused, kept = self._loop.between_steps(
            lambda: (coordinator.begin_publish(self._serial, time.monotonic()), coordinator.kept)
        )
        # A program that is given the memory of a failed computation fails too.
        spoilt = {serial for _, failed in proposals for serial in failed}
        reused, newest = (0 if each in spoilt else each for each in (reused, coordinator.newest))
        return reused, kept, newest

    def _end(self, reports: list[Any], version: int, contents: m.Contents) -> dict[str, int]:
        coordinator = self._loop.coordinator
        assert coordinator
        for rank, report in enumerate(reports):
            if why := report["failure"]:
                self._abort(any(each["overwritten"] for each in reports), why)
                raise PeerError(f"nothing was published, since process {rank} failed with {why}")
        findings = [report["findings"] for report in reports]
        return self._loop.between_steps(
            lambda: coordinator.commit_publish(version, contents, time.monotonic(), findings)
        )

    def _abort(self, overwritten: bool, why: str) -> None:
        if coordinator := self._loop.coordinator:
            self._loop.between_steps(lambda: coordinator.abort_publish(overwritten, why))
