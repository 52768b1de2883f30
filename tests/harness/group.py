"""Starts worker processes, hands them functions, and serves their barriers and signals."""

import json
import os
import pathlib
import signal
import subprocess
import sys
import tempfile
import time
from multiprocessing import connection

import cloudpickle
import pytest

from harness import worker
from harness.network import free_ports
from harness.probes import eventually
from harness.routes import gpu_environment

TESTS = pathlib.Path(__file__).resolve().parent.parent
DEADLINE = 2 * worker.TIMEOUT
GRACE = 2  # after one rank has failed, the time for the others to say what they saw


def free_address(host="127.0.0.1"):
    """An address on `host` whose port is unused on loopback."""
    (port,) = free_ports(1)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class _Process:
    def __init__(self, command, setup, env):
        self.connection, theirs = connection.Pipe()
        self.log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self.shown = 0
        self.killed = self.stopped = False
        setup = json.dumps(setup | {"descriptor": theirs.fileno()})
        with theirs:
            self.popen = subprocess.Popen(
                [*command, "-c", "from harness.worker import main; main()", setup],
                env=env,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=subprocess.STDOUT,
            )

    def signal(self, number):
        self.popen.send_signal(number)
        if number == signal.SIGKILL:
            self.popen.wait()
            self.killed = True
        elif number == signal.SIGSTOP:
            eventually(lambda: os.waitid(os.P_PID, self.popen.pid, os.WSTOPPED | os.WNOHANG))
        self.stopped = number == signal.SIGSTOP

    def new_output(self):
        text = os.pread(self.log.fileno(), 1 << 24, self.shown)
        self.shown += len(text)
        return text.decode(errors="replace")

    def close(self):
        self.signal(signal.SIGKILL)
        self.connection.close()
        self.log.close()


class Group:
    """Worker processes that form one JAX job, or several.

    `jobs` gives each job's number of processes; a job of one runs without jax.distributed. By
    default there is one job, or for a link route two, with the last process alone in the second.
    `run` links two jobs itself; with more, the body opens the links that it wants.
    `hosts`, `commands` and `env` are one value for all ranks, or a list with one for each.
    """

    def __init__(
        self, route, processes=2, devices=1, *, jobs=None, env=None, hosts=None, commands=None
    ):
        self.route = route
        self.jobs = list(jobs or ([processes - 1, 1] if route.link else [processes]))
        self.closed = False
        self.output = {}  # by rank, what each process printed during the last call
        size = sum(self.jobs)

        def of(rank, setting, default):
            return (setting[rank] if isinstance(setting, list) else setting) or default

        base = {k: v for k, v in os.environ.items() if not k.startswith("JAX_XHOST_")}
        base |= {
            "JAX_PLATFORMS": "cpu",
            "JAX_NUM_CPU_DEVICES": str(devices),
            "OPENBLAS_NUM_THREADS": "1",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(TESTS), base.get("PYTHONPATH")])),
            "PYTHONUNBUFFERED": "1",
        }
        base |= route.environment()
        self._processes = []
        for count in self.jobs:
            coordinator = free_address(of(len(self._processes), hosts, "127.0.0.1"))
            for index in range(count):
                rank = len(self._processes)
                on_cpu = route.cpu_peer and rank >= self.jobs[0]
                setup = {
                    "rank": rank,
                    "jobs": self.jobs,
                    "host": of(rank, hosts, "127.0.0.1"),
                    "simulated": route.simulated and not on_cpu,
                    "job": {"coordinator": coordinator, "processes": count, "process": index},
                }
                gpus = gpu_environment(rank, size, devices) if route.gpu and not on_cpu else {}
                command = of(rank, commands, (sys.executable,))
                self._processes.append(_Process(command, setup, base | gpus | of(rank, env, {})))

    def run(self, body, *args, deadline=DEADLINE):
        """Runs `body(me, *args)` on every rank over the route, then checks and resets."""
        __tracebackhide__ = True
        self.call(worker.begin, self.route)
        results = self.call(body, *args, deadline=deadline)
        output = self.output
        self.call(worker.check)
        self.call(worker.end)
        self.output = output
        return results

    def run_and_exit(self, body, *args):
        """Runs `body` as the last lines of each rank's script; returns the exit statuses."""
        __tracebackhide__ = True
        self.call(worker.begin, self.route)
        self.call(body, *args, last=True)
        try:
            statuses = [process.popen.wait(DEADLINE) for process in self._processes]
        except subprocess.TimeoutExpired:
            self._fail(dict.fromkeys(self._living(), "has not exited"))
        for rank, text in self._collect_output().items():
            self.output[rank] += text
        return statuses

    def call(self, function, *args, deadline=DEADLINE, last=False):
        """Runs `function(me, *args)` on every living rank; returns the results by rank."""
        __tracebackhide__ = True
        assert not self.closed, "this group has ended"
        # Bodies refer to helpers in their test modules, which pytest imports from their folders.
        paths = [path for path in sys.path if pathlib.Path(path).is_relative_to(TESTS)]
        task = (paths, function.__code__.co_filename, cloudpickle.dumps((function, args)), last)
        try:
            outcomes = self._serve(task, deadline)
        except BaseException:
            self.close()
            raise
        kinds = {kind for kind, _ in outcomes.values()}
        if kinds == {"skipped"} and self.route.gpu:
            self.call(worker.end)
            pytest.skip(outcomes[0][1])
        if "skipped" in kinds and "raised" not in kinds:
            self.close()
            pytest.skip(next(value for kind, value in outcomes.values() if kind == "skipped"))
        if kinds - {"returned"}:
            self._fail({r: f"{k}:\n{v}" for r, (k, v) in outcomes.items() if k != "returned"})
        self.output = self._collect_output()
        return [outcomes.get(rank, (None, None))[1] for rank in range(len(self._processes))]

    def close(self):
        if not self.closed:
            self.closed = True
            for process in reversed(self._processes):
                process.close()

    def _living(self):
        return [rank for rank, p in enumerate(self._processes) if p.popen.poll() is None]

    def _serve(self, task, seconds):
        """Answers requests until every rank has an outcome: a (kind, value) pair."""
        processes = {rank: p for rank, p in enumerate(self._processes) if not p.killed}
        outcomes, gathered, told, listening = {}, {}, {}, {}

        def reply(rank, value):
            try:
                processes[rank].connection.send(value)
            except OSError:
                if not processes[rank].killed:
                    outcomes[rank] = ("died", f"status {processes[rank].popen.wait()}")

        for rank in processes:
            reply(rank, task)
        deadline = time.monotonic() + seconds
        while busy := [r for r, p in processes.items() if r not in outcomes and not p.killed]:
            ranks = {processes[rank].connection: rank for rank in busy}
            ready = connection.wait(ranks, max(0, deadline - time.monotonic()))
            if not ready:
                why = "another rank failed" if _failed(outcomes) else f"{seconds} s passed"
                return outcomes | dict.fromkeys(busy, ("still running", f"{why}; stack below"))
            rank = ranks[ready[0]]
            try:
                kind, *details = ready[0].recv()
            except (EOFError, OSError):
                kind, details = "died", [f"status {processes[rank].popen.wait()}"]
            if kind == "gather":
                gathered[rank] = details[0]
            elif kind == "hear":
                listening[rank] = details[0]
            elif kind == "tell":
                told[details[0]] = details[1]
                reply(rank, None)
            elif kind == "signal":
                processes[details[0]].signal(details[1])
                reply(rank, None)
            else:
                outcomes[rank] = (kind, details[0])
            if _failed(outcomes):
                deadline = min(deadline, time.monotonic() + GRACE)

            for listener in [r for r, name in listening.items() if name in told]:
                reply(listener, told[listening.pop(listener)])
            active = [r for r, p in processes.items() if not p.killed and not p.stopped]
            if active and all(r in gathered for r in active):
                values = {r: gathered.pop(r) for r in active}
                for member in active:
                    reply(member, values)
        return outcomes

    def _collect_output(self):
        """Reads what each rank printed, and passes it on to pytest's capture."""
        output = {rank: process.new_output() for rank, process in enumerate(self._processes)}
        for rank, text in output.items():
            for line in text.splitlines():
                print(f"[{rank}] {line}")
        return output

    def _fail(self, reasons):
        __tracebackhide__ = True
        for rank, reason in reasons.items():
            if reason.startswith(("still running", "has not exited")):
                self._processes[rank].popen.send_signal(signal.SIGUSR1)
                time.sleep(0.3)
        self._collect_output()
        self.close()
        report = "\n".join(f"rank {rank} {reason}" for rank, reason in reasons.items())
        pytest.fail(f"over {self.route.name}: {report}", pytrace=False)


def _failed(outcomes):
    return any(kind != "returned" for kind, _ in outcomes.values())
