"""Transfers between two separate jobs."""

import math
from typing import Any, Self

import jax
from jax.profiler import TraceAnnotation

from jax_xhost._base import _compat
from jax_xhost._memory._backends import BACKENDS
from jax_xhost._plan._pages import Index, parse_axis, parse_index
from jax_xhost._plan._plan import check_addable
from jax_xhost._runtime import _lifecycle
from jax_xhost._runtime._call import Call, Channels, Options, parse_accumulate
from jax_xhost._runtime._session import Session
from jax_xhost._runtime._start import start
from jax_xhost._runtime._transfer import Transfer
from jax_xhost._tree import _description, _trees
from jax_xhost._tree._flatten import flatten
from jax_xhost._tree._tiling import Ints
from jax_xhost._tree._trees import Tree


class _Direction:
    """The scope in which the caller describes one side, and all of the other job the other."""

    def __init__(self, sends: bool, first_rank: int, peers: range) -> None:
        self._sends, self._first_rank = sends, first_rank
        self._channels = [(peer, sends) for peer in peers]

    def describe(
        self, arrays: Any, dsts: Any, options: Options
    ) -> tuple[Call, list[Any], list[Any]]:
        src_index, dst_index, axis, accumulate = options
        sends, axis, accumulate = self._sends, parse_axis(axis), parse_accumulate(accumulate)
        tree, leaves = flatten(arrays, "arrays") if sends else flatten(dsts, "dsts")
        if accumulate:
            check_addable(tree.side)
        if (index := src_index if sends else dst_index) is not None:
            index = parse_index(index, "index", tree.side, axis, sends or accumulate)
        ours = _description.Description(
            _description.shifted(tree.side, self._first_rank), index, axis, accumulate
        )
        call = Call(
            tree if sends else None,
            None if sends else tree,
            self._channels,
            BACKENDS[tree.side.platform],
            (0, 0),
            sends and index is not None,
            None,
            ours,
            _description.encode(ours),
            _local_bytes(tree, index, axis),
        )
        return (call, leaves, []) if sends else (call, [], leaves)

    def channels(self, arrays: Any, dsts: Any) -> Channels:
        return self._channels

    def voters(self, call: Call) -> frozenset[int]:
        return frozenset(range(jax.process_count()))


class Link:
    """A connection to another job, from `connect` or `Listener.accept`.

    Every process of both jobs makes every call, whether or not it holds a shard. Neither job needs
    to know the other's shardings.
    """

    def __init__(self, session: Session, first_rank: int, peers: range) -> None:
        self._session, self._peers = session, peers
        self._outward = _Direction(True, first_rank, peers)
        self._inward = _Direction(False, first_rank, peers)

    @property
    def peer(self) -> str:
        """The address of the other job's process 0, as errors and `stats()` name it."""
        return str(self._session.labels[self._peers[0]])

    @property
    def closed(self) -> bool:
        """Whether this process has closed it, or has called `shutdown()`."""
        return self._session.closed

    def send(
        self,
        arrays: Any,
        *,
        index: Index | None = None,
        axis: int = 0,
        tag: str | None = None,
        timeout: float | None = None,
    ) -> Transfer:
        """Starts to send the arrays, or their entries at `index`. The transfer's result is None."""
        with TraceAnnotation("jax_xhost.send"):
            return self._start(
                self._outward, arrays, None, (index, None, axis, False), tag, timeout
            )

    def receive(
        self,
        dsts: Any,
        *,
        index: Index | None = None,
        axis: int = 0,
        accumulate: bool = False,
        tag: str | None = None,
        timeout: float | None = None,
    ) -> Transfer:
        """Starts to receive into `dsts`, or into their entries at `index`, and consumes them."""
        with TraceAnnotation("jax_xhost.receive"):
            options = None, index, axis, accumulate
            return self._start(self._inward, None, dsts, options, tag, timeout)

    def close(self) -> None:
        """Lets sends end under their timeouts, cancels unmatched receives, and disconnects."""
        self._session.close(flush=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._session.close(flush=not isinstance(error, KeyboardInterrupt))

    def __repr__(self) -> str:
        size = f"{len(self._peers)} process{'es' * (len(self._peers) > 1)}"
        return f"<Link to {self.peer}, {size}, {'closed' if self.closed else 'open'}>"

    def _start(
        self, scope: _Direction, arrays: Any, dsts: Any, options: Options, tag: Any, timeout: Any
    ) -> Transfer:
        if not _compat.not_tracing():
            raise _trees.refuse_tracing("Link.send" if scope is self._outward else "Link.receive")
        _lifecycle.refuse_if_forked()
        if self._session.closed:
            raise ValueError("this link is closed; connect again")
        return start(self._session, scope, arrays, dsts, options, tag, timeout, None, False)


def _local_bytes(tree: Tree, index: Ints | None, axis: int) -> int:
    """An estimate, for `progress()` before there is a plan."""
    if index is None:
        return tree.side.local_bytes
    return sum(
        math.prod(leaf.shard_shape)
        * len(leaf.devices)
        * leaf.bits
        * len(index)
        // (8 * leaf.shape[axis % leaf.ndim])
        for leaf in tree.side.leaves
        if not leaf.empty
    )
