"""`jax-xhost doctor`."""

import argparse
import os
import sys
from typing import Any

import jax

import jax_xhost
from jax_xhost._base import _settings
from jax_xhost.cli import _gpus, _machine
from jax_xhost.cli._arguments import KIB, MIB, add_platform
from jax_xhost.cli._launcher import QUEUES, QUEUES_VARIABLE, Job, function
from jax_xhost.cli._ranks import Ranks
from jax_xhost.cli.bench import _data
from jax_xhost.cli.bench._cases import Case

SUMMARY = "show versions, transports and the way of each kind of array, then test two processes"

_SELF_TEST_SECONDS = 120


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_platform(parser)


def main(args: argparse.Namespace) -> int:
    for name, value in _machine.describe().items():
        _show(name, value)
    variables = [
        f"{name}={value}"
        for name, value in sorted(os.environ.items())
        if name.startswith("JAX_XHOST_") and "SECRET" not in name
    ]
    _show("settings", " ".join(variables) or "the defaults")
    found = _machine.check_settings()
    _show("library", f"wire protocol {found['protocol']}, extension ABI {found['abi']}")
    _show("interface", f"{found['interface']} ({found['address']})")
    transports: dict[str, Any] = found["transports"]
    gpus = _gpus.inspect() if args.platform == "cuda" else None
    if gpus:
        _show("gpus", ", ".join(gpus.names) or f"none: {gpus.obstacle}")
        # Only a process that has started JAX's GPU backend can tell which NCCL a job would get.
        transports["nccl"] = gpus.nccl or transports["nccl"]
    for name, state in transports.items():
        _show(name, f"{'available' if state['available'] else 'unavailable'}: {state['reason']}")
    _show("queues", _queues())
    _show("gpu pool", _pool())
    settings = _settings.current()
    for kind, way in _ways(settings, transports["nccl"]["available"]).items():
        _show("arrays", f"{kind}: {way}")

    if gpus is None:
        tested = [name for name in ("shm", "tcp") if transports[name]["available"]]
        if transports["rdma"]["available"] and not settings.encrypt:  # It cannot be encrypted.
            tested.append("rdma")
    else:
        tested = ["staged"] if settings.staging == "always" else ["nccl", "staged"]
    if not tested:
        _show("self-test", "FAILED: no transport is available")
        return 1
    if gpus and not gpus.names:
        _show("self-test", f"{tested[0]}: FAILED, there is no GPU to test")
        return 1
    passed = [_self_test(name, len(gpus.names) if gpus else 0) for name in tested]
    return 0 if all(passed) else 1


def _queues() -> str:
    value = os.environ.get(QUEUES_VARIABLE, "").strip()
    if value.isdecimal() and int(value) >= QUEUES:
        return f"{QUEUES_VARIABLE} is {value}, which is enough"
    return (
        f"{QUEUES_VARIABLE} is {repr(value) if value else 'not set'}: on GPUs, set it to {QUEUES}, "
        f"or a waiting receive can hold up unrelated work"
    )


def _pool() -> str:
    """Whether XLA's pool of GPU memory has a fixed size."""
    risk = "or the pool can grow, which waits for a pending receive"
    if os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") in ("false", "False", "0"):
        return f"XLA_PYTHON_CLIENT_PREALLOCATE is off: on GPUs, unset it, {risk}"
    for name in "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION":
        if value := os.environ.get(name):
            return f"{name} is {value!r}, so the pool has a fixed size"
    if jax.__version_info__ < (0, 12, 1):
        return "this JAX gives the pool a fixed size"
    return f"XLA_CLIENT_MEM_FRACTION is not set: on GPUs, set it, for example to 0.75, {risk}"


def _ways(settings: _settings.Settings, has_nccl: bool) -> dict[str, str]:
    """The way that each kind of array takes to another process, and why."""
    host = "shm on one host and tcp between hosts"
    host = host if settings.transport == "auto" else settings.transport
    staged = f"staged through host memory, then over {host}"
    if settings.staging == "always":
        return {"every kind": f"{staged}, because JAX_XHOST_STAGING is 'always'"}
    on_gpus = (
        "over NCCL, because both sides are in the memory kind 'device'"
        if has_nccl
        else "an error, because NCCL is unavailable; JAX_XHOST_STAGING=always stages them"
    )
    if settings.encrypt:
        on_gpus = f"staged between hosts, because NCCL cannot encrypt; on one host {on_gpus}"
    return {
        "CPU": f"directly over {host}, because they are in host memory already",
        "CUDA to CUDA": on_gpus,
        "CUDA to or from any other kind": f"{staged}, because NCCL needs a GPU on both sides",
        "GPU host memory, TPU, other plugins": f"{staged}, because no transport reaches them",
    }


def _show(name: str, value: str) -> None:
    print(f"{name:<11}{value}", flush=True)


def _self_test(transport: str, gpus: int) -> bool:
    lines: list[str] = []
    with Job(
        function(exchange, transport),
        2,
        env=(_gpus.ENVIRONMENT if gpus else {"JAX_PLATFORMS": "cpu"}) | {"JAX_XHOST_ADVERTISE": ""},
        wrapper=lambda index: _gpus.share_one(index) if gpus == 1 else (),
        output=lambda index, line, _: lines.append(f"  [{index}] {line}"),
    ) as job:
        failure = job.wait(_SELF_TEST_SECONDS)
    if failure is None:
        _show("self-test", f"{transport}: passed, in both directions and in place")
        return True
    if failure.stopped:
        sys.exit(failure.status)
    _show("self-test", f"{transport}: FAILED, {failure.reason}")
    print(*lines, sep="\n")
    return False


def exchange(transport: str) -> None:
    """Swaps a few arrays with the other process. Exits with the reason if anything is amiss."""
    jax.distributed.initialize()
    if transport == "staged":
        jax_xhost.configure(staging="always")
    elif transport != "nccl":
        jax_xhost.configure(transport=transport)
    me = Ranks().rank
    peer = 1 - me
    case = Case(((), (KIB,), (3, MIB)))
    arrays, dsts = {}, {}
    arrays[me], dsts[peer] = _data.sources(case, me + 1), _data.destinations(case)
    arrays[peer], dsts[me] = (_data.elsewhere(case.shapes, _data.on_device(peer)) for _ in range(2))
    pointers = [array.unsafe_buffer_pointer() for array in dsts[peer]]

    received = jax_xhost.transfer(arrays, dsts)[peer]
    jax_xhost.synchronize()

    if wrong := _data.wrong_elements(case, received, peer + 1):
        sys.exit(f"{wrong} elements arrived wrong")
    if [array.unsafe_buffer_pointer() for array in received] != pointers:
        sys.exit("the arrays did not land in the destinations' memory")
    stats = jax_xhost.stats()
    used = stats["transports"][peer]
    if not (stats["staged"] if transport == "staged" else used == transport):
        sys.exit(f"the bytes went over {used}, not {transport}")
