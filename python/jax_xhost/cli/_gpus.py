"""Which GPUs JAX finds, or why it finds none. A process of its own looks, as that takes memory."""

import ctypes
import importlib.util
import json
import os
import sys
from typing import Any, NamedTuple

import jax

from jax_xhost._runtime import _lifecycle
from jax_xhost.cli._launcher import Job, function

ENVIRONMENT = {"JAX_PLATFORMS": "cuda", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}

_PREFIX = "gpus: "
_SECONDS = 120


class Gpus(NamedTuple):
    names: list[str]
    obstacle: str = ""  # Why there are none.
    nccl: dict[str, Any] | None = None  # As `probe` describes it.


def inspect() -> Gpus:
    lines: list[str] = []
    with Job(function(report), 1, env=ENVIRONMENT, output=lambda *out: lines.append(out[1])) as job:
        failure = job.wait(_SECONDS)
    if failure and failure.stopped:
        sys.exit(failure.status)
    for line in lines:
        if line.startswith(_PREFIX):
            return Gpus(*json.loads(line.removeprefix(_PREFIX)))
    said = [failure.reason] if failure else []
    return Gpus([], ": ".join(["JAX's CUDA backend did not start", *said, *lines[-1:]]))


def share_one(index: int) -> list[str]:
    """The command to run a process under, if it has the only GPU together with others."""
    # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
    nccl = [f"NCCL_HOSTID=jax-xhost-{index}", "NCCL_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1"]
    return ["env", "JAX_LOCAL_DEVICE_IDS=0", *nccl]


def report() -> None:
    try:
        names = [device.device_kind for device in jax.local_devices()]
    except Exception as error:  # Where it sees no driver, JAX fails an assertion with no message.
        found = Gpus([], _obstacle(error))
    else:
        found = Gpus(names, nccl=_lifecycle.probe()["transports"]["nccl"])
    print(_PREFIX + json.dumps(found))


def _obstacle(error: Exception) -> str:
    try:
        status = ctypes.CDLL("libcuda.so.1").cuInit(0)
    except (OSError, AttributeError):
        return (
            "there is no NVIDIA driver (libcuda.so.1); install it, give this container the GPUs, "
            "or leave out --platform cuda"
        )
    if status and (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"the driver finds no GPU, and CUDA_VISIBLE_DEVICES is {visible!r}; unset or fix it"
    if status:
        return f"the driver does not start (CUDA error {status}); see what nvidia-smi says"
    if not any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13)):
        return "JAX has no CUDA plugin; run `pip install 'jax[cuda13]'`, or 'jax[cuda12]'"
    return f"JAX's CUDA backend did not start: {' '.join(str(error).split()) or repr(error)}"
