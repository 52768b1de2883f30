"""The errors of transfers that have started."""

from typing import Any, TypeAlias

from jax_xhost._base import _abi

# An error as the core gives it: code, message, peer, a cause that related errors share, and
# whether that is a cancellation.
Failure: TypeAlias = tuple[int, str, int, int, bool]


class TransferError(RuntimeError):
    """A transfer failed. Nothing more is written to its destinations.

    Attributes:
        dsts: The destinations, handed back; `None` if `result()` had already returned them.
        peer: The other process's index (on a link, its address), if one is to blame.
        cancelled: Whether the cause was `cancel()`, here or at the peer.
    """

    dsts: Any = None
    peer: int | str | None = None
    cancelled: bool = False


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


def make_error(failure: Failure, peer: int | str | None, dsts: Any) -> TransferError:
    message = f"{failure[1]} [link peer {peer}]" if isinstance(peer, str) else failure[1]
    error = _TYPES.get(failure[0], TransferError)(message)
    error.peer, error.dsts, error.cancelled = peer, dsts, failure[4]
    return error


def printable(text: str, limit: int = 2000) -> str:
    """Text from a user or a peer as one harmless line."""
    if not text.isprintable():
        text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[: limit + 1])
    return text if len(text) <= limit else text[:limit] + "..."


def reason_of(error: BaseException) -> str:
    """What a peer is told of a refused call."""
    return printable(f"{type(error).__name__}: {error}")
