from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from jax_xhost._base._settings import Settings

PROTOCOL_VERSION: int

_Description = TypeVar("_Description")
_Marks: TypeAlias = tuple[int, int]
_Channels: TypeAlias = Sequence[tuple[int, bool]]  # peer, whether we send
_Ties: TypeAlias = Sequence[tuple[int, int]]
_Ints: TypeAlias = NDArray[np.int64]
_Bytes: TypeAlias = NDArray[np.uint8]
_Mask: TypeAlias = NDArray[np.uint64]  # A bit for each element of an array.
# An array's shape, and the corner and the extents of a box in it.
_Box: TypeAlias = tuple[Sequence[int], Sequence[int], Sequence[int]]
_OfLeaf: TypeAlias = Callable[[Any], Any]
_Selections: TypeAlias = Sequence[tuple[int, _Ints | None, _Ints | None]]

class _Store(Protocol):
    def put(self, key: str, value: str) -> None: ...
    def try_get(self, key: str) -> str | None: ...

class Buffers:
    def __init__(
        self,
        shape: Sequence[int],
        strides: Sequence[int],
        row_major: bool,
        packed: bool,
        mode: int,
        table: bytes,
        /,
    ) -> None: ...

class LeafProgram:
    def __init__(
        self, pieces: _Ints, bits: int, axis: int, src: Buffers, dst: Buffers, /
    ) -> None: ...

class Program:
    def __init__(
        self,
        entries: Sequence[tuple[LeafProgram, int, int, int, int]],
        channels: _Channels,
        description: str,
        cuda: bool,
        /,
    ) -> None: ...

class Failure:
    """An error as the core gives it."""

    def __init__(
        self, code: int, message: str, peer: int = -1, cause: int = 0, cancelled: bool = False
    ) -> None: ...
    @property
    def code(self) -> int: ...
    @property
    def message(self) -> str: ...
    @property
    def peer(self) -> int: ...  # -1 if none is to blame.
    @property
    def cause(self) -> int: ...  # Shared by related errors, such as those of one dead peer.
    @property
    def cancelled(self) -> bool: ...  # Whether that cause is a cancellation.

class Loans:
    def __init__(self, owner: int, /) -> None: ...
    def add(self, hold: object, addresses: Sequence[int], /) -> None: ...
    def clear(self) -> None: ...
    @staticmethod
    def lenders(addresses: Sequence[int], /) -> list[int]: ...

class TreeCache(Generic[_Description]):
    def __init__(
        self,
        array_type: type,
        flatten: _OfLeaf,
        is_deleted: _OfLeaf,
        array_signature: _OfLeaf,
        signature: _OfLeaf,  # Of a leaf that is not of `array_type`.
        is_constant: _OfLeaf,  # Whether such a leaf's signature cannot change.
        describe: Callable[[Any], _Description],
        limit: int,
    ) -> None: ...
    def flatten(self, tree: Any, /) -> tuple[_Description, list[Any]]: ...

class Event:
    def __init__(
        self, session: Session, user_id: int, tag: bytes, caller: FrameType | None, counted: bool, /
    ) -> None: ...
    @property
    def started(self) -> bool: ...
    @property
    def bound(self) -> bool: ...
    @property
    def guessed(self) -> bool: ...
    # Takes a receive's turn with no side, which a later `take_turn` gives.
    def ask(self, timeout: float, channels: _Channels, /) -> None: ...
    def take_turn(
        self,
        timeout: float,
        marks: _Marks,
        channels: _Channels,
        cuda: bool,
        side: bytes,
        size: int,
        /,
    ) -> None: ...
    def bind(
        self,
        timeout: float,
        marks: _Marks,
        program: Program,
        sources: Sequence[int] | None,
        destinations: Sequence[int],
        selections: _Selections,
        pages: tuple[int, int, int],
        src_ties: _Ties,
        dst_ties: _Ties,
        streams: Sequence[tuple[int, int, int]],
        if_peer_side: bytes = b"",
        /,
    ) -> None: ...
    # `before` counts the addresses supplied earlier. A call that repeats one does nothing.
    def supply(
        self, before: int, addresses: Sequence[int], streams: Sequence[tuple[int, int, int]], /
    ) -> None: ...
    def lend(self, peer: int, sources: bool, data: int, emptied: int, /) -> tuple[int, int]: ...
    def connect(self, timeout: float, program: Program, /) -> None: ...
    def refuse(self, channels: _Channels, reason: str, /) -> None: ...
    def fail(self, code: int, message: str, /) -> None: ...
    def peer_side(self) -> bytes: ...
    # It gives up after 50 ms at most, so that signal handlers can run.
    def wait(self, stage: int, seconds: float, /) -> bool | Failure: ...
    def cancel(self) -> bool: ...
    def progress(self) -> tuple[int, int]: ...
    def expect_hand_back(self, addresses: Sequence[int], /) -> None: ...

class Session:
    def __init__(
        self,
        name: str,
        rank: int,
        peer_names: Sequence[str],
        store: _Store | None,
        cuda_ordinals: Sequence[int],
        settings: Settings,
        route_to: str | None,
    ) -> None: ...
    @property
    def troubled(self) -> bool: ...
    # A session with no `peer_names` is open, and these two bring it peers. `join` returns their
    # session, the core's number for the first of them, and this process's card.
    def join(
        self, rank: int, peer_names: Sequence[str], first_guest: int, num_guests: int, /
    ) -> tuple[Session, int, str]: ...
    def introduce(self, cards: Sequence[str], /) -> None: ...
    def check(self, channels: _Channels, tag: bytes, /) -> Failure | None: ...
    def collect(self, into: dict[int, int], /) -> bool: ...
    def next_notice(self) -> tuple[int, int, bytes]: ...
    def send_note(self, peer: int, note: bytes, /) -> None: ...
    def stats(self) -> str: ...
    def idle_stream(self, device: int, /) -> int: ...
    def flush(self, seconds: float, /) -> bool: ...
    def close(self) -> None: ...

class Tls:
    def __init__(self, key: bytes, dialer: bool, /) -> None: ...
    @property
    def ready(self) -> bool: ...
    # Also advances the handshake. Raises ConnectionError on bytes that are not the peer's.
    def decrypt(self, ciphertext: bytes, /) -> bytes: ...
    # What the handshake has to say comes first.
    def encrypt(self, plain: bytes, /) -> bytes: ...

def hand_back_handler() -> object: ...
def own_hosts(interface: str, route_to: str, /) -> list[str]: ...
def probe(settings: Settings, route_to: str | None) -> str: ...

# Of the digest's terms, for a row-major shard that is this box of its leaf.
def sum_terms(shard: _Bytes, box: _Box, /) -> int: ...
def sum_terms_and_compare(shard: _Bytes, box: _Box, before: _Bytes, mask: _Mask, /) -> int: ...

# The gaps between the marked elements of a box, and how many of those there are.
def encode_gaps(mask: _Mask, box: _Box, /) -> tuple[bytes, int]: ...

# Fills in where those elements are in the array. Raises ValueError unless the gaps are sound.
def decode_gaps(gaps: _Bytes, box: _Box, positions: _Ints, /) -> None: ...
def count_marks(mask: _Mask, /) -> int: ...
def mark_gaps(gaps: _Bytes, mask: _Mask, /) -> None: ...
