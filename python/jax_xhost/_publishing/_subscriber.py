"""The sampler's end: it fetches one whole version at a time, the newest."""

import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Callable
from typing import Any, Self, TypeAlias, overload

import jax
from jax.profiler import TraceAnnotation

from jax_xhost._base import _compat, _settings
from jax_xhost._base._errors import PeerError, TransferError, TransferTimeout, reason_of
from jax_xhost._link._consensus import Consensus, deadline_after
from jax_xhost._link._handshake import parse_secret
from jax_xhost._link._names import parse_name
from jax_xhost._publishing import _contents
from jax_xhost._publishing._fetch import Fetch, Outcomes
from jax_xhost._publishing._fetch_request import FetchRequest
from jax_xhost._publishing._open_request import OpenRequest
from jax_xhost._publishing._protocol import _messages as m
from jax_xhost._publishing._subscriber_loop import SubscriberLoop
from jax_xhost._runtime import _lifecycle
from jax_xhost._runtime._call import DEFAULT_BUDGET, parse_budget
from jax_xhost._tree import _trees
from jax_xhost._tree._rows import Axis, Index
from jax_xhost._tree._template import NOT_GIVEN, ShardingChoice, Template, check_no_dsts

_SPECS_POLL_SECONDS = 0.005

_Request: TypeAlias = FetchRequest | OpenRequest


class Subscriber:
    """Fetches the newest version from a `Publisher` in another job.

    Every process of the job makes one, and makes every call of it. It connects in the background,
    and again if the publisher restarts. It is a context manager.

    Args:
        address: The publisher's "host:port".
        secret: The secret that the publisher was given.
        relay: Whether other subscribers may read from this one what it has fetched, which takes
            load off the publisher. It offers a version until it holds a newer one, or until those
            arrays are fetched into, donated or deleted.
        name: What the publisher calls it. By default, process 0's "host:pid".

    Attributes:
        closed: Whether this process has closed it.
    """

    def __init__(
        self, address: str, *, secret: str | bytes, relay: bool = False, name: str | None = None
    ) -> None:
        credentials, name = parse_secret(secret, "publisher"), parse_name(name)
        _lifecycle.refuse_if_forked()
        self.closed = False
        self._relays = bool(relay)
        self._numbers = itertools.count()
        self._starting = threading.RLock()  # Held by a call of `fetch`.
        self._loop = SubscriberLoop(address, credentials, name)
        self._outcomes = Outcomes(self._loop)
        try:
            _lifecycle.closers.append(self.close)
            _lifecycle.waits.append(self._outcomes.wait_for_all)
            _lifecycle.listers.append(self._loop.waiting_fetches)
            self._consensus = Consensus(self._loop.channel, "asking")
            self._loop.channel.open()
            self._loop.start()
        except BaseException:
            self.close()
            raise

    def fetch(
        self,
        dsts: Any = NOT_GIVEN,
        *,
        sharding: ShardingChoice = None,
        strict: bool = False,
        at_least: int | None = None,
        index: Index | None = None,
        axis: Axis = 0,
        budget: float = DEFAULT_BUDGET,
        timeout: float | None = None,
    ) -> Fetch:
        """Starts to receive the newest version.

        Args:
            dsts: A tree with some or all of the published paths, which is consumed as by
                `Link.receive`. Leave it out to take the whole version, into new memory. If the
                publisher keeps a history, an array that an earlier fetch returned gets only the
                elements that have changed since.
            sharding: Where that new memory is, as for `Link.receive`.
            strict: Whether a published path that `dsts` lacks is a `MismatchError`.
            at_least: The lowest version that will do. The fetch waits for it, under its timeout.
            index: The published entries that `dsts` is to hold. By default, all.
            axis: The axis of `index`.
            budget: The most bytes that staging keeps in host buffers for it, at each end. By
                default, 256 MiB.
            timeout: Seconds without progress after which it fails, or `math.inf`. Waiting for a
                publisher or a version counts. By default it is the configured timeout.

        Returns:
            A `Fetch`, whose `result()` gives the tree and whose `version` then says which it is.
        """

        def make_request() -> _Request:
            if dsts is not NOT_GIVEN and sharding is None:
                limit, provenance = parse_budget(budget), self._loop.provenance
                return FetchRequest(dsts, index, axis, limit, self._reclaim, provenance)
            check_no_dsts(dsts)
            if index is not None:
                raise TypeError("index says which entries dsts are to hold, so pass dsts too")
            make_dsts = functools.partial(_contents.destinations, Template(sharding))
            return OpenRequest(self._loop, make_dsts, parse_budget(budget))

        lends = self._relays and index is None
        return self._start(make_request, at_least, timeout, lends, bool(strict))

    def _start(
        self,
        make_request: Callable[[], _Request],
        at_least: int | None,
        timeout: float | None,
        lends: bool,
        strict: bool,
    ) -> Fetch:
        if not _compat.not_tracing():
            raise _trees.refuse_tracing("Subscriber.fetch")
        self._check_open()
        loop, receiver = self._loop, self._loop.member.receiver
        with self._starting, TraceAnnotation("jax_xhost.fetch"):
            number = next(self._numbers)  # Even if the call is wrong, so that none is shifted.
            try:
                if at_least is not None:
                    cure = "at_least must be a version, which is an integer"
                    at_least = _settings.parse_integer(at_least, cure)
                seconds = float(_settings.timeout_or_default(timeout))
                if len(receiver.fetches) >= m.MAX_FETCHES:
                    raise ValueError(
                        f"{m.MAX_FETCHES} fetches are running, which is the limit; wait for some"
                    )
                request = make_request()
                wish = m.Wish(
                    request.selection,
                    at_least,
                    seconds,
                    lends,
                    request.on_gpu,
                    strict,
                    request.prefix,
                )
                return Fetch(loop, self._outcomes, number, request, wish)
            except BaseException as error:
                loop.between_steps(functools.partial(receiver.refuse, number, reason_of(error)))
                raise

    def _reclaim(self, leaves: list[Any]) -> None:
        if self._relays:
            self._loop.between_steps(lambda: self._loop.member.receiver.reclaim(leaves))

    def newest(self) -> int | None:
        """Returns the number of the newest version that this job has heard of, or `None`.

        It waits until the job's other processes have asked too, and gives all the same answer.
        """
        self._check_open()
        leader, deadline = self._loop.fetch_leader, deadline_after(_settings.current().timeout)
        version: int | None = self._consensus.decide(
            None, lambda _: leader and leader.newest, deadline
        )
        return version

    @overload
    def specs(self) -> dict[str, jax.ShapeDtypeStruct]: ...
    @overload
    def specs(self, *, host: bool) -> dict[str, jax.ShapeDtypeStruct | type]: ...
    def specs(self, *, host: bool = False) -> dict[str, Any]:
        """Returns a `jax.ShapeDtypeStruct` for each array of the newest version, by path.

        They have no shardings. It waits for a first version to be published.

        Args:
            host: Whether to list the NumPy values too, and each Python value's type.
        """
        self._check_open()
        seconds = _settings.current().timeout
        deadline = deadline_after(seconds)
        rows = self._consensus.decide(
            None, lambda _: self._await_specs(seconds, deadline), deadline
        )
        kinds = ("array", "key", "numpy", "scalar", "python") if host else ("array", "key")
        leaves = (m.LeafSpec(*row) for row in rows)
        return {leaf.path: _contents.spec_of(leaf) for leaf in leaves if leaf.kind in kinds}

    def _await_specs(self, seconds: float, deadline: float) -> list[Any]:
        leader = self._loop.fetch_leader
        assert leader
        while (contents := leader.contents) is None:
            obstacle = leader.obstacle
            if self._loop.ended:
                raise TransferError(f"this subscriber can fetch no more: {self._loop.ended}")
            if obstacle and obstacle.kind != "broken":
                raise PeerError(obstacle.text)
            if time.monotonic() > deadline:
                why = obstacle.text if obstacle else "nothing is published"
                raise TransferTimeout(
                    f"no version came from {leader.source} within {seconds:g} s ({why})"
                )
            time.sleep(_SPECS_POLL_SECONDS)
        return [(x.path, x.kind, x.shape, x.dtype, x.size) for x in contents.leaves]

    def _check_open(self) -> None:
        _lifecycle.refuse_if_forked()
        if self.closed:
            raise ValueError("this subscriber is closed; make another")

    def close(self) -> None:
        """Disconnects. Running fetches fail, and hand their destinations back in their errors."""
        self.closed = True
        if not _lifecycle.is_forked():
            self._outcomes.quiet = True
            self._loop.stop()
            with contextlib.suppress(ValueError):
                _lifecycle.waits.remove(self._outcomes.wait_for_all)
            with contextlib.suppress(ValueError):
                _lifecycle.listers.remove(self._loop.waiting_fetches)
            with contextlib.suppress(ValueError):
                _lifecycle.closers.remove(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "connected" if self._loop.member.connected else "connecting"
        return f"<Subscriber to {self._loop.address}, {'closed' if self.closed else state}>"


def fetch_to_host(
    subscriber: Subscriber, prefix: str, at_least: int | None
) -> tuple[Fetch, OpenRequest]:
    """For `jax-xhost pull`: fetches a dict of the leaves whose paths start with `prefix`."""
    make_dsts = functools.partial(_contents.flat_destinations, prefix)
    request = OpenRequest(subscriber._loop, make_dsts, DEFAULT_BUDGET, prefix)
    return subscriber._start(lambda: request, at_least, None, lends=False, strict=False), request
