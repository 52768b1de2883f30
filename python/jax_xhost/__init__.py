"""Send JAX arrays into device buffers that already exist on other hosts."""

import importlib
from typing import TYPE_CHECKING

from jax_xhost import pjrt
from jax_xhost._base._errors import MismatchError, PeerError, TransferError, TransferTimeout
from jax_xhost._link._link import Link
from jax_xhost._link._listener import Listener, connect, listen
from jax_xhost._publishing._changes._digest import digest
from jax_xhost._publishing._fetch import Fetch
from jax_xhost._publishing._publisher import Publisher
from jax_xhost._publishing._subscriber import Subscriber
from jax_xhost._runtime._job import start_transfer, transfer, warm_up
from jax_xhost._runtime._lifecycle import configure, shutdown, stats, synchronize
from jax_xhost._runtime._recycle import recycle, reserve
from jax_xhost._runtime._transfer import Transfer
from jax_xhost._tree._slot import Slot

__all__ = [
    "Fetch",
    "Link",
    "Listener",
    "MismatchError",
    "PeerError",
    "Publisher",
    "Slot",
    "Subscriber",
    "Transfer",
    "TransferError",
    "TransferTimeout",
    "configure",
    "connect",
    "digest",
    "listen",
    "pjrt",
    "recycle",
    "reserve",
    "shutdown",
    "start_transfer",
    "stats",
    "synchronize",
    "transfer",
    "warm_up",
]

if not TYPE_CHECKING:  # Or type checkers would accept any name.

    def __getattr__(name: str) -> object:
        """Imports a module that needs an extra at its first use."""
        if name not in ("prometheus", "tunix"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__name__}.{name}")
