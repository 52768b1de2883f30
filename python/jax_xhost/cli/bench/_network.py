"""Two hosts on one machine: network namespaces joined by a link of limited rate."""

import contextlib
import os
import shutil
import subprocess
from collections.abc import Iterator
from typing import NamedTuple

from jax_xhost.cli.bench._method import Unavailable

# Large enough for one segmentation-offload packet, so that shaping costs little CPU, and small
# beside a transfer, so that an idle link saves up no real credit.
_BURST = "96kb"


class Host(NamedTuple):
    address: str
    # A command prefix that runs a program on this host.
    enter: list[str]


@contextlib.contextmanager
def two_hosts(megabits: int) -> Iterator[list[Host]]:
    """The namespaces have no names, and vanish with their processes, however this one ends."""
    with _namespace() as first, _namespace() as second:
        hosts = [Host(f"10.77.0.{i + 1}", _enter(pid)) for i, pid in enumerate((first, second))]
        _run(hosts[0].enter, f"ip link add wire type veth peer name wire netns {second}")
        for address, enter in hosts:
            _run(enter, f"ip address add {address}/24 dev wire")
            _run(enter, "ip link set wire up")
            shape = f"tbf rate {megabits}mbit burst {_BURST} latency 100ms"
            _run(enter, f"tc qdisc add dev wire root {shape}")
        yield hosts


def lift_limit() -> None:
    """For a program on one of the two hosts: what it sends is limited no more."""
    _run([], "tc qdisc delete dev wire root")


@contextlib.contextmanager
def loopback_only() -> Iterator[list[str]]:
    """A command prefix that runs a program where loopback is the only interface."""
    with _namespace() as pid:
        yield _enter(pid)


@contextlib.contextmanager
def _namespace() -> Iterator[int]:
    """The id of a process that keeps a new namespace alive until its input closes."""
    with subprocess.Popen(
        [_tool("unshare"), "--net", "/bin/sh", "-c", "echo; read _"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
    ) as holder:
        assert holder.stdout is not None and holder.stderr is not None
        if not holder.stdout.readline():
            raise Unavailable(f"network namespaces need root ({holder.stderr.read().strip()})")
        _run(_enter(holder.pid), "ip link set lo up")
        yield holder.pid


def _enter(pid: int) -> list[str]:
    return [_tool("nsenter"), f"--net=/proc/{pid}/ns/net"]


def _run(enter: list[str], command: str) -> None:
    tool, *args = command.split()
    done = subprocess.run([*enter, _tool(tool), *args], capture_output=True, text=True)
    if done.returncode != 0:
        raise Unavailable(f"`{command}` failed: {done.stderr.strip()}")


def _tool(name: str) -> str:
    path = shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"]))
    if path is None:
        raise Unavailable(f"`{name}` is missing: install iproute2 and util-linux")
    return path
