"""`jax-xhost run`, `demo` and `doctor`, used as from a shell."""

import contextlib
import importlib.metadata
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from harness import eventually
from jax_xhost.cli import main

COMMAND = [sys.executable, "-m", "jax_xhost"]
ENV = os.environ | {"JAX_PLATFORMS": "cpu"}
PATIENCE = 120

# Enough to tell the processes apart without the seconds that importing JAX takes.
CLAIM_A_RANK = """
import itertools, os, signal, subprocess, sys, time
for rank in itertools.count():
    try:
        os.mkdir(os.path.join(os.path.dirname(__file__), f"rank{rank}"))
        break
    except FileExistsError:
        pass
"""


def cli(*args, cwd=None, **env):
    return subprocess.run(
        [*COMMAND, *map(str, args)],
        env=ENV | env,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )


@pytest.fixture
def script(tmp_path):
    def write(body, prelude=""):
        path = tmp_path / "script.py"
        path.write_text(prelude + textwrap.dedent(body))
        return path

    return write


@contextlib.contextmanager
def running(path):
    """The launcher of two processes, and the ids that they print on their first lines."""
    with subprocess.Popen(
        [*COMMAND, "run", "-n", "2", path], env=ENV, stdout=subprocess.PIPE, text=True
    ) as launcher:
        try:
            lines = [launcher.stdout.readline() for _ in range(2)]
            eventually(lambda: passes_signals_on(launcher.pid))
            yield launcher, [int(pid) for line in lines for pid in line.split()[1:]]
        finally:
            launcher.kill()


def passes_signals_on(pid):
    """The launcher sets its handlers after it has started the processes, and SIGTERM's last."""
    caught = re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_text())[1]
    return int(caught, 16) >> (signal.SIGTERM - 1) & 1


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def assert_all_end(pids):
    assert pids
    deadline = time.monotonic() + 30
    while any(map(is_alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not list(filter(is_alive, pids))


def test_run_joins_the_processes_into_one_job(script, tmp_path):
    (tmp_path / "sibling.py").write_text("NAME = 'imported'")
    path = script("""
        import os, sys
        os.environ["JAX_ENABLE_X64"] = "1"
        import jax, sibling
        jax.distributed.initialize()
        print(jax.process_index(), jax.process_count(), jax.device_count(), sys.argv[1:])
        print(__name__, sibling.NAME, jax.numpy.ones(()).dtype, end="", file=sys.stderr)
    """)
    done = cli("run", "-n", 2, "--devices-per-process", 3, path, "-n", "--help", "a b")
    assert done.returncode == 0, done.stderr
    for i in range(2):
        assert f"[{i}] {i} 2 6 ['-n', '--help', 'a b']" in done.stdout.splitlines()
        assert f"[{i}] __main__ imported float64" in done.stderr.splitlines()


def test_run_takes_a_module(tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/__init__.py").write_text("NAME = 'imported'")
    (tmp_path / "package/train.py").write_text(
        "import sys, jax; from . import NAME; jax.distributed.initialize()\n"
        "print(__name__, NAME, jax.process_count(), sys.argv[0] == __file__, sys.argv[1:])"
    )
    args = ["-n", "--help", "--", "-m", "a b"]
    done = cli("run", "-n", 2, "-m", "package.train", *args, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    for i in range(2):
        assert f"[{i}] __main__ imported 2 True {args}" in done.stdout.splitlines()


def test_version(capsys):
    with pytest.raises(SystemExit) as stop:
        main(["--version"])
    assert stop.value.code == 0
    assert capsys.readouterr().out == f"jax-xhost {importlib.metadata.version('jax-xhost')}\n"


def test_run_listens_only_on_loopback(script):
    path = script("""
        import jax, os
        jax.distributed.initialize()
        ours = {os.path.realpath(f"/proc/self/fd/{fd}").rpartition("/")[2]
                for fd in os.listdir("/proc/self/fd")}
        for table in filter(os.path.exists, ["/proc/net/tcp", "/proc/net/tcp6"]):
            for fields in map(str.split, open(table)):
                if fields[3] == "0A" and f"socket:[{fields[9]}]" in ours:
                    print("listening", fields[1].partition(":")[0])
    """)
    done = cli("run", "-n", 1, path)
    addresses = re.findall(r"listening (\w+)", done.stdout)
    assert addresses, done.stderr
    assert all(address.endswith("0100007F") for address in addresses)


def test_run_does_not_wait_for_jax_to_notice_a_failure(script):
    """At exit, a JAX process waits five minutes for the others. This test would time out."""
    path = script("""
        import jax, time
        jax.distributed.initialize()
        if jax.process_index() == 1:
            raise RuntimeError("out of cheese")
        time.sleep(1000)
    """)
    done = cli("run", "-n", 2, path)
    assert done.returncode == 1
    assert "[1] RuntimeError: out of cheese" in done.stderr
    assert "runpy" not in done.stderr
    assert "process 1 failed with status 1" in done.stderr


@pytest.mark.parametrize(
    ("failure", "status"),
    [("sys.exit(7)", 7), ("os._exit(9)", 9), ("os.kill(os.getpid(), signal.SIGKILL)", 137)],
)
def test_run_returns_the_failed_status_and_ends_the_rest(script, failure, status):
    body = f"""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        print(os.getpid())
        if rank == 1:
            {failure}
        time.sleep(1000)
    """
    done = cli("run", "-n", 2, script(body, CLAIM_A_RANK))
    assert done.returncode == status
    assert_all_end([int(line.split()[1]) for line in done.stdout.splitlines()])


def test_run_lets_the_rest_go_on_after_a_success(script):
    done = cli("run", "-n", 2, script("time.sleep(2.5 * rank); print('end')", CLAIM_A_RANK))
    assert done.returncode == 0
    assert sorted(done.stdout.splitlines()) == ["[0] end", "[1] end"]


def test_run_passes_ctrl_c_on(script):
    body = """
        try:
            print(os.getpid())
            time.sleep(1000)
        except KeyboardInterrupt:
            print("saved")
    """
    with running(script(body, CLAIM_A_RANK)) as (launcher, _):
        launcher.send_signal(signal.SIGINT)
        assert launcher.wait(PATIENCE) == 130
        assert sorted(launcher.stdout) == ["[0] saved\n", "[1] saved\n"]


def test_run_kills_on_a_second_ctrl_c(script):
    body = """
        signal.signal(signal.SIGINT, lambda *_: print("no"))
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        print(os.getpid())
        time.sleep(1000)
    """
    with running(script(body, CLAIM_A_RANK)) as (launcher, pids):
        launcher.send_signal(signal.SIGINT)
        assert launcher.stdout.readline().endswith("no\n")
        assert all(map(is_alive, pids))
        launcher.send_signal(signal.SIGINT)
        assert launcher.wait(PATIENCE) == 130
        assert_all_end(pids)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=lambda s: s.name)
def test_run_leaves_no_orphans(script, number):
    body = """
        print(os.getpid(), subprocess.Popen(["sleep", "1000"]).pid)
        time.sleep(1000)
    """
    with running(script(body, CLAIM_A_RANK)) as (launcher, pids):
        assert len(pids) == 4 and all(map(is_alive, pids))
        launcher.send_signal(number)
        assert_all_end(pids)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "required"),
        (["fly"], "invalid choice"),
        (["run", __file__], "-n"),
        (["run", "-n", "2"], "no script was named"),
        (["run", "-n", "0", __file__], "from 1 up"),
        (["run", "-n", "two", __file__], "from 1 up"),
        (["run", "-n", "2", "--devices-per-process", "-1", __file__], "from 1 up"),
        (["run", "-n", "2", "missing.py"], "'missing.py' is not a file"),
        (["run", "-n", "2", "-m"], "no module was named"),
        (["run", "-n", "2", "-m", "missing.train"], "no module 'missing.train'"),
        (["run", "-n", "2", "-m", ".train"], "no module '.train'"),
        (["demo", "--size", "lots"], "such as 16MiB"),
    ],
)
def test_bad_arguments_are_explained(args, message, capsys):
    with pytest.raises(SystemExit) as stop:
        sys.exit(main(args))
    assert stop.value.code == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_demo(transport):
    done = cli("demo", "--size", "4MiB", JAX_XHOST_TRANSPORT=transport)
    assert done.returncode == 0, done.stderr
    assert re.search(rf"transport +{transport}", done.stdout)
    assert "707 of 707 arrays kept their memory" in done.stdout
    assert " 0 wrong elements" in done.stdout
    assert "GB/s" in done.stdout


def test_doctor():
    done = cli("doctor")
    assert done.returncode == 0, done.stdout + done.stderr
    for line in (
        r"versions .*jaxlib \d",
        r"interface +lo \(127\.0\.0\.1\)",
        r"shm +available: \w",
        r"tcp +available: \w",
        r"rdma +(available: using .*; found \w|unavailable: .*libfabric)",
        r"nccl +(un)?available: \w",
        r"self-test +shm: passed",
        r"self-test +tcp: passed",
    ):
        assert re.search(f"^{line}", done.stdout, re.MULTILINE), done.stdout


def test_doctor_reports_a_failed_self_test():
    done = cli("doctor", "--platform", "cuda", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1
    assert "nccl: FAILED" in done.stdout


@pytest.mark.parametrize("command", ["doctor", "demo"])
def test_a_bad_setting_is_named(command):
    done = cli(command, JAX_XHOST_TRANSPORT="pigeon")
    assert done.returncode == 2
    assert "pigeon" in done.stderr and "tcp" in done.stderr
    assert "Traceback" not in done.stderr
