"""NIXL over UCX: one prepared request for all the runs, posted anew on each trip."""

import contextlib
import os
from typing import Any

import numpy as np

from jax_xhost.cli.bench._cases import Case
from jax_xhost.cli.bench._engine import Engine, Runs, import_engine
from jax_xhost.cli.bench._method import Context

_MEDIA = {"shm": "sm,self", "tcp": "tcp", "auto": "sm,self,tcp"}
_SETTINGS = {
    # UCX carries host memory in segments, of 8 KiB unless told. Larger ones take fewer calls.
    **dict.fromkeys(["UCX_MM_SEG_SIZE", "UCX_TCP_TX_SEG_SIZE", "UCX_TCP_RX_SEG_SIZE"], "256k"),
    # Its InfiniBand module brings a libnl that, beside the system's, crashes the process at exit.
    "UCX_MODULES": "cma",
    # Otherwise it hooks `mmap` and `munmap`, for the other methods too.
    "UCX_MEM_EVENTS": "n",
    "UCX_WARN_UNUSED_ENV_VARS": "n",
    "NIXL_LOG_LEVEL": "ERROR",
}


class Nixl(Engine):
    """The caller polls. NIXL's progress thread would spin through the other methods' turns.

    Over shared memory the receiver reads, and over TCP the sender writes: each is faster there.
    """

    def __init__(self, context: Context, case: Case) -> None:
        transport = context.options.transport
        self._nixl = import_engine(context, "nixl", _SETTINGS | {"UCX_TLS": _MEDIA[transport]})
        super().__init__(context, case)
        self._reads = transport == "shm"
        self._cleanup = contextlib.ExitStack()
        self._notifications = 0

    def prepare(self, memory: Runs, here: tuple[Runs, Runs], there: tuple[Runs, Runs]) -> None:
        context, undo = self.context, self._cleanup.callback
        config = self._nixl.nixl_agent_config(enable_prog_thread=False, backends=[])
        self._agent = agent = self._nixl.nixl_agent(f"process {context.me}", config)
        # With its default of watching for failed peers, UCX does without shared memory.
        agent.create_backend("UCX", {"ucx_error_handling_mode": "none"})
        undo(agent.deregister_memory, agent.register_memory(_descriptors(memory), "DRAM"))
        metadata = context.ranks.gather(agent.get_agent_metadata().hex())[context.peer]
        self._peer = agent.add_remote_agent(bytes.fromhex(metadata))

        local, remote = (here[1], there[0]) if self._reads else (here[0], there[1])
        near = agent.prep_xfer_dlist("NIXL_INIT_AGENT", _descriptors(local), "DRAM")
        undo(near.release)
        far = agent.prep_xfer_dlist(self._peer, _descriptors(remote), "DRAM")
        undo(far.release)
        every = np.arange(len(local), dtype=np.int32)
        operation = "READ" if self._reads else "WRITE"
        self._request = agent.make_prepped_xfer(operation, near, every, far, every, b"moved")
        undo(self._request.release)

    def send(self) -> None:
        if self._reads:
            self._agent.send_notif(self._peer, b"ready")
            self._await_notification()  # The read advances only while this end polls too.
        else:
            self._move()

    def receive(self) -> None:
        self._await_notification()
        if self._reads:
            self._move()

    # Both loops yield, or two processes that share a core would wait for the scheduler's tick.
    def _move(self) -> None:
        state = self._agent.transfer(self._request)
        while state == "PROC":
            if (state := self._agent.check_xfer_state(self._request)) == "PROC":
                os.sched_yield()
        if state != "DONE":
            raise RuntimeError("NIXL's transfer failed")

    def _await_notification(self) -> None:
        while not self._notifications:
            if arrived := self._agent.get_new_notifs():
                self._notifications = sum(map(len, arrived.values()))
            else:
                os.sched_yield()
        self._notifications -= 1

    def close(self) -> None:
        self._cleanup.close()


def _descriptors(runs: Runs) -> Any:
    """Address, length and device, which for host memory is 0."""
    return np.column_stack([runs, np.zeros(len(runs), np.int64)]).astype(np.uint64)
