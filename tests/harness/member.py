"""What a test body sees of its process: its rank, its devices, the others, and the library."""

import dataclasses
import signal

import jax
import numpy as np
import pytest

import jax_xhost
from harness.arrays import place

SECRET = "a secret that both test jobs know"


@dataclasses.dataclass(frozen=True)
class Elsewhere:
    """Stands for an array of the other job, so that one body serves both ends of a link."""

    shape: tuple
    dtype: np.dtype


def _elsewhere(tree):
    return any(isinstance(leaf, Elsewhere) for leaf in jax.tree.leaves(tree))


class Member:
    """One process of a group. Ranks number the processes of all the group's jobs, in order."""

    def __init__(self, rank, jobs, host, connection):
        self.rank = rank
        self.size = sum(jobs)
        self.jobs = jobs
        self.host = host  # this process's own address
        starts = np.cumsum([0, *jobs]).tolist()
        self.job = max(job for job in range(len(jobs)) if starts[job] <= rank)
        self.job_ranks = range(starts[self.job], starts[self.job + 1])
        self.route = None
        self.link = None
        self._connection = connection

    # The other processes, reached through pytest. For the main thread only.

    def _ask(self, *request):
        self._connection.send(request)
        return self._connection.recv()

    def gather(self, value=None):
        """Waits for every rank that is neither killed nor stopped; returns their values by rank."""
        return self._ask("gather", value)

    def barrier(self):
        self.gather()

    def tell(self, name, value=None):
        """Publishes a value until the body ends, without waiting for anyone."""
        self._ask("tell", name, value)

    def hear(self, name):
        """Waits for `tell(name)`, and returns its value."""
        return self._ask("hear", name)

    def kill(self, rank):
        """Sends SIGKILL, and returns once the process is gone."""
        self._ask("signal", rank, signal.SIGKILL)

    def stop(self, rank):
        """Sends SIGSTOP, and returns once the process has stopped."""
        self._ask("signal", rank, signal.SIGSTOP)

    def resume(self, rank):
        self._ask("signal", rank, signal.SIGCONT)

    # Arrays.

    def device(self, rank, index=0):
        """A rank's device, or None if that rank is in another job."""
        if index >= jax.local_device_count():
            pytest.skip(f"needs {index + 1} devices per process")
        if rank not in self.job_ranks:
            return None
        return [d for d in jax.devices() if d.process_index == self.job_ranks.index(rank)][index]

    def sharding(self, devices, spec=(), mesh=None):
        """A NamedSharding, or None if it belongs to another job.

        Each of `devices` is a rank, for its first device, or a (rank, index) pair. `mesh` is the
        shape that they are given; its axes are named "x", "y" and "z".
        """
        devices = [self.device(*d) if isinstance(d, tuple) else self.device(d) for d in devices]
        if None in devices:
            assert not any(devices), "a sharding cannot span two jobs"
            return None
        grid = np.array(devices).reshape(mesh or -1)
        names = ("x", "y", "z")[: grid.ndim]
        return jax.NamedSharding(jax.sharding.Mesh(grid, names), jax.P(*spec))

    def _resolve(self, on):
        if not isinstance(on, int | tuple):
            return on
        device = self.device(*on) if isinstance(on, tuple) else self.device(on)
        return device and jax.sharding.make_single_device_sharding(device)

    def array(self, values, on):
        """A tree of NumPy arrays, placed `on` a rank, a (rank, index) pair or a sharding."""
        if (sharding := self._resolve(on)) is None:
            return jax.tree.map(lambda v: Elsewhere(v.shape, v.dtype), values)
        return jax.tree.map(lambda v: place(v, sharding), values)

    def zeros_like(self, values, on):
        return self.array(jax.tree.map(lambda v: np.zeros(v.shape, v.dtype), values), on)

    def spec(self, values, on):
        """Like `array`, but ShapeDtypeStructs."""
        if (sharding := self._resolve(on)) is None:
            return self.array(values, None)
        return jax.tree.map(
            lambda v: jax.ShapeDtypeStruct(v.shape, v.dtype, sharding=sharding), values
        )

    # The library, by whichever route the test runs on.

    def start(self, arrays, dsts, *, src_index=None, dst_index=None, **options):
        """start_transfer(), or this job's half of it over the link."""
        if self.link is None:
            return jax_xhost.start_transfer(
                arrays, dsts, src_index=src_index, dst_index=dst_index, **options
            )
        if _elsewhere(arrays):
            options = {k: v for k, v in options.items() if k not in ("convert", "budget")}
            return self.link.receive(dsts, index=dst_index, **options)
        assert _elsewhere(dsts), "over a link, one side must be in the other job"
        options.pop("accumulate", None)
        return self.link.send(arrays, index=src_index, **options)

    def transfer(self, arrays, dsts, **options):
        """Starts a transfer, waits until it has ended here, and returns its result."""
        transfer = self.start(arrays, dsts, **options)
        transfer.wait()
        return transfer.result()

    def move(self, values, sender=0, receiver=1, **options):
        """Starts moving a tree of NumPy arrays from one place into zeros at another."""
        return self.start(self.array(values, sender), self.zeros_like(values, receiver), **options)

    def greet(self, first=0, second=1, **options):
        """Makes first contact in both directions, which on GPU waits for both ends."""
        for sender, receiver in [(first, second), (second, first)]:
            self.move(np.zeros(1, np.int32), sender, receiver, **options).wait()

    def open_link(self, job=1):
        """Joins job 0, which listens, to another. Every rank of the group makes this call."""
        if self.job == 0:
            host = f"[{self.host}]" if ":" in self.host else self.host
            with jax_xhost.listen(f"{host}:0", secret=SECRET) as listener:
                self.gather(listener.address)
                self.link = listener.accept()
        else:
            address = self.gather()[0]
            if self.job == job:
                self.link = jax_xhost.connect(address, secret=SECRET)

    def start_afresh(self):
        """What a program does to go on after a TransferError: shutdown(), or a new link."""
        if self.link is None:
            jax_xhost.shutdown()
        else:
            self.barrier()
            self.link.close()
            self.open_link()
