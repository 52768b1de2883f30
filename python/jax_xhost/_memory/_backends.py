"""Which backend serves which call, and what is checked before any of them is asked."""

from typing import Any

from jax_xhost import _native
from jax_xhost._base import _compat, _settings
from jax_xhost._memory import _aliasing, _cpu, _cuda, _staged
from jax_xhost._memory._backend import Backend, Held
from jax_xhost._tree._leaf import Side
from jax_xhost._tree._tiling import Place
from jax_xhost._tree._trees import Tree


def _is_direct(platform: str, wanted: str) -> bool:
    return platform == wanted and _settings.current().staging == "auto"


def takes_nccl(here: Place, encrypted: bool, *sides: Side) -> bool:
    """Whether these sides would. It carries a call if both of its sides do, and never encrypts."""
    on_gpus = all(_is_direct(side.platform, "cuda") for side in sides)
    return on_gpus and not (encrypted and len(set(here.hosts)) > 1)


def choose(nccl: bool, *sides: Side) -> Backend:
    """For those of a call's sides that this process knows."""
    if nccl:
        return _cuda.BACKEND
    direct = all(_is_direct(side.platform, "cpu") for side in sides if side.held or side.host)
    return _cpu.BACKEND if direct else _staged.BACKEND


def blocks(side: Side) -> bool:
    """Whether asking for these sources' addresses waits, with the GIL held, for their values."""
    return side.platform == "cpu"


def find_memory(
    src: Tree | None, sources: list[Any], dst: Tree | None, leaves: list[Any]
) -> tuple[Held | None, Held | None, bool]:
    """The sources, if any is here; the destinations; and whether any two leaves are the same.

    It raises if leaves share memory in a way that is no tie.
    """
    to_read = src.held_shards(sources) if src and src.side.held else []
    to_write = dst.held_shards(leaves) if dst and dst.side.held else []
    read, written = _compat.addresses(to_read), _compat.addresses(to_write)
    src_ties: _aliasing.Ties = ()
    dst_ties: _aliasing.Ties = ()
    if shared := _aliasing.any_shared(read + written, leaves):
        src_ties = _aliasing.source_ties(src, sources) if src else ()
        dst_ties = _aliasing.destination_ties(dst, leaves, src, sources) if dst else ()
    return (
        Held(src, sources, to_read, read, src_ties) if src and to_read else None,
        Held(dst, leaves, to_write, written, dst_ties) if dst else None,
        shared,
    )


def check_not_lent(held: Held) -> None:
    """JAX would refuse to donate such an array halfway through our fences."""
    if not _native.Loans.lenders(held.addresses):
        return
    side = held.tree.side
    for i in side.held:
        array = held.tree.plain(held.leaves, i)
        if array is None or side.leaves[i].empty or _is_direct(side.platform, "cpu"):
            continue
        if _native.Loans.lenders(_compat.memory_of(array)):
            raise ValueError(
                f"{side.name(i)} is still being sent, so it cannot be consumed yet; call wait() on "
                f"that transfer, or synchronize(), first"
            )
