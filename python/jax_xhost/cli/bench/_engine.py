"""What the transfer engines share. They know no arrays, only registered memory."""

import abc
import importlib
import importlib.util
import os
from types import ModuleType

import jax
import numpy as np
from numpy.typing import NDArray

from jax_xhost.cli.bench import _data
from jax_xhost.cli.bench._cases import DTYPE, Case
from jax_xhost.cli.bench._data import Leaves
from jax_xhost.cli.bench._method import Context, Method

# One row for each stretch of memory: its address and its length.
Runs = NDArray[np.int64]


def import_engine(context: Context, name: str, settings: dict[str, str]) -> ModuleType:
    """Imports it on every process or on none. The engines read `settings` from the environment."""
    problem = None
    if importlib.util.find_spec(name.partition(".")[0]) is None:
        problem = "it is not installed"
    elif jax.default_backend() != "cpu":
        problem = "it is set up for host memory only"
    elif not context.options.engines_may_listen:
        problem = "it listens on every interface here; name it in --methods to allow that"
    else:
        os.environ.update(settings)
        try:
            importlib.import_module(name)
        except ImportError as error:
            problem = f"it does not load: {error}"
    context.require(problem)
    return importlib.import_module(name)


def buffers(leaves: Leaves) -> Runs:
    shards = [shard.data for leaf in leaves for shard in leaf.addressable_shards]
    return np.array([(shard.unsafe_buffer_pointer(), shard.nbytes) for shard in shards], np.int64)


def runs(case: Case, memory: Runs, side: _data.Side) -> Runs:
    """The stretches of `memory` that `case` moves. The two sides' lists pair up row by row."""
    if case.kind == "pages":
        length = case.shapes[0][1] * DTYPE.itemsize
        pages = case.page_indices()[side == "destination"].astype(np.int64)
        starts = memory[0, 0] + pages * length
    elif case.kind == "reshard":
        # Half a row at a time, in the order of the whole array.
        [(rows, columns)] = case.shapes
        length = columns // 2 * DTYPE.itemsize
        shards, offsets = memory[:, 0], np.arange(rows) * length
        starts = shards[:, None] + offsets if side == "source" else offsets[:, None] + shards
    else:
        return memory
    return np.column_stack([starts.ravel(), np.full(starts.size, length)])


class Engine(Method):
    """Moves bytes between the JAX arrays' own buffers, with no call into JAX on the way."""

    def __init__(self, context: Context, case: Case) -> None:
        super().__init__(context, case)
        self._dsts = _data.destinations(case)
        self._sources: Leaves = []

    def load(self, sources: Leaves) -> None:
        self.context.ranks.barrier()
        self.close()
        self._sources = sources  # Keeps the memory alive.
        own = [buffers(sources), buffers(self._dsts)]
        both = self.context.ranks.gather([memory.tolist() for memory in own])
        here, there = (
            (
                runs(self.case, np.array(both[process][0]), "source"),
                runs(self.case, np.array(both[process][1]), "destination"),
            )
            for process in (self.context.me, self.context.peer)
        )
        self.prepare(np.concatenate(own), here, there)

    @abc.abstractmethod
    def prepare(self, memory: Runs, here: tuple[Runs, Runs], there: tuple[Runs, Runs]) -> None:
        """Registers `memory`, given each process's runs to read and to write. `close` undoes it."""

    def received(self) -> Leaves:
        return self._dsts
