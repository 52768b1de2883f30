"""What `jax-xhost doctor` says about GPUs, and about the way that each kind of array takes."""

import importlib.util
import os
import re
import subprocess
import sys
from unittest import mock

import jax
import pytest

import sim
from jax_xhost._base import _settings
from jax_xhost.cli import _doctor, _gpus, _launcher, main

QUEUES = "CUDA_DEVICE_MAX_CONNECTIONS"


@pytest.fixture
def doctor(monkeypatch, capsys):
    """Runs the command here, with self-tests that only note that they were asked for."""

    def run(*arguments, **variables):
        monkeypatch.delenv(QUEUES, raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        _settings.current.cache_clear()
        with mock.patch.object(_doctor, "_self_test", return_value=True) as self_test:
            main(["doctor", *arguments])
        return capsys.readouterr().out, [call.args for call in self_test.call_args_list]

    yield run
    _settings.current.cache_clear()


def test_no_gpu_gives_a_diagnosis_and_no_traceback():
    done = subprocess.run(
        [sys.executable, "-m", "jax_xhost", "doctor", "--platform", "cuda"],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 1
    assert "Traceback" not in done.stdout + done.stderr
    assert re.search("^gpus +none: .*(no NVIDIA driver|CUDA_VISIBLE_DEVICES)", done.stdout, re.M)


@pytest.mark.skipif(bool(importlib.util.find_spec("jax_plugins")), reason="JAX has a plugin")
def test_a_driver_without_jaxs_plugin_is_told_apart():
    with mock.patch.dict(os.environ, sim.environment()):
        assert "JAX has no CUDA plugin" in _gpus.inspect().obstacle


@pytest.mark.parametrize("value", [None, "8", "lots", "32"])
def test_the_hardware_queues_are_checked(doctor, value):
    printed, _ = doctor(**({QUEUES: value} if value else {}))
    (line,) = re.findall(f"^queues +{QUEUES} is .*", printed, re.M)
    assert ("set it to 32" in line) == (value != "32")


@pytest.mark.parametrize(
    ("version", "variables", "cure"),
    [
        ((0, 12, 1), {}, "XLA_CLIENT_MEM_FRACTION is not set: on GPUs, set it"),
        ((0, 12, 1), {"XLA_CLIENT_MEM_FRACTION": "0.7"}, None),
        ((0, 12, 1), {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.7"}, None),
        ((0, 11, 2), {}, None),
        ((0, 11, 2), {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}, "is off: on GPUs, unset it"),
    ],
)
def test_a_gpu_pool_that_can_grow_is_pointed_out(doctor, monkeypatch, version, variables, cure):
    for name in [name for name in os.environ if re.fullmatch("XLA_.*CLIENT_.*", name)]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(jax, "__version_info__", version)
    (line,) = re.findall("^gpu pool +(.*)", doctor(**variables)[0], re.M)
    assert (cure or "a fixed size") in line


@pytest.mark.parametrize(
    ("provider", "encrypt", "has_rdma"),
    [("tcp", "0", True), ("tcp", "1", False), ("no", "0", False)],
)
def test_rdma_is_self_tested_where_it_can_run(provider, encrypt, has_rdma):
    """In a process of its own, since libfabric reads its variables once."""
    script = (
        "from jax_xhost.cli import _doctor, main; test = _doctor._self_test;"
        "_doctor._self_test = lambda name, gpus: name != 'rdma' or test(name, gpus);"
        "raise SystemExit(main(['doctor']))"
    )
    env = os.environ | {"FI_PROVIDER": provider, "JAX_XHOST_ENCRYPT": encrypt}
    done = subprocess.run(
        [sys.executable, "-c", script], env=env, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert bool(re.search("^self-test +rdma: passed", done.stdout, re.M)) == has_rdma


@pytest.mark.parametrize(("given", "seen"), [({}, "32"), ({QUEUES: "4"}, "4")])
def test_launched_processes_get_enough_queues_unless_told(tmp_path, monkeypatch, given, seen):
    monkeypatch.delenv(QUEUES, raising=False)
    (script := tmp_path / "show.py").write_text(f"import os; print(os.environ['{QUEUES}'])")
    lines = []
    with mock.patch.dict(os.environ, given):
        job = _launcher.Job(_launcher.script(str(script)), 1, output=lambda *out: lines.append(out))
    assert _launcher.finish(job) == 0
    assert lines == [(0, seen, False)]


@pytest.mark.parametrize("has_nccl", [True, False])
def test_each_kind_of_array_has_a_way_and_a_reason(doctor, has_nccl):
    gpus = _gpus.Gpus(["a GPU"], nccl={"available": has_nccl, "reason": "so it is"})
    with mock.patch.object(_gpus, "inspect", return_value=gpus):
        printed, tested = doctor("--platform", "cuda", JAX_XHOST_TRANSPORT="tcp")
    cpu, cuda, *others = re.findall("^arrays +(.*, because .*)", printed, re.M)
    assert cpu.startswith("CPU: directly over tcp")
    assert ("over NCCL" if has_nccl else "JAX_XHOST_STAGING=always") in cuda
    assert len(others) == 2 and all("staged through host memory" in line for line in others)
    assert tested == [("nccl", 1), ("staged", 1)]


def test_encryption_takes_gpu_arrays_off_nccl_between_hosts(doctor):
    printed, _ = doctor(JAX_XHOST_ENCRYPT="1")
    assert "CUDA to CUDA: staged between hosts, because NCCL cannot encrypt" in printed


def test_with_staging_always_nothing_takes_nccl(doctor):
    with mock.patch.object(_gpus, "inspect", return_value=_gpus.Gpus(["one", "two"])):
        printed, tested = doctor("--platform", "cuda", JAX_XHOST_STAGING="always")
    (way,) = re.findall("^arrays +(.*)", printed, re.M)
    assert way.startswith("every kind: staged") and "JAX_XHOST_STAGING" in way
    assert tested == [("staged", 2)]
