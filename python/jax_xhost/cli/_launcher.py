"""Starts the processes of one JAX job on this machine, and ends them all together."""

import contextlib
import json
import math
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

LOOPBACK = "127.0.0.1"
INTERRUPTED = 128 + signal.SIGINT
# A GPU's streams share this many hardware queues, and a waiting receive holds up its whole queue.
QUEUES_VARIABLE, QUEUES = "CUDA_DEVICE_MAX_CONNECTIONS", 32

# How long processes get to end by themselves after a failure, and again after SIGTERM (which
# JAX catches). Longer lets more exit handlers finish; shorter gives the prompt back sooner.
_GRACE_SECONDS = 1.0
_POLL_SECONDS = 0.02

# The guard leads the job's process group and kills it when its input closes. The kernel closes
# that pipe however the launcher ends, so neither the processes nor their children outlive it.
_GUARD = "trap '' INT TERM HUP; echo; read _; kill -KILL 0"

# Takes a process's index, one line that it wrote, and whether that was to stderr.
Output = Callable[[int, str, bool], None]


class Failure(NamedTuple):
    """Why a job ended early, and the status that a shell would report for it."""

    status: int
    reason: str
    # Whether a signal to the launcher was the cause, and not a fault of the job.
    stopped: bool = False


def script(path: str, args: Sequence[str] = ()) -> list[str]:
    """A target for `Job`: a Python script."""
    return ["script", path, *args]


def function(entry: Callable[..., None], *args: Any) -> list[str]:
    """A target for `Job`: a module's function, with arguments that JSON can carry."""
    return ["function", f"{entry.__module__}:{entry.__name__}", *map(json.dumps, args)]


def print_prefixed(index: int, line: str, is_error: bool) -> None:
    print(f"[{index}] {line}", file=sys.stderr if is_error else sys.stdout, flush=True)


def print_results(index: int, line: str, is_error: bool) -> None:
    """For a job whose standard output is one report: only errors get a prefix."""
    if is_error:
        print_prefixed(index, line, is_error)
    else:
        print(line, flush=True)


class Job:
    """Processes in which `jax.distributed.initialize()` needs no arguments. A context manager.

    Args:
      target: what each process runs, from `script` or `function`.
      processes: how many to start.
      devices: devices for each process: that many CPU devices, or its own share of the GPUs.
      env: variables to add to this process's.
      output: gets every line that the processes write, one call at a time.
      host: the address that process 0's coordinator listens on.
      wrapper: gives the command that a process is run under, from its index.
      mpirun: an Open MPI command that starts all the processes, in place of one command each.
    """

    def __init__(
        self,
        target: Sequence[str],
        processes: int,
        *,
        devices: int | None = None,
        env: Mapping[str, str] | None = None,
        output: Output = print_prefixed,
        host: str = LOOPBACK,
        wrapper: Callable[[int], Sequence[str]] = lambda index: (),
        mpirun: Sequence[str] = (),
    ) -> None:
        self._output = output
        self._output_lock = threading.Lock()
        self._processes: list[subprocess.Popen[str]] = []
        self._pumps: list[threading.Thread] = []
        self._signals: list[int] = []
        self._env = _environment(env or {}, devices, host)
        with contextlib.ExitStack() as stack:
            port = stack.enter_context(reserved_port())
            self._failures, report = os.pipe()
            stack.callback(os.close, self._failures)
            stack.callback(os.close, report)
            self._guard = stack.enter_context(_start_guard())
            stack.callback(self._kill)

            job = {"coordinator": f"{host}:{port}", "processes": processes, "devices": devices or 1}
            python = [sys.executable, str(Path(__file__).with_name("_boot.py"))]
            if mpirun:
                self._spawn([*mpirun, "-n", str(processes), *python, json.dumps(job), *target])
            else:
                for index in range(processes):
                    own = json.dumps(job | {"index": index, "failures": report})
                    self._spawn([*wrapper(index), *python, own, *target], report)
            self._cleanup = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def wait(self, timeout: float = math.inf) -> Failure | None:
        """Waits for every process, passing signals on. The first failure ends the rest."""
        deadline = time.monotonic() + timeout
        with self._passing_signals_on():
            while True:
                ended = self._ended()
                failure = self._first_failure()
                if failure or ended or self._must_stop():
                    break
                if time.monotonic() > deadline:
                    failure = Failure(124, f"the processes were still running after {timeout:g} s")
                    break
                select.select([self._failures], [], [], _POLL_SECONDS)
            self._linger()
            if not self._ended():
                os.killpg(self._guard.pid, signal.SIGTERM)
                self._linger()
            self._kill()
        if self._signals:
            first = signal.Signals(self._signals[0])
            return Failure(128 + first, f"stopped by {first.name}", stopped=True)
        return failure

    def _spawn(self, command: Sequence[str], *descriptors: int) -> None:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
            env=self._env,
            pass_fds=descriptors,
            process_group=self._guard.pid,
        )
        index = len(self._processes)
        self._processes.append(process)
        for stream, is_error in (process.stdout, False), (process.stderr, True):
            pump = threading.Thread(target=self._pump, args=(index, stream, is_error), daemon=True)
            pump.start()
            self._pumps.append(pump)

    def _pump(self, index: int, stream: IO[str], is_error: bool) -> None:
        # If our own reader has gone, closing the stream passes the broken pipe on to the writer.
        with stream, contextlib.suppress(BrokenPipeError):
            for line in stream:
                with self._output_lock:
                    self._output(index, line.removesuffix("\n"), is_error)

    def _ended(self) -> bool:
        return all(process.poll() is not None for process in self._processes)

    def _must_stop(self) -> bool:
        """After one Ctrl-C the processes may take their time, to save their state."""
        return self._signals not in ([], [signal.SIGINT])

    def _first_failure(self) -> Failure | None:
        codes = [(index, process.poll()) for index, process in enumerate(self._processes)]
        if select.select([self._failures], [], [], 0)[0]:
            reports = os.read(self._failures, 4096).splitlines()
            reported = {int(index): int(status) for index, status in map(bytes.split, reports)}
            # A process that died without a word comes first: the reports may be its victims'.
            codes = [pair for pair in codes if pair[0] not in reported] + list(reported.items())
        for index, code in codes:
            if code and code < 0:
                return Failure(128 - code, f"process {index} died: {signal.strsignal(-code)}")
            if code:
                return Failure(code, f"process {index} failed with status {code}")
        return None

    def _linger(self) -> None:
        deadline = time.monotonic() + _GRACE_SECONDS
        while not self._ended() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def _kill(self) -> None:
        # The guard is reaped last, so until then its id cannot name another group.
        os.killpg(self._guard.pid, signal.SIGKILL)
        for process in self._processes:
            process.kill()
            process.wait()
        for pump in self._pumps:
            pump.join(timeout=10)  # A daemon that left the group may hold the pipe open.
        self._pumps.clear()

    @contextlib.contextmanager
    def _passing_signals_on(self) -> Iterator[None]:
        def pass_on(number: int, frame: object) -> None:
            self._signals.append(number)
            os.killpg(self._guard.pid, number)

        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in signal.SIGINT, signal.SIGTERM:
                    stack.callback(signal.signal, number, signal.signal(number, pass_on))
            yield


def _environment(extra: Mapping[str, str], devices: int | None, host: str) -> dict[str, str]:
    env = {QUEUES_VARIABLE: str(QUEUES), **os.environ, "PYTHONUNBUFFERED": "1", **extra}
    if devices is not None:
        env["JAX_NUM_CPU_DEVICES"] = str(devices)
    if env.keys() & {"grpc_proxy", "https_proxy", "http_proxy"}:
        # gRPC would ask the proxy for the coordinator, and hang.
        direct = env.get("no_grpc_proxy") or env.get("no_proxy")
        env["no_grpc_proxy"] = f"{direct},{host}" if direct else host
    return env


def _start_guard() -> subprocess.Popen[bytes]:
    guard = subprocess.Popen(
        ["/bin/sh", "-c", _GUARD], stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0
    )
    assert guard.stdout is not None
    guard.stdout.readline()  # From here on it survives the signals that the group is sent.
    return guard


@contextlib.contextmanager
def reserved_port(host: str = LOOPBACK) -> Iterator[int]:
    """A port that a server can listen on, and that meanwhile the kernel gives to nobody else."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host, 0))
        yield holder.getsockname()[1]


def finish(job: Job, timeout: float = math.inf) -> int:
    """Runs `job` to its end, says why if it failed, and returns the exit status."""
    with job:
        failure = job.wait(timeout)
    if failure is None:
        return 0
    print(f"jax-xhost: {failure.reason}", file=sys.stderr)
    return failure.status
