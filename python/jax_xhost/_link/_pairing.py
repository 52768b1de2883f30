"""Pairs a link's calls with the other job's notes.

A call on a link knows only its own side, so it cannot be planned, or given to the core, until the
other job's processes have described theirs. Calls wait here, first in, first out for each tag and
direction, and are launched by whichever thread brings the last missing piece.
"""

import collections
import itertools
import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from jax_xhost import _native
from jax_xhost._base import _abi
from jax_xhost._base._errors import Failure, printable
from jax_xhost._link._notes import CALL, FAILED, REFUSED, Note, Reader, Writer
from jax_xhost._runtime._session import Session
from jax_xhost._runtime._transfer import Transfer

_MAX_UNPAIRED_NOTES = 1 << 20
# How long a waiting caller fetches notes itself, which is faster than another thread's doing so.
_HURRY_SECONDS = 0.005
# With this much left to move, a caller's trips to Python cost more than the thread hop they save.
_UNHURRIED_BYTES = 16 << 20
_CLOSED = "the link was closed"
_causes = itertools.count(1 << 62)  # Clear of the core's.


class Call:
    """Stands in for the core's event until there is one."""

    def __init__(self, note: Note, timeout: float = math.inf, size: int = 0) -> None:
        self.note, self.timeout, self.size = note, timeout, size
        self.number = 0
        self.launch: Callable[[Note, list[_native.Event]], None] | None = None
        self.pairing: Pairing | None = None
        self.since = time.monotonic()
        self.admitted = True
        self.event: _native.Event | None = None
        self.failure: Failure | None = None
        self.settled = threading.Event()

    def wait(self, stage: int, seconds: float, /) -> bool | Failure:
        # A process with no bytes to move would spin on a core that one with bytes may need.
        if seconds and self.size and self.pairing and self.pairing.waiting_calls:
            end = time.monotonic() + seconds
            self.pairing.hurry(lambda: self.wait(stage, 0) is not False or time.monotonic() >= end)
        if not self.settled.is_set():
            if stage == _abi.ENQUEUED:
                while seconds and not self.admitted and not self.settled.wait(0.01):
                    pass
                return self.failure or self.admitted or self.settled.is_set()
            if stage == _abi.RECEIVED and self.note.sends:
                return True
            if not self.settled.wait(None if seconds == math.inf else seconds):
                return False
        return self.failure or self.event is None or self.event.wait(stage, seconds)

    def cancel(self) -> bool:
        withdrawn = self.pairing is not None and self.pairing.withdraw(self)
        return withdrawn or bool(self.event and self.event.cancel())

    def progress(self) -> tuple[int, int]:
        return self.event.progress() if self.event else (0, self.size)

    def expect_hand_back(self, addresses: Sequence[int], /) -> None:
        assert self.event is not None
        self.event.expect_hand_back(addresses)


class _Channel:
    """Exists only while it is not idle."""

    def __init__(self, failure: Failure | None) -> None:
        self.calls: collections.deque[Call] = collections.deque()
        self.notes: dict[int, collections.deque[Note]] = {}
        self.advanced = 0.0
        self.failure = failure  # Of any call that is made from now on.
        self.broken = False  # The failure's turn has come, and the peers have been told.


class Pairing:
    def __init__(self, session: Session, peers: range, names: Sequence[str]) -> None:
        self._session, self._peers, self._names = session, peers, names
        self._lock = threading.RLock()  # Unlike a condition, it is never left locked by Ctrl-C.
        self._wake = threading.Condition(self._lock)
        self._writer = Writer()
        self._readers = {peer: Reader(peers) for peer in peers}
        self._channels: dict[tuple[bool, str], _Channel] = {}
        self.waiting_calls = 0
        self._failed: collections.deque[dict[str, Any]] = collections.deque(maxlen=64)
        self._latest: _native.Event | None = None  # Of the call that was launched last.
        self._unpaired = 0
        self._lost: dict[int, Failure] = {}
        self._next_deadline = math.inf
        self._closed = False
        self._failure: Failure | None = None  # Of every channel.
        self._watchdog = threading.Thread(target=self._watch, name="jax_xhost link", daemon=True)
        self._watchdog.start()

    def check(self, sends: bool, tag: str) -> Failure | None:
        """The error that a new call would meet."""
        with self._lock:
            channel = self._channels.get((sends, tag))
            if failure := channel.failure if channel else self._failure:
                return failure
            for peer, notes in channel.notes.items() if channel and not channel.calls else ():
                if notes[0].kind == FAILED:
                    return self._heard(peer, notes[0])
        native = self._session.native
        return native.check([(p, sends) for p in self._peers], tag) if native.troubled else None

    def is_awaited(self, sends: bool, tag: str) -> bool:
        """Whether a new call would be launched at once."""
        self._session.take_notices()
        with self._lock:
            channel = self._channels.get((sends, tag))
            return bool(channel and not channel.calls and len(channel.notes) == len(self._peers))

    def post(
        self, call: Call, transfer: Transfer | None = None, failure: Failure | None = None
    ) -> None:
        """Takes the call's turn. With a failure, that is to fail the channel for the peers too."""
        with self._lock:
            try:
                if transfer:  # It keeps the memory, so it must be found before the launch.
                    self._session.pending[call.number] = transfer
                self._enqueue(call, failure)
            except BaseException:
                self.interrupt()
                raise
        self._session.take_notices()

    def _enqueue(self, call: Call, failure: Failure | None) -> None:
        key = (call.note.sends, call.note.tag)
        channel = self._channels.setdefault(key, _Channel(self._failure))
        failure = channel.failure or failure
        if failure is None:
            self._tell(call.note)
        call.pairing = self
        self.waiting_calls += 1
        call.admitted = not key[0] or len(channel.calls) < _abi.MAX_UNFINISHED_SENDS
        channel.calls.append(call)
        if failure:
            self._fail_from(channel, call, failure)
        self._advance(key)
        if not call.settled.is_set() and call.since + call.timeout < self._next_deadline:
            self._next_deadline = call.since + call.timeout
            self._wake.notify()

    def interrupt(self) -> None:
        """Fails every channel, after an exception that may have lost a note or a call's turn.

        Calls that the core has taken go on.
        """
        why = "the link was interrupted while it paired calls; close it and connect again"
        with self._lock:
            self._failure = self._failure or (_abi.SYSTEM, why, -1, next(_causes))
            for channel in self._channels.values():
                channel.calls.clear()
                channel.failure = channel.failure or self._failure
            for call in self._pending_calls():
                if not call.settled.is_set():
                    self._settle(call, None if call.event else self._failure)
            self.waiting_calls = 0
            for key in list(self._channels):
                self._advance(key)
            self._wake.notify()  # The watchdog logs the failures.

    def hurry(self, done: Callable[[], bool]) -> None:
        """Drives the I/O while calls need notes: briefly, or while a small latest one moves."""
        until, seen = time.monotonic() + _HURRY_SECONDS, (0, 0)
        while self.waiting_calls and not done() and time.monotonic() < until:
            if self._session.native.await_notice(_HURRY_SECONDS / 10, True):
                self._session.take_notices()
            elif self._latest and seen != (seen := self._latest.progress()):
                moved, total = seen
                if total - moved >= _UNHURRIED_BYTES:
                    return
                until = time.monotonic() + _HURRY_SECONDS

    def on_notice(self, kind: int, peer: int, text: bytes) -> None:
        with self._lock:
            try:
                self._take_notice(kind, peer, text)
            except BaseException:
                self.interrupt()
                raise
        if kind == _abi.CLOSED:
            self._watchdog.join()

    def _take_notice(self, kind: int, peer: int, text: bytes) -> None:
        if kind == _abi.NOTE and peer in self._readers and peer not in self._lost:
            try:
                self._on_note(peer, self._readers[peer].decode(text))
                return
            except ValueError as error:
                why = f"{self._names[peer]} broke the protocol: {printable(str(error))}"
                self._lost[peer] = (_abi.PEER_FAILED, why, peer, next(_causes))
        elif kind == _abi.PEER_LOST and peer in self._readers:
            # The core's own error has the cause that its failed transfers have.
            failure = self._session.native.check([(peer, True)], "\0")
            self._lost.setdefault(peer, failure or (_abi.PEER_FAILED, "lost", peer, 0))
        elif kind == _abi.CLOSED:
            self._closed = True
            self._wake.notify()
            self._cancel(lambda call: True)
            # For a call that another thread has begun, and is yet to post.
            self._failure = (_abi.CANCELLED, _CLOSED, -1, next(_causes))
            for channel in self._channels.values():
                channel.failure = channel.failure or self._failure
        for key in list(self._channels):
            self._advance(key)

    def flush(self) -> None:
        """Cancels the receives that wait here, and waits until the sends have left."""
        with self._lock:
            self._cancel(lambda call: not call.note.sends)
            sends = [call for channel in self._channels.values() for call in channel.calls]
        for call in sends:
            if call.note.kind == CALL:
                call.settled.wait()

    def add_to(self, stats: dict[str, Any]) -> None:
        with self._lock:
            calls = [c for channel in self._channels.values() for c in channel.calls]
            waiting = (call for call in calls if call.note.kind == CALL)
            stats["pending"] += [self._record(c, "waiting for the peer's call") for c in waiting]
            stats["recent"] += self._failed

    def _record(self, call: Call, outcome: str) -> dict[str, Any]:
        return {
            "peer": self._peers[0],
            "direction": "send" if call.note.sends else "receive",
            "tag": printable(call.note.tag) or None,
            "bytes": call.size,
            "moved": 0,
            "seconds": time.monotonic() - call.since,
            "outcome": outcome,
        }

    def _cancel(self, chosen: Callable[[Call], bool]) -> None:
        for channel in list(self._channels.values()):
            for call in list(filter(chosen, channel.calls)):
                self.withdraw(call, _CLOSED)

    def withdraw(self, call: Call, why: str = "the transfer was cancelled") -> bool:
        with self._lock:
            if call.settled.is_set():
                return False
            key = (call.note.sends, call.note.tag)
            self._fail_from(self._channels[key], call, (_abi.CANCELLED, why, -1, next(_causes)))
            self._advance(key)
            return True

    def _tell(self, note: Note) -> None:
        text = self._writer.encode(note)
        for peer in self._peers:
            try:
                self._session.native.send_note(peer, text)
            except (ValueError, RuntimeError):
                if not self._session.flushing:  # Or the closing thread will cancel the call.
                    raise

    def _on_note(self, peer: int, note: Note) -> None:
        key = (not note.sends, note.tag)
        channel = self._channels.setdefault(key, _Channel(self._failure))
        if channel.broken:
            return
        self._unpaired += 1
        if self._unpaired > _MAX_UNPAIRED_NOTES:
            raise ValueError("too many calls that this process has not matched")
        channel.notes.setdefault(peer, collections.deque()).append(note)
        self._advance(key)

    def _settle(self, call: Call, failure: Failure | None = None) -> None:
        call.failure, call.launch = failure, None
        self.waiting_calls -= 1
        if failure:
            self._failed.append(self._record(call, failure[1]))
        call.settled.set()
        # Its report from the core may have come before it had the event to look at.
        if transfer := self._session.pending.get(call.number):
            transfer._refresh(log=False)

    def _fail_from(self, channel: _Channel, first: Call, failure: Failure) -> None:
        """Earlier calls go on."""
        channel.failure = channel.failure or failure
        failed = [channel.calls.pop()]
        while failed[-1] is not first:
            failed.append(channel.calls.pop())
        for call in reversed(failed):
            self._settle(call, failure)

    def _advance(self, key: tuple[bool, str]) -> None:
        channel = self._channels[key]
        while channel.calls and self._pair(channel, channel.calls[0]):
            channel.advanced = time.monotonic()
            if len(channel.calls) >= _abi.MAX_UNFINISHED_SENDS:
                channel.calls[_abi.MAX_UNFINISHED_SENDS - 1].admitted = True
        if channel.failure and not channel.calls and not channel.broken:
            channel.broken = True
            self._unpaired -= sum(map(len, channel.notes.values()))
            channel.notes.clear()
            if not self._closed and not self._session.flushing:
                # One reaches peers that have launched the call, the other those yet to make one.
                sends, tag = key
                self._session.native.refuse(
                    [(p, sends) for p in self._peers], tag, channel.failure[1]
                )
                self._tell(Note(FAILED, sends, tag, reason=channel.failure[1]))
        if not (channel.calls or channel.notes or channel.failure):
            del self._channels[key]

    def _objection(self, channel: _Channel, call: Call) -> Failure | None:
        for peer in self._peers:
            if peer not in channel.notes:
                if peer in self._lost:
                    return self._lost[peer]
            elif (note := channel.notes[peer][0]).kind != call.note.kind:
                if note.kind != CALL:
                    return self._heard(peer, note)
                why = f"a call that {self._names[peer]} made was refused: {call.note.reason}"
                return _abi.PEER_FAILED, why, peer, next(_causes)
        return None

    def _heard(self, peer: int, note: Note) -> Failure:
        what = "gave up" if note.kind == FAILED else "refused"
        why = f"{self._names[peer]} {what} the call: {note.reason}"
        return _abi.PEER_FAILED, why, peer, next(_causes)

    def _pair(self, channel: _Channel, call: Call) -> bool:
        """Launches or fails the channel's oldest call, if it can yet."""
        failure = self._objection(channel, call)
        if failure is None:
            if len(channel.notes) < len(self._peers):
                return False
            notes = [channel.notes[peer].popleft() for peer in self._peers]
            channel.notes = {peer: rest for peer, rest in channel.notes.items() if rest}
            self._unpaired -= len(notes)
            if call.note.kind != REFUSED:
                failure = self._launch(call, notes)
        if failure:
            self._fail_from(channel, call, failure)
        else:
            self._settle(channel.calls.popleft())
        return True

    def _launch(self, call: Call, notes: list[Note]) -> Failure | None:
        assert call.launch is not None
        receipt: list[_native.Event] = []
        try:
            if any(note != notes[0] for note in notes):
                raise ValueError("the other job's processes passed different leaves or options")
            call.launch(notes[0], receipt)
            return None
        except Exception as error:
            if receipt:  # It is a signal handler's, and came too late to stop the call.
                raise
            code, why = _abi.SYSTEM, f"{type(error).__name__}: {error}"
            if isinstance(error, ValueError | TypeError):
                code = _abi.MISMATCH
                why = f"this job and {self._names[self._peers[0]]} disagree: {error}"
            return code, printable(why), self._peers[0], next(_causes)
        finally:
            if receipt:
                self._latest = call.event = receipt[0]

    def _watch(self) -> None:
        while not self._closed:
            with self._lock:
                if not self._closed:
                    self._wake.wait(min(self._next_deadline - time.monotonic(), 3600))
                self._expire()
            self._session.write_log()

    def _expire(self) -> None:
        now = time.monotonic()
        # Calls come and go faster than the watchdog should wake, so it keeps its time.
        if self._next_deadline <= now:
            self._next_deadline = math.inf
        for key, channel in list(self._channels.items()):
            for call in channel.calls:
                deadline = max(call.since, channel.advanced) + call.timeout
                if deadline <= now and self._is_moving(key):
                    channel.advanced = now
                    deadline = now + call.timeout
                if deadline <= now:
                    self._fail_from(channel, call, self._timeout(channel, call))
                    self._advance(key)
                    break
                self._next_deadline = min(self._next_deadline, deadline)

    def _pending_calls(self) -> list[Call]:
        events = [transfer._event for transfer in list(self._session.pending.values())]
        return [event for event in events if isinstance(event, Call)]

    def _is_moving(self, key: tuple[bool, str]) -> bool:
        """Whether an earlier call of the channel is with the core, under its own deadline."""
        return any(c.event and (c.note.sends, c.note.tag) == key for c in self._pending_calls())

    def _timeout(self, channel: _Channel, call: Call) -> Failure:
        def describe(note: Note) -> str:
            tag = f"tag '{printable(note.tag, 200)}'" if note.tag else "no tag"
            return f"{'send' if note.sends else 'receive'} with {tag}"

        peer = next((p for p in self._peers if p not in channel.notes), self._peers[0])
        others = [describe(other.note) for other in self._pending_calls() if other is not call]
        message = (
            f"no progress for {call.timeout:g} s on the {describe(call.note)} (waiting for the "
            f"peer's call, from {self._names[peer]}; 0 of {call.size} bytes moved). Check that "
            f"every process of both jobs makes this call, with the same tag, or raise the timeout. "
            f"Other pending transfers on this link: {', '.join(others[:8]) or 'none'}"
        )
        return _abi.TIMEOUT, message, peer, next(_causes)
