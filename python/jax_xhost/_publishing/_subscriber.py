"""The sampler's end: it fetches one whole version at a time, the newest."""

import contextlib
import functools
import itertools
import threading
import time
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.profiler import TraceAnnotation

from jax_xhost._base import _compat, _settings
from jax_xhost._base._errors import PeerError, TransferError, TransferTimeout, reason_of
from jax_xhost._link._consensus import Consensus, deadline_after
from jax_xhost._link._handshake import parse_secret
from jax_xhost._link._names import parse_name
from jax_xhost._publishing._fetch import Fetch, Outcomes
from jax_xhost._publishing._fetch_request import FetchRequest
from jax_xhost._publishing._protocol import _messages as m
from jax_xhost._publishing._subscriber_loop import SubscriberLoop
from jax_xhost._runtime import _lifecycle
from jax_xhost._runtime._call import DEFAULT_BUDGET, parse_budget
from jax_xhost._tree import _trees
from jax_xhost._tree._rows import Axis, Index

_SPECS_POLL_SECONDS = 0.005


class Subscriber:
    """Fetches from the `Publisher` at `address`. Every process of the job makes one, and makes
    the same calls of it. It connects in the background, and again whenever it has to.

    Args:
        address: The publisher's `.address`.
        secret: The publisher's.
        relay: Whether other subscribers may read what it has fetched. It lends a version until it
            holds a newer one, or until those arrays are fetched into, donated or deleted.
        name: What the publisher calls it. By default, process 0's "host:pid".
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
            self._consensus = Consensus(self._loop.channel, "asking")
            self._loop.channel.open()
            self._loop.start()
        except BaseException:
            self.close()
            raise

    def fetch(
        self,
        dsts: Any,
        *,
        at_least: int | None = None,
        index: Index | None = None,
        axis: Axis = 0,
        budget: float = DEFAULT_BUDGET,
        timeout: float | None = None,
    ) -> Fetch:
        """Starts to receive the newest version into `dsts`, which it consumes.

        Args:
            dsts: As for `Link.receive`, with some or all of the published paths.
            at_least: The lowest version that will do. The fetch waits for it, under its timeout.
            index: The published entries along `axis` that `dsts` are to hold. By default, all.
            budget: The most bytes that staging keeps in host buffers for it, at each end.
            timeout: Seconds without progress after which it fails.
        """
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
                request = FetchRequest(dsts, index, axis, parse_budget(budget), self._reclaim)
                lends = self._relays and index is None
                wish = m.Wish(request.selection, at_least, seconds, lends, request.on_gpu)
                return Fetch(loop, self._outcomes, number, request, wish)
            except BaseException as error:
                loop.between_steps(functools.partial(receiver.refuse, number, reason_of(error)))
                raise

    def _reclaim(self, leaves: list[Any]) -> None:
        if self._relays:
            self._loop.between_steps(lambda: self._loop.member.receiver.reclaim(leaves))

    def newest(self) -> int | None:
        """The newest version that this job has heard of. It waits for the job's other processes."""
        self._check_open()
        leader, deadline = self._loop.fetch_leader, deadline_after(_settings.current().timeout)
        version: int | None = self._consensus.decide(
            None, lambda _: leader and leader.newest, deadline
        )
        return version

    def specs(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The newest version's arrays by path. It waits for a first version to be published."""
        self._check_open()
        seconds = _settings.current().timeout
        deadline = deadline_after(seconds)
        rows = self._consensus.decide(
            None, lambda _: self._await_specs(seconds, deadline), deadline
        )
        return {
            path: jax.ShapeDtypeStruct(
                tuple(shape), jax.random.key_dtype(dtype) if is_key else jnp.dtype(dtype)
            )
            for path, shape, dtype, is_key in rows
        }

    def _await_specs(self, seconds: float, deadline: float) -> list[Any]:
        leader = self._loop.fetch_leader
        assert leader
        while (specs := leader.specs) is None:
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
        return [(spec.path, spec.shape, spec.dtype, spec.is_key) for spec in specs]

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
                _lifecycle.closers.remove(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "connected" if self._loop.member.connected else "connecting"
        return f"<Subscriber to {self._loop.address}, {'closed' if self.closed else state}>"
