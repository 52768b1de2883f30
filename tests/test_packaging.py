"""The package installs, and its demo runs, away from the checkout."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

pytestmark = pytest.mark.install
ROOT = Path(__file__).parents[1]


def run(*command, cwd):
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
    environment["SKBUILD_CMAKE_BUILD_TYPE"] = "None"  # Optimizing takes most of a build's time.
    done = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["sdist and wheel", "git"])
def test_the_demo_runs_from(source, tmp_path):
    if source == "git":
        requirement = f"git+file://{ROOT}"
    else:
        script = (
            "import sys; from scikit_build_core import build; print(build.build_%s(sys.argv[1]))"
        )
        sdist = run(sys.executable, "-c", script % "sdist", tmp_path, cwd=ROOT).split()[-1]
        run(
            "tar",
            "--extract",
            "--file",
            sdist,
            "--one-top-level=source",
            "--strip-components=1",
            cwd=tmp_path,
        )
        wheel = run(sys.executable, "-c", script % "wheel", tmp_path, cwd=tmp_path / "source")
        requirement = tmp_path / wheel.split()[-1]

    # It borrows JAX from this environment, but not the hook that finds the checkout.
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=tmp_path)
    python = tmp_path / "env/bin/python"
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-deps",
        requirement,
        cwd=tmp_path,
    )
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    script = "import jax_xhost as x; print(x.__file__, x.pjrt.plugin_path(), x.pjrt.include_dir())"
    module, plugin, include = map(Path, run(python, "-c", script, cwd=tmp_path).split())
    assert module.is_relative_to(packages)
    for path in (
        plugin,
        include / "jax_xhost/extension.h",
        module.with_name("py.typed"),
        module.with_name("_native.pyi"),
    ):
        assert path.is_file() and path.is_relative_to(packages)
    assert "in place" in run(python.with_name("jax-xhost"), "demo", "--size=4MiB", cwd=tmp_path)
