"""Mooncake's transfer engine over TCP: one batch of writes for all the runs."""

import functools
from types import ModuleType
from typing import Any

from jax_xhost.cli._arguments import MIB
from jax_xhost.cli.bench._cases import Case
from jax_xhost.cli.bench._ceilings import connect
from jax_xhost.cli.bench._engine import Engine, Runs, import_engine
from jax_xhost.cli.bench._method import Context, Unavailable, address_of

_LONGEST_BATCH = 65535  # The most that it can be told to queue.
_SETTINGS = {
    "MC_FORCE_TCP": "1",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_SLICE_SIZE": str(4 * MIB),
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": str(_LONGEST_BATCH),
    "MC_LOG_LEVEL": "ERROR",
}


@functools.cache
def _start(module: ModuleType, host: str) -> Any:
    engine = module.TransferEngine()
    _check(engine.initialize(host, "P2PHANDSHAKE", "tcp", ""), "start")
    return engine


def _check(status: int, action: str) -> None:
    if status != 0:
        raise RuntimeError(f"Mooncake could not {action}: status {status}")


class Mooncake(Engine):
    """A byte on a plain socket announces each arrival, faster than its own notifications do."""

    def __init__(self, context: Context, case: Case) -> None:
        if context.options.transport == "shm":
            raise Unavailable("it has no transport over shared memory, so it runs beside tcp")
        self._engine = _start(import_engine(context, "mooncake.engine", _SETTINGS), context.host)
        super().__init__(context, case)
        address = address_of(context.host, self._engine.get_rpc_port())
        self._peer = context.ranks.gather(address)[context.peer]
        self._registered: list[int] = []

    def prepare(self, memory: Runs, here: tuple[Runs, Runs], there: tuple[Runs, Runs]) -> None:
        addresses, lengths = memory.T.tolist()
        _check(self._engine.batch_register_memory(addresses, lengths), "register memory")
        self._registered = addresses
        self._arrivals = connect(self.context)
        columns = here[0][:, 0], there[1][:, 0], here[0][:, 1]
        self._batches = [
            [column[start : start + _LONGEST_BATCH].tolist() for column in columns]
            for start in range(0, len(here[0]), _LONGEST_BATCH)
        ]

    def send(self) -> None:
        for batch in self._batches:
            _check(self._engine.batch_transfer_sync_write(self._peer, *batch), "write")
        self._arrivals.sendall(b"!")

    def receive(self) -> None:
        if not self._arrivals.recv(1):
            raise ConnectionError("the peer closed the socket beside Mooncake")

    def close(self) -> None:
        if self._registered:
            self._arrivals.close()
            _check(self._engine.batch_unregister_memory(self._registered), "unregister memory")
            self._registered = []
