"""Which backend serves which call."""

from jax_xhost._memory._backend import CallMemory
from jax_xhost._memory._cpu import CpuMemory
from jax_xhost._memory._cuda import CudaMemory
from jax_xhost._memory._device import StagedMemory
from jax_xhost._tree._leaf import Side
from jax_xhost._tree._tiling import Place

_MAX_GATHERED_BYTES = 16 << 10


def takes_nccl(staging: str, here: Place, encrypted: bool, *sides: Side) -> bool:
    """Whether these sides would. It carries a call if both of its sides do, and never encrypts."""
    on_gpus = staging == "auto" and all(side.platform == "cuda" for side in sides)
    return on_gpus and not (encrypted and len(set(here.hosts)) > 1)


def choose(staging: str, nccl: bool, *sides: Side) -> type[CallMemory]:
    """For those of a call's sides that this process knows."""
    if nccl:
        return CudaMemory
    here = [side for side in sides if side.held or side.host]
    direct = all(staging == "auto" and side.platform == "cpu" for side in here)
    return CpuMemory if direct else StagedMemory


def is_cheaper_to_gather(backend: type[CallMemory], src: Side) -> bool:
    """Whether these sources are so small that a copy, if one is needed, costs less than a loan.

    They are then also free at once, so a call that receives into them need not wait for the send.
    """
    return backend is CpuMemory and not src.host and src.local_bytes <= _MAX_GATHERED_BYTES


def blocks(side: Side) -> bool:
    """Whether asking for these sources' addresses waits, with the GIL held, for their values."""
    return side.platform == "cpu"
