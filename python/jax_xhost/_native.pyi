from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from jax_xhost._base._settings import Settings

PROTOCOL_VERSION: int

_Failure: TypeAlias = tuple[int, str, int, int, bool]  # code, message, peer, cause, cancelled
_Marks: TypeAlias = tuple[int, int]
_Channels: TypeAlias = Sequence[tuple[int, bool]]  # peer, whether we send
_Ties: TypeAlias = Sequence[tuple[int, int]]
_Ints: TypeAlias = NDArray[np.int64]
_OfLeaf: TypeAlias = Callable[[Any], Any]
# The members of LeafForm in repeat.h.
_LeafForm: TypeAlias = tuple[int, bool, bool, type, _OfLeaf, object, object]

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

class Form:
    def __init__(
        self, structure: object, leaves: Sequence[_LeafForm], unsharded: bool, /
    ) -> None: ...

class Taken:
    @property
    def call(self) -> Any: ...
    def as_they_are(self) -> Any: ...
    def hand_back(self, event: object, /) -> Any: ...

class Loans:
    def __init__(self, owner: int, /) -> None: ...
    def add(self, hold: object, addresses: Sequence[int], /) -> None: ...
    def clear(self) -> None: ...
    @staticmethod
    def lenders(addresses: Sequence[int], /) -> list[int]: ...

class Repeats:
    def __init__(
        self,
        array_type: type,
        flatten: _OfLeaf,
        is_deleted: _OfLeaf,
        shards: _OfLeaf,
        address: _OfLeaf,
        second_handle: _OfLeaf,
        borrow: _OfLeaf,
        wait: _OfLeaf,
        context: Sequence[object],
        judge_context: Callable[[], int],
    ) -> None: ...
    def add(
        self,
        key: object,
        src: Form,
        dst: Form,
        batches: Sequence[tuple[object, Sequence[int]]],
        wide: bool,
        marks: _Marks,
        call: object,
        count_moves: Callable[[list[Any], list[Any], list[int]], None] | None,
        /,
    ) -> None: ...
    def clear(self) -> None: ...
    def find(self, key: object, arrays: Any, dsts: Any, /) -> Taken | None: ...
    def borrow(self, taken: Taken, loans: Loans, gathers: bool, /) -> list[int]: ...
    def claim(self, taken: Taken, waits: bool, /) -> None: ...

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
        /,
    ) -> None: ...
    def supply(
        self, count: int, addresses: Sequence[int], streams: Sequence[tuple[int, int, int]], /
    ) -> None: ...
    def lend(self, peer: int, sources: bool, data: int, emptied: int, /) -> tuple[int, int]: ...
    def bind_taken(
        self,
        timeout: float,
        taken: Taken,
        program: Program,
        selections: _Selections,
        pages: tuple[int, int, int],
        if_peer_side: bytes,
        /,
    ) -> None: ...
    def connect(self, timeout: float, program: Program, /) -> None: ...
    def refuse(self, channels: _Channels, reason: str, /) -> None: ...
    def fail(self, code: int, message: str, /) -> None: ...
    def peer_side(self) -> bytes: ...
    # It gives up after 50 ms at most, so that signal handlers can run.
    def wait(self, stage: int, seconds: float, /) -> bool | _Failure: ...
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
    def check(self, channels: _Channels, tag: bytes, /) -> _Failure | None: ...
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
