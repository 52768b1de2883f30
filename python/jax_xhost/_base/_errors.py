"""The errors of transfers that have started."""

from typing import Any

from jax_xhost import _native
from jax_xhost._base import _abi


class TransferError(RuntimeError):
    """A transfer failed. Nothing more is written to its destinations.

    Attributes:
        dsts: The destinations, handed back. Their values may be partly new. It is `None` if
            `result()` had already returned them.
        peer: The other process's index (on a link or in a fetch, an address), if one is to blame.
        cancelled: Whether the cause was `cancel()`, here or at the peer.
    """

    dsts: Any = None
    peer: int | str | None = None
    cancelled: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles without `dsts`, which are large, and which this process may hold no shard of."""
        state = {name: value for name, value in vars(self).items() if name != "dsts"}
        return type(self), self.args, state


class MismatchError(TransferError):
    """The two ends disagree on paths, shapes, dtypes, shardings or options."""


class PeerError(TransferError):
    """The peer died, closed, cancelled, refused or failed."""


class TransferTimeout(TransferError, TimeoutError):
    """Nothing moved for `timeout` seconds."""


_TYPES: dict[int, type[TransferError]] = {
    _abi.MISMATCH: MismatchError,
    _abi.PEER_FAILED: PeerError,
    _abi.TIMEOUT: TransferTimeout,
}


def make_error(
    failure: _native.Failure, peer: int | str | None, dsts: Any, advice: str = ""
) -> TransferError:
    """`advice` is added to the errors that a disagreement between processes can cause."""
    message = failure.message
    if advice and failure.code in (_abi.MISMATCH, _abi.TIMEOUT):
        message += f" {advice}"
    if isinstance(peer, str):
        message += f" [link peer {peer}]"
    error = _TYPES.get(failure.code, TransferError)(message)
    error.peer, error.dsts, error.cancelled = peer, dsts, failure.cancelled
    return error


def printable(text: str, limit: int = 2000) -> str:
    """Text from a user or a peer as one harmless line."""
    if not text.isprintable():
        text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[: limit + 1])
    return text if len(text) <= limit else text[:limit] + "..."


def reason_of(error: BaseException) -> str:
    """What a peer is told of a refused call."""
    return printable(f"{type(error).__name__}: {error}")
