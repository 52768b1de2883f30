"""A run on this machine: one job for each transport and kind of workload, one after another."""

import contextlib
import dataclasses
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from jax_xhost.cli._launcher import Job, finish, function
from jax_xhost.cli.bench import _network, _stages, _worker
from jax_xhost.cli.bench._method import Unavailable
from jax_xhost.cli.bench._options import ENGINES, PING_PONG, Options
from jax_xhost.cli.bench._report import Report

_CROWD_CORES = 2
# What Gloo and Mooncake print whenever they start.
_CHATTER = ("[Gloo]", "before InitGoogleLogging()", "Local segment descriptor not found")


def plan(options: Options, transports: Sequence[str]) -> list[Options]:
    """The jobs of a run. Peak memory has its own, where no freed memory can hide growth.

    So have the two workloads in which the peers need most memory, as they do not give it all back.
    """
    ping_pong = [name for name in options.workloads if name in PING_PONG and name != "encrypted"]
    alone = [name for name in ping_pong if name in ("reshard", "pages")]
    groups = [[name for name in ping_pong if name not in alone], *([name] for name in alone)]
    kinds = [dataclasses.replace(options, workloads=group) for group in groups if group]
    for name in "memory", "convert", "staged", "busy", "publish", "server", "crowd":
        if name in options.workloads:
            kinds.append(dataclasses.replace(options, workloads=[name], methods=["xhost"]))
    if "stages" in options.workloads:
        methods = [name for name in options.methods if name in ("xhost", "device_put")]
        kinds.append(dataclasses.replace(options, workloads=["stages"], methods=methods))
    jobs = [dataclasses.replace(kind, transport=name) for kind in kinds for name in transports]
    if "encrypted" in options.workloads:
        jobs.append(
            dataclasses.replace(
                options, workloads=["encrypted"], methods=["xhost"], transport="tcp"
            )
        )
    if "pipeline" in options.workloads:
        jobs.append(dataclasses.replace(options, workloads=["pipeline"], transport="tcp"))
    return jobs


def without_repeats(jobs: list[Options]) -> list[Options]:
    """Leaves to the `tcp` jobs what takes long and says the same beside `shm`."""
    return [
        dataclasses.replace(job, methods=[name for name in job.methods if "socket" not in name])
        if job.transport == "shm"
        else job
        for job in jobs
        if job.transport != "shm" or job.workloads not in (["staged"], ["busy"], ["server"])
    ]


def run(options: Options, platform: str, report: Report) -> int:
    """Runs one job of the plan, and returns its exit status."""

    def output(index: int, line: str, is_error: bool) -> None:
        if line.startswith(_worker.RESULT_PREFIX):
            report.add(json.loads(line.removeprefix(_worker.RESULT_PREFIX)))
        elif not any(text in line for text in _CHATTER):
            report.note(line if launch.get("mpirun") else f"[{index}] {line}")

    network = "loopback"
    cores = sorted(os.sched_getaffinity(0))
    launch: dict[str, Any] = {"processes": 2, "devices": 2 if platform == "cpu" else 1}
    with contextlib.ExitStack() as stack:
        if options.workloads == ["crowd"]:
            platform = "cpu"
            launch |= {"processes": options.crowd, "wrapper": lambda _: _on(cores[:_CROWD_CORES])}
        elif options.workloads == ["stages"]:
            platform = "cpu"
            launch = {"processes": _stages.PROCESSES, "devices": 1}
        elif options.workloads == ["pipeline"]:
            enter: list[list[str]] = [[], []]
            try:
                hosts = stack.enter_context(_network.two_hosts(options.link_rate))
            except Unavailable as reason:
                report.note(f"The pipeline runs on loopback, with no limit on the rate: {reason}")
            else:
                network = f"namespaces at {options.link_rate} Mbit/s"
                launch["host"] = hosts[0].address
                enter = [host.enter for host in hosts]
            # Like real hosts, the stages do not take each other's cores.
            launch["wrapper"] = lambda i: [*enter[i], *_on(cores[i::2] or cores)]
        else:
            mpirun = _mpirun(options.transport) if "mpi4jax" in options.methods else []
            listeners = ["Open MPI"] if mpirun else []
            listeners += [
                n for n in ENGINES if n in options.methods and importlib.util.find_spec(n)
            ]
            # These listen on every interface whatever they are told, so leave them only loopback.
            inside: list[str] = []
            try:
                if listeners:
                    inside = stack.enter_context(_network.loopback_only())
                    options = dataclasses.replace(options, engines_may_listen=True)
            except Unavailable as reason:
                exposed = [n for n in listeners if options.engines_may_listen or n not in ENGINES]
                for name in exposed:
                    report.note(f"{name} will listen on every interface, because {reason}")
            launch |= {"mpirun": [*inside, *mpirun]} if mpirun else {"wrapper": lambda _: inside}
        target = function(_worker.work, dataclasses.asdict(options), network)
        # The addresses chosen for a cluster are not those of a local run.
        env = {"JAX_PLATFORMS": platform, "JAX_XHOST_INTERFACE": "", "JAX_XHOST_ADVERTISE": ""}
        return finish(Job(target, env=env, output=output, **launch))


def _on(cores: Sequence[int]) -> list[str]:
    return ["taskset", "--cpu-list", ",".join(map(str, cores))]


def _mpirun(transport: str) -> list[str]:
    """Open MPI's launcher, held to the same medium as `transport`. Empty if it is not to be had."""
    path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    program = shutil.which("mpirun", path=path) if importlib.util.find_spec("mpi4jax") else None
    if program is None or b"Open MPI" not in subprocess.check_output([program, "--version"]):
        return []
    command = [program, "--bind-to", "none", "--oversubscribe", "--mca", "pml", "ob1"]
    if os.geteuid() == 0:
        command.append("--allow-run-as-root")
    if transport == "tcp":
        command += ["--mca", "btl", "self,tcp", "--mca", "btl_tcp_if_include", "lo"]
    else:
        command += ["--mca", "btl", "self,vader"]
    return command
