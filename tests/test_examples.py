"""Runs every example as its docstring says, with a tiny model in place of the download."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

EXAMPLES = Path(__file__).parent.parent / "examples"


def python(*args, **env):
    env = os.environ | {"JAX_PLATFORMS": "cpu"} | env
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)


def launch(processes, *args, **env):
    done = python("-m", "jax_xhost", "run", "-n", processes, *args, **env)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def tiny_gpt2(tmp_path_factory):
    modules = {"ln_1": (8,), "ln_2": (8,), "attn.c_attn": (8, 24), "attn.c_proj": (8, 8)}
    modules |= {"mlp.c_fc": (8, 32), "mlp.c_proj": (32, 8)}
    modules = {f"h.{i}.{name}": shape for i in range(2) for name, shape in modules.items()}
    shapes = {"wte.weight": (37, 8), "wpe.weight": (16, 8), "h.0.attn.bias": (1, 1, 4, 4)}
    for name, shape in (modules | {"ln_f": (8,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    random = np.random.default_rng(0)
    path = tmp_path_factory.mktemp("gpt2") / "model.safetensors"
    save_file({name: random.random(shape, np.float32) for name, shape in shapes.items()}, path)
    return path


@pytest.mark.parametrize(("transport", "processes"), [("shm", 3), ("tcp", 2)])
def test_weight_sync(tiny_gpt2, transport, processes):
    script = EXAMPLES / "weight_sync.py"
    output = launch(
        processes, "--devices-per-process", 2, script, tiny_gpt2, JAX_XHOST_TRANSPORT=transport
    )
    assert f"29 tensors from {2 * processes - 2} devices to 2" in output
    assert f"over {transport}" in output
    trainer, sampler = re.search(r"trainer (\w{8}), sampler (\w{8})", output).groups()
    assert trainer == sampler != "00000000"
    assert "58 of 58 shards" in output


@pytest.mark.parametrize(
    ("name", "message"), [("missing", "is not a file"), (__file__, "is not a safetensors file")]
)
def test_a_bad_weights_file_is_explained(name, message):
    done = python(EXAMPLES / "rl_sync.py", name)
    assert done.returncode == 1
    assert message in done.stderr and "Traceback" not in done.stderr


def test_kv_cache():
    output = launch(2, EXAMPLES / "kv_cache.py")
    assert sorted(re.findall(r"(\w+): \d pages joined", output)) == ["long", "medium", "short"]
    assert "[1] abandoned: cancelled" in output
    assert "[0] abandoned: the decoder no longer wants it" in output
    assert "every page is right" in output


@pytest.mark.slow
def test_pipeline():
    output = launch(3, EXAMPLES / "pipeline.py")
    losses = np.array(re.findall(r"loss ([\d.]+), in one process ([\d.]+)", output), float)
    assert len(losses) == 6
    np.testing.assert_allclose(losses[:, 0], losses[:, 1], rtol=1e-5)
    assert losses[-1, 0] < losses[0, 0]
    assert sorted(re.findall(r"\[(\d)\] 36 (\w+) arrived in (\d+) buffers", output)) == [
        ("0", "gradients", "2"),
        ("1", "activations", "3"),
        ("1", "gradients", "2"),
        ("2", "activations", "2"),
    ]


@pytest.mark.slow
def test_rl_sync(tiny_gpt2):
    done = python(EXAMPLES / "rl_sync.py", tiny_gpt2)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "a sampler was killed" in done.stdout
    syncs = re.findall(r"(\w+) sampler: version (\d+) has the trainer's logits", done.stdout)
    versions = {name: [int(v) for n, v in syncs if n == name] for name, _ in syncs}
    counts = {name: len(set(found)) for name, found in versions.items()}
    assert counts == {"fast": 3, "slow": 3, "killed": 1, "restarted": 3}
    assert versions["restarted"][0] > versions["killed"][0]
    sizes = re.findall(r"fast sampler: .* ([\d,]+) bytes travelled", done.stdout)
    first, *later = (int(size.replace(",", "")) for size in sizes)
    assert min(later) < first


def test_gradients():
    output = launch(3, EXAMPLES / "gradients.py")
    norms = dict(re.findall(r"stage (\d) has the gradient of one process, with norm (.*)", output))
    assert sorted(norms) == ["0", "1", "2"] and all(float(norm) > 0 for norm in norms.values())


@pytest.mark.slow
def test_server():
    done = python(EXAMPLES / "server.py")
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stdout + done.stderr
    answers, versions, cancelled, free = map(int, re.findall(r"(?<![\d.:])\d+(?= )", done.stdout))
    assert answers >= 60 and versions > 1 and cancelled > 0 and free == 4
