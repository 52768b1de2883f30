"""Compiles the simulator on demand, once for each version of its sources."""

import fcntl
import functools
import hashlib
import importlib.util
import os
import pathlib
import shlex
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor

_HERE = pathlib.Path(__file__).resolve().parent
_ROOT = _HERE.parents[1]
_DRIVER = ("state", "stream", "ledger", "driver", "control", "ffi_shim")
_NCCL = ("wire", "communicator", "nccl")
_FLAGS = ("-std=c++20", "-O1", "-g1", "-fPIC", "-pthread", "-Wall", "-Wextra")

API_HEADER = _ROOT / "plugin" / "transport" / "nccl" / "api.h"


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX", "g++"))


def jaxlib_include_dir() -> pathlib.Path:
    spec = importlib.util.find_spec("jaxlib")
    assert spec and spec.submodule_search_locations, "jaxlib is not installed"
    return pathlib.Path(spec.submodule_search_locations[0]) / "include"


def _run(*arguments: object) -> None:
    command = [*compiler(), *_FLAGS, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{shlex.join(command)}\n{done.stderr}")


def _compile(out: pathlib.Path) -> None:
    includes = ("-I", _ROOT / "plugin", "-isystem", jaxlib_include_dir())

    def compile_one(name: str) -> None:
        _run(*includes, "-c", _HERE / f"{name}.cc", "-o", out / f"{name}.o")

    def link(library: str, names: tuple[str, ...], *extra: object) -> None:
        # Never unloaded: stream threads run its code.
        options = f"-Wl,-soname,{library},-z,nodelete,-z,defs,-rpath,$ORIGIN"
        _run("-shared", options, *(out / f"{n}.o" for n in names), *extra, "-o", out / library)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(compile_one, _DRIVER + _NCCL))
    link("libcuda.so.1", _DRIVER)
    link("libnccl.so.2", _NCCL, out / "libcuda.so.1")
    for intermediate in out.glob("*.o"):
        intermediate.unlink()


@functools.cache
def library_dir() -> pathlib.Path:
    """The folder that holds the simulated libcuda.so.1 and libnccl.so.2."""
    inputs = [*sorted(_HERE.glob("*.cc")), *sorted(_HERE.glob("*.h")), API_HEADER]
    inputs += [pathlib.Path(__file__), jaxlib_include_dir() / "xla/ffi/api/c_api.h"]
    digest = hashlib.sha256(shlex.join(compiler()).encode())
    for path in inputs:
        digest.update(path.read_bytes())
    cache = _ROOT / "build" / "sim"
    target = cache / digest.hexdigest()[:16]
    cache.mkdir(parents=True, exist_ok=True)
    with open(cache / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                out = pathlib.Path(scratch) / "out"
                out.mkdir()
                _compile(out)
                out.rename(target)
    return target
