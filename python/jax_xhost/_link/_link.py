"""Transfers between two separate jobs."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Self

from jax.profiler import TraceAnnotation

from jax_xhost._base import _compat
from jax_xhost._link._direction import Direction
from jax_xhost._link._without_template import receive_without_template
from jax_xhost._runtime import _lifecycle
from jax_xhost._runtime._call import DEFAULT_BUDGET, Options
from jax_xhost._runtime._call_transfer import turn_of
from jax_xhost._runtime._session import Session
from jax_xhost._runtime._start import start, start_in_span
from jax_xhost._runtime._transfer import Transfer
from jax_xhost._tree import _trees
from jax_xhost._tree._rows import Axis, Index
from jax_xhost._tree._template import NOT_GIVEN, ShardingChoice


class Link:
    """A connection to another job, from `connect` or `Listener.accept`.

    Either job may send, and every send arrives, in order. Every process of both jobs makes every
    call, whether or not it holds a shard. Neither job needs to know the other's shardings. A link
    is a context manager, and one that is dropped closes once its transfers have ended.
    """

    def __init__(self, session: Session, first_rank: int, peers: range) -> None:
        self._session, self._peers = session, peers
        self._outward = Direction(True, session, first_rank, peers)
        self._inward = Direction(False, session, first_rank, peers)
        if not session.listener:  # A session that works in the background has another owner.
            # The garbage collector may run under any lock, so the closing is left to a worker.
            close = functools.partial(session.close, flush=True)
            weakref.finalize(self, session.workers.submit, close).atexit = False

    @property
    def peer(self) -> str:
        """The address of the other job's process 0, as errors and `stats()` name it."""
        return str(self._session.labels[self._peers[0]])

    @property
    def peer_name(self) -> str:
        """The `name` that the other job gave to `listen` or `connect`."""
        return str(self._session.peer_name)

    @property
    def closed(self) -> bool:
        """Whether this process has closed it, or has called `shutdown()`."""
        return self._session.closed

    def send(
        self,
        arrays: Any,
        *,
        index: Index | None = None,
        axis: Axis = 0,
        convert: Callable[[Any], Any] | None = None,
        budget: float = DEFAULT_BUDGET,
        tag: str | None = None,
        timeout: float | None = None,
    ) -> Transfer:
        """Starts to send arrays to the other job, which calls `receive`.

        Args:
            arrays: An array or a pytree of them. Python and NumPy leaves travel by value.
            index: The entries to send, in the forms of `transfer`'s `src_index`. By default, all.
            axis: The axis of `index`.
            convert: A function that `jax.jit` accepts. Its result is sent in place of `arrays`.
            budget: The most bytes of converted data that wait on one device; above that, the call
                waits for the other job. It also limits staging's host buffers. By default, 256 MiB.
            tag: A send matches the other job's next receive with the same tag.
            timeout: Seconds without progress after which the transfer fails, or `math.inf`.
                Waiting for the other job's call counts. By default it is the configured timeout.

        Returns:
            A `Transfer`, whose result is `None`. Its `wait()` returns when all has arrived.
        """
        options = Options(index, None, axis, False, convert, budget)
        return self._start("send", self._outward, arrays, None, options, tag, timeout)

    def receive(
        self,
        dsts: Any = NOT_GIVEN,
        *,
        sharding: ShardingChoice = None,
        index: Index | None = None,
        axis: Axis = 0,
        accumulate: bool = False,
        budget: float = DEFAULT_BUDGET,
        tag: str | None = None,
        timeout: float | None = None,
    ) -> Transfer:
        """Starts to receive what the other job sends.

        Args:
            dsts: A tree with the sender's leaf paths. Its arrays and `Slot`s are consumed and
                written in place, and a `jax.ShapeDtypeStruct` with a sharding is allocated. Leave
                it out to receive whatever is sent, into new memory.
            sharding: Where that new memory is: a `Sharding`, a `Device`, a `PartitionSpec`, or
                "host" for NumPy arrays. It may also be a function from a leaf's path and
                `ShapeDtypeStruct` to one of those, which is called on another thread. By default
                each process gets each whole array on its first device.
            index: The entries of `dsts` to write, in the forms of `transfer`'s `dst_index`.
            axis: The axis of `index`.
            accumulate: Whether to add to `dsts` instead of overwriting them.
            budget: The most bytes that staging keeps in host buffers. By default, 256 MiB.
            tag: A send matches the other job's next receive with the same tag.
            timeout: Seconds without progress after which the transfer fails, or `math.inf`.
                Waiting for the other job's call counts. By default it is the configured timeout.

        Returns:
            A `Transfer`, whose `result()` gives the received tree.
        """
        options = Options(None, index, axis, accumulate, None, budget)
        if dsts is not NOT_GIVEN and sharding is None:
            return self._start("receive", self._inward, None, dsts, options, tag, timeout)
        self._check_usable("receive")
        return self._held_open_by(
            receive_without_template(self._inward, dsts, sharding, options, tag, timeout)
        )

    def close(self) -> None:
        """Lets sends and matched receives end, cancels the other receives, and disconnects."""
        self._session.close(flush=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._session.close(flush=not isinstance(error, KeyboardInterrupt))

    def __repr__(self) -> str:
        size = f"{len(self._peers)} process{'es' * (len(self._peers) > 1)}"
        return f"<Link to {self.peer}, {size}, {'closed' if self.closed else 'open'}>"

    def _start(
        self,
        name: str,
        scope: Direction,
        arrays: Any,
        dsts: Any,
        options: Options,
        tag: Any,
        timeout: Any,
    ) -> Transfer:
        self._check_usable(name)
        begin = functools.partial(start_in_span, name) if TraceAnnotation.is_enabled() else start
        return self._held_open_by(begin(scope, arrays, dsts, options, tag, timeout))

    def _check_usable(self, name: str) -> None:
        if not _compat.not_tracing():
            raise _trees.refuse_tracing(f"Link.{name}")
        _lifecycle.refuse_if_forked()
        if self._session.closed:
            raise ValueError("this link is closed; connect again")

    def _held_open_by(self, transfer: Transfer) -> Transfer:
        """A link that the user drops stays open until the transfer has ended."""
        turn_of(transfer).loans.add(self, ())
        return transfer
