"""The other libraries' ways to move whole arrays from a device to its twin in the peer."""

import abc
import functools
import importlib.util
import itertools
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_xhost.cli._arguments import MIB
from jax_xhost.cli._launcher import reserved_port
from jax_xhost.cli._ranks import Ranks
from jax_xhost.cli.bench import _data
from jax_xhost.cli.bench._cases import DTYPE, Shape
from jax_xhost.cli.bench._data import Leaves
from jax_xhost.cli.bench._method import Context, Unavailable, address_of
from jax_xhost.cli.bench._options import Options

# How JAX's socket transfers split their bytes. Chunks far below its default of 256 MiB let the
# stages of its copy overlap, which about doubles its bandwidth on loopback.
_JAX_CONNECTIONS = 4
_JAX_CHUNK_BYTES = 4 * MIB


def start_with_device_put(host: str) -> Ranks:
    """Starts JAX's backend, with `jax.device_put` between processes turned on."""
    # JAX tells its peers the control address as written, so that port cannot be 0.
    with reserved_port(host) as port:
        jax.config.update("jax_cross_host_transfer_socket_address", address_of(host, port))
        addresses = ",".join([address_of(host)] * _JAX_CONNECTIONS)
        jax.config.update("jax_cross_host_transport_addresses", addresses)
        jax.config.update("jax_cross_host_transfer_transfer_size", _JAX_CHUNK_BYTES)
        ranks = Ranks()
        # Its server starts at first use and announces itself before it listens, and a refused
        # connection is never retried. So the first sender has to be well ahead of its receiver.
        for sender in range(ranks.size - 1):
            first, second = _data.on_device(sender), _data.on_device(sender + 1)
            if ranks.rank == sender:
                jax.device_put(_data.blank([(1,)], first), second)
            ranks.barrier()
            if ranks.rank != sender:  # JAX pairs these calls by counting them in every process.
                _data.ready(jax.device_put(_data.elsewhere([(1,)], first), second))
            ranks.barrier()
    return ranks


class Carrier(abc.ABC):
    """Moves arrays of `shapes` between the two processes' devices number `slot`."""

    def __init__(self, context: Context, shapes: Sequence[Shape], slot: int) -> None:
        self.here = _data.on_device(context.me, slot)
        self.there = _data.on_device(context.peer, slot)

    def wrap(self, leaves: Leaves) -> Leaves:
        """Puts arrays in the form that `send` takes."""
        return leaves

    def unwrap(self, leaves: Leaves) -> Leaves:
        """Takes arrays out of the form that `receive` gives."""
        return leaves

    @abc.abstractmethod
    def send(self, leaves: Leaves) -> None: ...

    @abc.abstractmethod
    def receive(self) -> Leaves: ...


class DevicePut(Carrier):
    """`jax.device_put` to another process's device, one call for all the leaves."""

    def __init__(self, context: Context, shapes: Sequence[Shape], slot: int) -> None:
        super().__init__(context, shapes, slot)
        self._theirs = _data.elsewhere(shapes, self.there)

    def send(self, leaves: Leaves) -> None:
        jax.device_put(leaves, self.there)

    def receive(self) -> Leaves:
        return _data.ready(jax.device_put(self._theirs, self.here))


class _TransferServer:
    """A `jax.experimental.transfer` server, connected to the peer's."""

    def __init__(self, context: Context) -> None:
        from jax.experimental import transfer

        address = address_of(context.host)
        client = jax.local_devices()[0].client
        self.server: Any = transfer.start_transfer_server(
            client,
            address,
            [address] * _JAX_CONNECTIONS,
            transfer_size=_JAX_CHUNK_BYTES,
            use_raw_buffers=True,
        )
        self.connection = self.server.connect(
            context.ranks.gather(self.server.address())[context.peer]
        )
        self.offered = itertools.count()
        self.pulled = itertools.count()


_transfer_server = functools.cache(_TransferServer)


class Pull(Carrier):
    """`jax.experimental.transfer`, which allocates what it receives."""

    def __init__(self, context: Context, shapes: Sequence[Shape], slot: int) -> None:
        super().__init__(context, shapes, slot)
        self._ends = _transfer_server(context)
        self._specs = [jax.ShapeDtypeStruct(shape, DTYPE, sharding=self.here) for shape in shapes]

    def send(self, leaves: Leaves) -> None:
        self._ends.server.await_pull(next(self._ends.offered), leaves)

    def receive(self) -> Leaves:
        return _data.ready(self._ends.connection.pull(next(self._ends.pulled), self._specs))


class PullInto(Pull):
    """The same, with the private method that receives in place."""

    def __init__(self, context: Context, shapes: Sequence[Shape], slot: int) -> None:
        super().__init__(context, shapes, slot)
        if not hasattr(self._ends.connection, "_pull_into_flat"):
            raise Unavailable("this JAX has no TransferConnection._pull_into_flat")
        self._dsts = _data.blank(shapes, self.here)
        self._whole = [slice(None)] * len(shapes)

    def receive(self) -> Leaves:
        uuid = next(self._ends.pulled)
        _data.ready(self._ends.connection._pull_into_flat(uuid, self._dsts, self._whole))
        return self._dsts


class Ppermute(Carrier):
    """One jitted `ppermute` for all the leaves, into donated outputs. On CPU it runs over Gloo."""

    def __init__(self, context: Context, shapes: Sequence[Shape], slot: int) -> None:
        super().__init__(context, shapes, slot)
        devices = [jax.local_devices(process_index=process)[slot] for process in (0, 1)]
        self._both = NamedSharding(Mesh(np.array(devices), ("pair",)), PartitionSpec("pair"))
        self._unread = self.wrap(_data.blank(shapes, self.here))
        # `ppermute` fills the sender's output with zeros, so each direction has its own.
        self._zeros = self.wrap(_data.blank(shapes, self.here))
        self._dsts: Leaves = self.wrap(_data.blank(shapes, self.here))
        programs = [self._compile(source) for source in (0, 1)]
        self._send, self._receive = programs[context.me], programs[context.peer]

    def _compile(self, source: int) -> Any:
        shift: Any = jax.shard_map(
            lambda leaves: jax.lax.ppermute(leaves, "pair", [(source, 1 - source)]),
            mesh=self._both.mesh,
            in_specs=self._both.spec,
            out_specs=self._both.spec,
        )
        into = jax.jit(lambda leaves, outputs: shift(leaves), donate_argnums=1, keep_unused=True)
        return into.lower(self._unread, self._dsts).compile()

    def wrap(self, leaves: Leaves) -> Leaves:
        return [
            jax.make_array_from_single_device_arrays((2 * len(x), *x.shape[1:]), self._both, [x])
            for x in leaves
        ]

    def unwrap(self, leaves: Leaves) -> Leaves:
        return [leaf.addressable_data(0) for leaf in leaves]

    def send(self, leaves: Leaves) -> None:
        # Two collectives in flight may start in either order, so this one has to end first.
        self._zeros = self._send(leaves, self._zeros)
        self._zeros[-1].block_until_ready()

    def receive(self) -> Leaves:
        dsts: Leaves = self._receive(self._unread, self._dsts)
        dsts[-1].block_until_ready()
        self._dsts = dsts
        return dsts


def mpi_problem() -> str | None:
    """Why this process cannot use mpi4jax, if it cannot."""
    if importlib.util.find_spec("mpi4jax") is None:
        return "it is not installed"
    if not os.environ.keys() & {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK"}:
        return "MPI did not start these processes; a local run needs Open MPI's mpirun on PATH"
    return None


def load_mpi(options: Options) -> None:
    """Call before this library probes its transports, which loads the system's libfabric.

    An MPI that brings a newer one under the same name could not load after that.
    """
    if "mpi4jax" in options.methods and mpi_problem() is None:
        importlib.import_module("mpi4py.MPI")


class Mpi4jax(Carrier):
    """One jitted program of `mpi4jax.send` for all the leaves, and one of `recv`, donated."""

    def __init__(self, context: Context, shapes: Sequence[Shape], slot: int) -> None:
        super().__init__(context, shapes, slot)
        context.require(mpi_problem())
        import mpi4jax
        from mpi4py import MPI

        world = MPI.COMM_WORLD
        peer = context.ranks.gather(world.Get_rank())[context.peer]

        def send(leaves: Leaves) -> None:
            for leaf in leaves:
                mpi4jax.send(leaf, peer, comm=world)

        def receive(outputs: Leaves) -> Leaves:
            return [mpi4jax.recv(output, peer, comm=world) for output in outputs]

        self._dsts = _data.blank(shapes, self.here)
        self._send = jax.jit(send)
        self._receive = jax.jit(receive, donate_argnums=0, keep_unused=True)

    def send(self, leaves: Leaves) -> None:
        self._send(leaves)

    def receive(self) -> Leaves:
        self._dsts = self._receive(self._dsts)
        self._dsts[-1].block_until_ready()
        return self._dsts
