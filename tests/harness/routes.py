"""The ways in which bytes can travel between two ranks, and how a test chooses among them."""

import dataclasses
import functools
import os
import subprocess

import pytest


@dataclasses.dataclass(frozen=True)
class Route:
    name: str
    transport: str  # what stats()["transports"] must say
    link: bool = False  # the ranks form two jobs
    simulated: bool = False
    gpu: bool = False
    stripes: int | None = None
    staged: tuple[int, ...] = ()  # the ranks that are set to stage every array
    cpu_peer: bool = False  # only the first job has GPUs, real or simulated
    variables: tuple[tuple[str, str], ...] = ()  # of its processes' environment
    like: tuple[str, ...] = ()  # a test written for all of these routes can run on this one too

    @property
    def setting(self):
        """The argument of configure(transport=). Shared memory must be chosen unasked."""
        return self.transport if self.transport in ("tcp", "rdma") else "auto"

    @property
    def stages(self):
        return bool(self.staged or self.cpu_peer)

    def environment(self):
        """What this route needs in a process's environment before it starts."""
        variables = dict(self.variables)
        if self.simulated:
            import sim

            variables |= sim.environment()
        if self.stripes is not None:
            variables["JAX_XHOST_STRIPES"] = str(self.stripes)
        return variables

    def suits(self, names):
        return self.name in names or (bool(self.like) and set(self.like) <= set(names))


_ALL = tuple(range(8))
_ANY_DEVICE = ("shm", "nccl")
_FABRIC = (("FI_PROVIDER", "tcp"),)  # RDMA's calls, in software
_ENCRYPTED = (("JAX_XHOST_ENCRYPT", "1"),)
ROUTES = {
    route.name: route
    for route in [
        Route("shm", "shm"),
        Route("tcp", "tcp"),
        Route("tcp-striped", "tcp", stripes=3, like=("tcp",)),
        Route("nccl", "nccl", simulated=True),
        Route("link", "shm", link=True),
        Route("link-tcp", "tcp", link=True, like=("link", "tcp")),
        Route("link-nccl", "nccl", link=True, simulated=True, like=("link", "nccl")),
        Route("staged", "shm", staged=_ALL, like=_ANY_DEVICE),
        Route("staged-0", "tcp", staged=(0,), like=_ANY_DEVICE),
        Route("staged-1", "tcp", staged=(1,), like=_ANY_DEVICE),
        Route("link-staged", "tcp", link=True, staged=_ALL, like=("link", "nccl")),
        Route("link-staged-1", "shm", link=True, staged=(1,), like=("link", "nccl")),
        Route("nccl-staged", "shm", simulated=True, staged=_ALL, like=_ANY_DEVICE),
        Route("nccl-cpu", "shm", link=True, simulated=True, cpu_peer=True, like=("link", "nccl")),
        Route("cuda-staged", "shm", gpu=True, staged=_ALL, like=_ANY_DEVICE),
        Route("cuda-cpu", "shm", link=True, gpu=True, cpu_peer=True, like=("link", "nccl")),
        Route("rdma", "rdma", variables=_FABRIC, like=("tcp",)),
        Route("link-rdma", "rdma", link=True, variables=_FABRIC, like=("link", "tcp")),
        Route("rdma-staged", "rdma", staged=_ALL, variables=_FABRIC, like=_ANY_DEVICE),
        Route("encrypted", "tcp", stripes=2, variables=_ENCRYPTED, like=("tcp",)),
        Route("link-encrypted", "tcp", link=True, variables=_ENCRYPTED, like=("link", "tcp")),
        Route("cuda", "nccl", gpu=True, like=("nccl",)),
    ]
}

HOST = ("shm", "tcp")
IN_JOB = (*HOST, "nccl")
DEFAULT = (*IN_JOB, "link")
LINKS = ("link", "link-tcp", "link-nccl")
EVERY = (*IN_JOB, "tcp-striped", *LINKS)


def over(*names):
    """Marks a test to run over these routes instead of DEFAULT."""
    return pytest.mark.routes(*names)


@functools.cache
def visible_gpus():
    """The GPUs that workers may use, as entries of CUDA_VISIBLE_DEVICES."""
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [entry for entry in chosen.split(",") if entry]
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    try:
        return subprocess.run(query, capture_output=True, text=True, check=True).stdout.split()
    except (OSError, subprocess.CalledProcessError):
        return []


def gpu_environment(rank, processes, devices):
    """Gives a rank up to `devices` GPUs of its own, or a share of one when there are too few."""
    gpus = visible_gpus()
    env = {
        "JAX_PLATFORMS": "cuda,cpu",
        "CUDA_DEVICE_MAX_CONNECTIONS": "32",
        # A pool that grows can wait for a pending receive, so it is made at once, and small.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "true",
        "XLA_CLIENT_MEM_FRACTION": "0.08",
        "XLA_PYTHON_CLIENT_MEM_FRACTION": "",  # Its older name, which JAX refuses beside it.
        # Tuning takes long and synchronises the device, and its shared form waits for all ranks.
        "XLA_FLAGS": "--xla_gpu_autotune_level=0 --xla_gpu_shard_autotuning=false "
        + os.environ.get("XLA_FLAGS", ""),
    }
    each = min(devices, len(gpus) // processes)
    if each:
        return env | {"CUDA_VISIBLE_DEVICES": ",".join(gpus[rank * each : (rank + 1) * each])}
    # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
    return env | {
        "CUDA_VISIBLE_DEVICES": gpus[rank % len(gpus)],
        "NCCL_HOSTID": f"jax-xhost-test-{rank}",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
    }
