"""Carries out one fetch: attempt after attempt, until all of the job's processes have one version.

Each attempt gets every byte from one snapshot, and process 0 judges it once all have reported. So a
result is never a mixture, whatever was overwritten, killed or restarted meanwhile.
"""

import contextlib
import functools
import threading
import time
from typing import Any

import numpy as np

from jax_xhost._base import _abi, _settings
from jax_xhost._base._errors import MismatchError, PeerError, TransferError, TransferTimeout
from jax_xhost._base._settings import logger
from jax_xhost._link import _line
from jax_xhost._link._consensus import GRACE_SECONDS, Cancelled, Interrupted, deadline_after
from jax_xhost._link._line import STALL_SECONDS, Line
from jax_xhost._link._shelf import Key, give_up
from jax_xhost._link._subscription import Subscription
from jax_xhost._link._wanted import Wanted
from jax_xhost._runtime._call_transfer import takes_nccl, turn_of
from jax_xhost._runtime._transfer import Transfer

_BY_ONE_OF_US = "a process of this job cancelled the fetch"
_BEAT = 0.2  # Seconds between looks at progress, and at whether any process has cancelled.
# How an attempt ended in one process, from the worst to the best.
_CANCELLED, _FAILED, _MISMATCH, _TIMEOUT, _BROKEN, _OVERWRITTEN, _WHOLE = range(7)


class Attempts:
    def __init__(
        self,
        home: Subscription,
        number: int,
        wanted: Wanted,
        at_least: int | None,
        budget: float,
        timeout: float,
    ) -> None:
        self._home, self._number, self._wanted = home, number, wanted
        self._at_least, self._timeout = at_least, timeout
        self._budget = budget / len(wanted.parts)
        self._consensus = home.crew.consensus(f"fetch {number}")
        self._count, self._best = 0, 0  # Attempts so far, and the most bytes that one has moved.
        self._deadline = deadline_after(timeout)
        self._asked: tuple[Line, int] | None = None  # On which line, and in which attempt.
        self._changed = threading.Condition()  # Guards what follows.
        self.lends = home.relay is not None and not wanted.indexed
        self.transfers: list[Transfer] = []
        self._receiving = self._touched = self._stopping = self._cancelled = False

    def run(self) -> int:
        """Returns the version."""
        version = None
        try:
            while version is None:
                self._count += 1
                grant = None
                while grant is None:
                    grant = self._decide(self._cancelled, self._await_grant)
                version = self._attempt(*grant)
            return version
        finally:
            if self._asked:
                with self._home.changed:
                    del self._home.grants[self._number]
                self._asked[0].tell("ended", self._number, version, everyone=True)

    def cancel(self) -> bool:
        """Whether nothing has been written, and nothing will be."""
        with self._changed:
            if self._touched or any(transfer.progress()[0] for transfer in self.transfers):
                return False
            self._stopping = True
            self._abort()
            self._changed.wait_for(lambda: not self._receiving)
            # If bytes came just now, the attempt counts as overwritten, and the fetch goes on.
            self._stopping, self._cancelled = False, not self._touched
            return self._cancelled

    def _abort(self) -> None:
        for transfer in self.transfers:
            turn_of(transfer).event.fail(_abi.CANCELLED, "the fetch was cancelled or starts again")

    def _decide(self, own: Any, act: Any) -> Any:
        return self._consensus.decide(own, act, deadline_after(self._timeout))

    def _await_grant(self, cancelled: list[bool]) -> list[Any] | None:
        home = self._home
        if any(cancelled):
            raise Cancelled(f"process {cancelled.index(True)} of this job cancelled the fetch")
        with home.changed:
            line, generation = home.live_line(), home.generation
        asks = line, self._count
        if line and asks != self._asked:
            self._asked, home.grants[self._number] = (line, self._count), (line, self._count, None)
            relay = home.relay_address if self.lends else None
            line.tell(
                "ask",
                self._number,
                self._count,
                self._at_least,
                self._wanted.paths,
                relay,
                self._timeout,
            )
        with home.changed:
            if not line:
                home.changed.wait_for(lambda: home.generation > generation, _BEAT)
            else:
                home.changed.wait_for(lambda: home.grants[self._number][2] or line.ended, _BEAT)
                if grant := home.grants[self._number][2]:
                    return [generation, *grant]
        if time.monotonic() > self._deadline:
            wish = "a version" if self._at_least is None else f"version {self._at_least} or later"
            why = f"its newest is {home.newest}" if line else home.obstacle
            raise self._timed_out(f"it has not published {wish} ({why})")
        return None

    def _timed_out(self, why: str) -> TransferTimeout:
        return TransferTimeout(
            f"no progress for {self._timeout:g} s on a fetch from {self._home.address}: {why}. "
            f"Check that a Publisher runs there, or raise the timeout"
        )

    def _attempt(
        self, generation: int, version: int, relay: str | None, key: list[Any], ticket: int
    ) -> int | None:
        home, own, line = self._home, (key[0], ticket), None
        with contextlib.ExitStack() as stack:
            try:
                line = stack.enter_context(self._join(relay)) if relay else self._line(generation)
                patience = min(STALL_SECONDS, self._timeout / 2) if relay else self._timeout
                outcome = self._receive(line, key, own, patience)
            except (Interrupted, OSError, PeerError) as error:
                outcome = _BROKEN, str(error), 0
            whole = False
            try:
                judge = functools.partial(self._judge, None if relay else line, bool(relay))
                whole = self._decide(outcome, judge)
            finally:
                if not whole and home.relay:
                    home.relay.shelf.take(own)
        return version if whole else None

    def _line(self, generation: int) -> Line:
        home = self._home
        with home.changed:
            home.changed.wait_for(
                lambda: home.generation >= generation or home.crew.ended, GRACE_SECONDS
            )
            if home.generation != generation or not home.line:
                raise ConnectionError("the publisher has gone")
            return home.line

    def _join(self, address: str) -> contextlib.closing[Line]:
        def dial() -> Any:
            return _line.dial(*_settings.split_address(address), self._home.key, STALL_SECONDS)

        consensus = self._home.crew.consensus(f"fetch {self._number} relay {self._count}")
        try:
            line = Line(consensus, False, dial, deadline_after(STALL_SECONDS), lambda *_: None)
        except ValueError as error:
            raise Interrupted(str(error)) from None
        line.listen()
        return contextlib.closing(line)

    def _receive(
        self, line: Line, key: list[Any], own: Key, patience: float
    ) -> tuple[int, str, int]:
        """How it ended here, why, and how many bytes came. Nothing is written after it returns."""
        wanted, tag = self._wanted, f"fetch {self._number}.{self._count}"
        shelf, errors = self._home.relay and self._home.relay.shelf, list[Exception]()
        if self._home.crew.leads:  # Even if it has cancelled: the others hear that from the source.
            line.tell("read", tag, key, wanted.parts, self._budget, patience, everyone=True)
        with self._changed:
            if self._cancelled:
                give_up(line.link, tag, False, _abi.CANCELLED, _BY_ONE_OF_US)
                return _CANCELLED, _BY_ONE_OF_US, 0
            self._receiving, self.transfers = True, []
            if shelf and self.lends:
                shelf.open(own)
        try:
            for part in range(len(wanted.parts)):
                try:
                    transfer = line.link.receive(
                        wanted.slots(part), budget=self._budget, tag=tag, timeout=patience
                    )
                except Exception as error:
                    wanted.put_back(part, getattr(error, "dsts", None))
                    errors.append(PeerError(str(error)) if line.link.closed else error)
                    break
                with self._changed:
                    self.transfers.append(transfer)
                    if self._stopping:
                        self._abort()
            self._follow(own, errors)
        finally:
            moved = sum(transfer.progress()[0] for transfer in self.transfers)
            # NCCL may have written more than it has reported.
            unsure = any(turn_of(t).event.bound and takes_nccl(t) for t in self.transfers)
            with self._changed:
                self._touched |= bool(moved or unsure or not errors)
                self._receiving = False
                self._changed.notify_all()
        outcomes = ((_kind(error, line), str(error), moved) for error in errors)
        return min(outcomes, key=lambda outcome: outcome[0], default=(_WHOLE, "", moved))

    def _follow(self, own: Key, errors: list[Exception]) -> None:
        home, reported, failed, at = self._home, 0, 0, time.monotonic()
        for part, transfer in enumerate(self.transfers):
            ended = False
            while not ended:
                if errors or home.crew.ended:
                    self._abort()
                ended = turn_of(transfer).wait(_abi.ENDED, _BEAT) is not False
                if time.monotonic() - at >= _BEAT and (line := home.line):
                    moved, at = sum(each.progress()[0] for each in self.transfers), time.monotonic()
                    if moved > reported:
                        line.tell("moving", self._number)
                    reported = moved
            try:
                leaves = transfer.result()
            except Exception as error:
                self._wanted.put_back(part, getattr(error, "dsts", None))
                errors.insert(failed, error)  # Ahead of that of a part which never started.
                failed += 1
                continue
            self._wanted.put_back(part, leaves)
            if home.relay and not errors:
                lent = {p: x.copy() if isinstance(x, np.ndarray) else x for p, x in leaves.items()}
                home.relay.shelf.put(own, lent, whole=part == len(self._wanted.parts) - 1)

    def _judge(self, line: Line | None, relayed: bool, outcomes: list[Any]) -> bool:
        kind, why, _ = min(map(tuple, outcomes))
        moved = sum(outcome[2] for outcome in outcomes)
        if kind == _WHOLE:
            return True
        if kind == _CANCELLED:
            raise Cancelled(why)
        if kind == _FAILED or (not relayed and kind in (_MISMATCH, _TIMEOUT)):
            if kind == _TIMEOUT and line:
                line.close()  # Its host may be gone without a word.
            raise {_FAILED: TransferError, _MISMATCH: MismatchError, _TIMEOUT: TransferTimeout}[
                kind
            ](why)
        logger.debug("a fetch from %s starts again: %s", self._home.address, why)
        if line and kind == _BROKEN:
            line.close()
        if moved > (0 if kind == _OVERWRITTEN else self._best):
            self._deadline, self._best = deadline_after(self._timeout), max(moved, self._best)
        elif time.monotonic() > self._deadline:
            raise self._timed_out(why)
        elif not relayed:
            time.sleep(min(0.001 * self._count, _BEAT))
        return False


def _kind(error: Exception, line: Line) -> int:
    if isinstance(error, MismatchError | TransferTimeout):
        return _MISMATCH if isinstance(error, MismatchError) else _TIMEOUT
    if line.link.closed:
        return _BROKEN
    if getattr(error, "cancelled", False):
        return _OVERWRITTEN
    return _BROKEN if isinstance(error, PeerError) else _FAILED
