"""Finds the packages of requirements-abi.txt, and compiles and runs programs against them."""

import os
import pathlib
import shlex
import subprocess

import pytest

ROOT = pathlib.Path(__file__).resolve().parents[2]

CUDA_HEADERS = "nvidia/cu13/include"
NCCL_HEADERS = "nvidia/nccl/include"
NCCL_LIBRARY = "nvidia/nccl/lib/libnccl.so.2"
PJRT_HEADERS = "xla_plugins/xla_cpu_pjrt/include"
CPU_PLUGIN = "xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so"
CUDA_PLUGIN = "jax_plugins/xla_cuda13/xla_cuda_plugin.so"

WARNINGS = ("-Wall", "-Wextra", "-Werror")


def real(name):
    """A path inside the folder that `make test-abi` fills and names in XHOST_ABI_DIR."""
    if not (folder := os.environ.get("XHOST_ABI_DIR")):
        pytest.skip("needs the packages that `make test-abi` installs")
    path = pathlib.Path(folder).resolve() / name
    assert path.exists(), f"{path} is missing: install requirements-abi.txt there"
    return path


def run(*command, env=None):
    """Runs a command that must succeed, and returns what it printed."""
    done = subprocess.run(
        list(map(str, command)),
        env=os.environ | {name: str(value) for name, value in (env or {}).items()},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, f"status {done.returncode}\n{done.stdout}{done.stderr}"
    return done.stdout


def cc(*arguments):
    run(*shlex.split(os.environ.get("CC", "cc")), "-std=c11", *WARNINGS, *arguments)


def cxx(*arguments):
    run(*shlex.split(os.environ.get("CXX", "g++")), "-std=c++20", *WARNINGS, *arguments)
