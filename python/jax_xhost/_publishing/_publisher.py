"""The trainer's end: it takes snapshots, and never waits for those who read them."""

import contextlib
import dataclasses
import itertools
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from jax.profiler import TraceAnnotation

from jax_xhost._base import _compat, _settings, _workers
from jax_xhost._base._errors import TransferError
from jax_xhost._base._workers import Workers
from jax_xhost._link._consensus import Consensus, deadline_after
from jax_xhost._link._handshake import parse_secret
from jax_xhost._link._names import parse_name
from jax_xhost._publishing._changes import _history
from jax_xhost._publishing._loop import own_profile
from jax_xhost._publishing._protocol import _messages as m
from jax_xhost._publishing._publish_call import PublishCall
from jax_xhost._publishing._publisher_loop import PublisherLoop
from jax_xhost._publishing._snapshot import Snapshot, UncopiedSnapshot
from jax_xhost._runtime import _lifecycle
from jax_xhost._runtime._call import DEFAULT_BUDGET, parse_budget
from jax_xhost._tree import _trees

_CLOSE_POLL_SECONDS = 0.02
_JOIN_SECONDS = 1
_MAX_HISTORY = 1024  # Every publish does a little work for each version and leaf.


class _AddressAndVersion(NamedTuple):
    address: str
    version: int | None


class SubscriberInfo(_AddressAndVersion):
    """A connected subscriber. It unpacks into its address and its version.

    Attributes:
        address: Where its process 0 has connected from.
        version: The last version that it fetched, or `None`.
        name: The `name` that it was made with.
    """

    name: str = ""

    def __repr__(self) -> str:
        return (
            f"SubscriberInfo(name={self.name!r}, address={self.address!r}, version={self.version})"
        )


class Publisher:
    """Offers the newest version of a tree to any number of `Subscriber`s, and never waits for them.

    Every process of the job makes one, and makes every call of it. It is a context manager.

    Args:
        address: "host:port", on which process 0 listens. Port 0 picks a free one.
        secret: At least 16 random characters, known to the subscribers.
        name: What subscribers call it. By default, process 0's "host:pid".
        history: For how many versions, up to 1,024, to remember which elements changed. A
            subscriber that is at most so far behind then gets only those.

    Attributes:
        address: What subscribers are given, with the real port if 0 was asked for.
        closed: Whether this process has closed it.
    """

    def __init__(
        self, address: str, *, secret: str | bytes, name: str | None = None, history: int = 0
    ) -> None:
        _settings.split_address(address)
        credentials, job_name = parse_secret(secret, "publisher"), parse_name(name)
        history = _parse_history(history)
        _lifecycle.refuse_if_forked()
        self.closed = False
        self._comparers: Workers | None = None  # With a history, they help `publish`.
        self._version: int | None = None
        self._serials = itertools.count(1)
        self._publishing = threading.RLock()  # A signal handler may close in mid-publish.
        self._loop = loop = PublisherLoop()

        def listen(proposals: list[Any]) -> str:
            if len(histories := {each for _, each in proposals}) > 1:
                raise ValueError(
                    f"this job's processes passed the histories {sorted(histories)[:8]}; pass the "
                    f"same one in all"
                )
            profiles = [m.Profile(*profile) for profile, _ in proposals]
            return loop.listen(address, credentials, job_name, profiles, history)

        try:
            _lifecycle.closers.append(self._release)
            loop.channel.open()
            self._comparers = Workers() if history else None
            own = dataclasses.astuple(own_profile(loop.channel.rank)), history
            self.address: str = Consensus(loop.channel, "open").decide(own, listen, _deadline())
            loop.start()
        except BaseException:
            self._release()
            raise

    def publish(
        self,
        params: Any,
        *,
        version: int,
        convert: Callable[[Any], Any] | None = None,
        memory: str = "device",
        budget: float = DEFAULT_BUDGET,
    ) -> None:
        """Copies `params` into a snapshot, which subscribers then fetch as the newest version.

        It waits until this job's other processes have called it too, and for no subscriber. If it
        fails or is interrupted, nothing is announced, and the version's number can be used again.
        With a history it also waits for the values of `params`, to compare them with the last ones.

        Args:
            params: An array or a pytree, which may have Python and NumPy leaves. It may be donated
                as soon as the call returns.
            version: An integer above the last one, and the same in all processes.
            convert: A function that `jax.jit` accepts. Its result is published instead.
            memory: Where snapshots are kept: "device" or "host".
            budget: The most bytes of converted data that wait on one device to be copied. By
                default, 256 MiB.
        """
        if not _compat.not_tracing():
            raise _trees.refuse_tracing("Publisher.publish")
        _lifecycle.refuse_if_forked()

        def check() -> tuple[int, Snapshot]:
            cure = "version must be an integer, such as the step"
            number = _settings.parse_integer(version, cure)
            return number, Snapshot(params, convert, parse_budget(budget), _on_host(memory))

        self._publish(check)

    def _publish(self, check: Callable[[], tuple[int, Snapshot]]) -> None:
        with self._publishing, TraceAnnotation("jax_xhost.publish"):
            if self.closed:
                raise ValueError("this publisher is closed; make another")
            self._version = PublishCall(self._loop, next(self._serials), self._comparers).run(check)

    def subscribers(self) -> list[SubscriberInfo]:
        """Returns each connected subscriber's `name`, `address` and last fetched `version`."""
        found = []
        for entry in list(self._loop.member.roster.values()):
            found.append(info := SubscriberInfo(entry.address, entry.version))
            info.name = entry.name
        return found

    def close(self) -> None:
        """Lets running fetches end, for at most the configured timeout, and frees the snapshots."""
        if _lifecycle.is_forked():
            return
        loop, deadline = self._loop, _deadline()

        def outwait_fetches(_: list[Any]) -> None:
            coordinator = loop.coordinator
            assert coordinator
            loop.between_steps(lambda: coordinator.begin_closing(time.monotonic()))
            while not loop.ended and time.monotonic() < deadline:
                if not loop.between_steps(lambda: coordinator.any_running(time.monotonic())):
                    return
                time.sleep(_CLOSE_POLL_SECONDS)

        try:
            with self._publishing:
                was_closed, self.closed = self.closed, True
            if not was_closed:
                with contextlib.suppress(TransferError):
                    Consensus(loop.channel, "close").decide(None, outwait_fetches, deadline)
        finally:
            self._release()

    def _release(self) -> None:
        self.closed = True
        if not _lifecycle.is_forked():
            self._loop.stop()
            if self._comparers:
                self._comparers.stop()
                _workers.join(self._comparers.threads, _JOIN_SECONDS)
            with contextlib.suppress(ValueError):
                _lifecycle.closers.remove(self._release)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.close() if error is None else self._release()

    def __repr__(self) -> str:
        state = "closed" if self.closed else f"{len(self._loop.member.roster)} subscribed"
        return f"<Publisher on {self.address}, version {self._version}, {state}>"


def publish_uncopied(publisher: Publisher, params: Any, version: int) -> None:
    """For `jax-xhost serve`, which gives its arrays away and so needs their memory only once."""
    publisher._publish(lambda: (version, UncopiedSnapshot(params)))


def history_bytes(publisher: Publisher) -> int:
    """For benchmarks: the memory that the newest snapshot's history takes in this process."""
    store = publisher._loop.member.store
    history = publisher._loop.between_steps(lambda: store.history(max(store.held())))
    return _history.size_of(history or {})


def _parse_history(history: object) -> int:
    cure = f"history must be a number of versions from 0 to {_MAX_HISTORY}, such as 8"
    number = _settings.parse_integer(history, cure)
    if not 0 <= number <= _MAX_HISTORY:
        raise ValueError(f"{cure}, not {number}")
    return number


def _deadline() -> float:
    return deadline_after(_settings.current().timeout)


def _on_host(memory: object) -> bool:
    if (kind := str(memory).strip().lower()) not in ("device", "host"):
        raise ValueError(f"memory is {memory!r}; use 'device' or 'host'")
    return kind == "host"
