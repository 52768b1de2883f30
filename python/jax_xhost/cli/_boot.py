"""What a launched process runs first: it prepares `jax.distributed`, then starts the target.

The launcher runs this file by its path. It imports neither JAX nor this package, so that a script
can still set JAX's environment variables before its own `import jax`.
"""

import functools
import importlib.abc
import importlib.machinery
import importlib.util
import inspect
import json
import os
import pkgutil
import runpy
import signal
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any


class _InitializeDefaults(importlib.abc.MetaPathFinder):
    """Gives `jax.distributed.initialize` this job's values as defaults, when it is imported.

    JAX reads the process's index and count only from the variables of Slurm and Open MPI, and
    posing as one of those would mislead every other library that reads them.
    """

    def __init__(self, defaults: dict[str, Any]) -> None:
        self._defaults = defaults

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != "jax.distributed":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_wrap(module: Any) -> None:
                execute(module)
                module.initialize = self._wrap(module.initialize)

            spec.loader.exec_module = execute_and_wrap  # type: ignore[method-assign]
        return spec

    def _wrap(self, initialize: Any) -> Any:
        @functools.wraps(initialize)
        def with_defaults(*args: Any, **kwargs: Any) -> Any:
            bound = inspect.signature(initialize).bind(*args, **kwargs).arguments
            given = {name: value for name, value in bound.items() if value is not None}
            if "coordinator_address" in given:
                return initialize(**given)
            return initialize(**self._defaults | given)

        return with_defaults


def _defaults(job: dict[str, Any], index: int) -> dict[str, Any]:
    defaults = {
        "coordinator_address": job["coordinator"],
        "coordinator_bind_address": job["coordinator"],
        "num_processes": job["processes"],
        "process_id": index,
        "cluster_detection_method": "deactivate",
    }
    if "JAX_LOCAL_DEVICE_IDS" not in os.environ:
        devices = job["devices"]
        defaults["local_device_ids"] = list(range(index * devices, (index + 1) * devices))
    return defaults


def _start(kind: str, target: str, *args: str) -> None:
    del sys.path[0]
    if kind == "function":
        pkgutil.resolve_name(target)(*map(json.loads, args))
    elif kind == "module":
        sys.argv = [target, *args]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        sys.argv = [target, *args]
        sys.path.insert(0, os.path.dirname(os.path.realpath(target)))
        runpy.run_path(target, run_name="__main__")


def _report(error: BaseException) -> int:
    """Prints what Python would for an uncaught `error`, and returns the exit status."""
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return (error.code or 0) & 0xFF
        print(error.code, file=sys.stderr)
        return 1
    frames = error.__traceback__
    ours = {__file__, runpy.run_path.__code__.co_filename}
    while frames is not None and frames.tb_frame.f_code.co_filename in ours:
        frames = frames.tb_next
    # Exit handlers read these to learn how the script ended.
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error, frames
    sys.excepthook(type(error), error.with_traceback(frames), frames)
    return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1


def main() -> int:
    job = json.loads(sys.argv[1])
    index = job["index"] if "index" in job else int(os.environ["OMPI_COMM_WORLD_RANK"])
    sys.meta_path.insert(0, _InitializeDefaults(_defaults(job, index)))
    # A launcher started in the background hands down an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    process = os.getpid()
    try:
        _start(*sys.argv[2:])
    except BaseException as error:
        status = _report(error)
    else:
        return 0
    # At exit JAX waits minutes for the other processes, so a failure cannot wait for the exit
    # to be noticed. A forked child that ends here does not speak for its parent.
    if status != 0 and os.getpid() == process:
        if "failures" not in job:
            os._exit(status)
        os.write(job["failures"], f"{index} {status}\n".encode())
    return status


if __name__ == "__main__":
    sys.exit(main())
