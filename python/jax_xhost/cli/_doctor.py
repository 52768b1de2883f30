"""`jax-xhost doctor`."""

import argparse
import os
import sys
from typing import Any

import jax

import jax_xhost
from jax_xhost.cli import _machine
from jax_xhost.cli._arguments import KIB, MIB, add_platform
from jax_xhost.cli._launcher import Job, function
from jax_xhost.cli._ranks import Ranks
from jax_xhost.cli.bench import _data
from jax_xhost.cli.bench._cases import Case

SUMMARY = "show versions, the interface and the transports, then test two local processes"

_SELF_TEST_SECONDS = 120


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_platform(parser)


def main(args: argparse.Namespace) -> int:
    for name, value in _machine.describe().items():
        _show(name, value)
    settings = [
        f"{name}={value}"
        for name, value in sorted(os.environ.items())
        if name.startswith("JAX_XHOST_") and "SECRET" not in name
    ]
    _show("settings", " ".join(settings) or "the defaults")
    found = _machine.check_settings()
    _show("library", f"wire protocol {found['protocol']}, extension ABI {found['abi']}")
    _show("interface", f"{found['interface']} ({found['address']})")
    transports: dict[str, Any] = found["transports"]
    for name, state in transports.items():
        _show(name, f"{'available' if state['available'] else 'unavailable'}: {state['reason']}")

    wanted = ["shm", "tcp"] if args.platform == "cpu" else ["nccl"]
    # Only a process that has started JAX's GPU backend can tell whether NCCL is there.
    tested = [name for name in wanted if name == "nccl" or transports[name]["available"]]
    passed = [_self_test(name, args.platform) for name in tested]
    if not passed:
        _show("self-test", "FAILED: no transport is available")
    return 0 if passed and all(passed) else 1


def _show(name: str, value: str) -> None:
    print(f"{name:<11}{value}", flush=True)


def _self_test(transport: str, platform: str) -> bool:
    lines: list[str] = []
    with Job(
        function(exchange, transport),
        2,
        env={"JAX_PLATFORMS": platform},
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
    jax_xhost.configure(transport="auto" if transport == "nccl" else transport)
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
    if (used := jax_xhost.stats()["transports"][peer]) != transport:
        sys.exit(f"the bytes went over {used}, not {transport}")
