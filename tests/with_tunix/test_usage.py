"""The example, the reference, and the versions that the extra pins."""

import importlib.metadata
import os
import re
import subprocess
import sys
import tomllib

import jax_xhost.tunix
from test_readme import DOCS, ROOT, undocumented

EXAMPLE = ROOT / "examples/tunix_grpo.py"


def python(*arguments, **environment):
    command, env = [sys.executable, *arguments], os.environ | environment
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)


def test_the_examples_reward_rises(environment):
    done = python(EXAMPLE, **environment)
    assert done.returncode == 0, done.stdout + done.stderr
    first, last = map(float, re.search(r"went from (\S+) to (\S+)\.", done.stdout).groups())
    assert first < 0.3 and last > 0.7, done.stdout
    assert "samplers 2" in done.stdout


def test_every_public_name_is_documented():
    names = {f"jax_xhost.tunix.{n}": getattr(jax_xhost.tunix, n) for n in jax_xhost.tunix.__all__}
    assert [gap for name, value in names.items() for gap in undocumented(name, value)] == []
    listed = re.findall(r"^::: (jax_xhost\.tunix\S+)", (DOCS / "python.md").read_text(), re.M)
    assert sorted(listed) == sorted(names)


def test_the_extra_pins_the_versions_that_are_tested():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = dict(pin.split("==") for pin in project["optional-dependencies"]["tunix"])
    assert pins == {name: importlib.metadata.version(name) for name in pins}


def test_importing_jax_xhost_does_not_import_tunix():
    done = python("-c", "import sys, jax_xhost; print({'tunix', 'flax'} & set(sys.modules))")
    assert done.stdout == "set()\n", done.stderr


def test_another_version_of_tunix_is_refused(tmp_path):
    (folder := tmp_path / "google_tunix-0.2.0.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: google-tunix\nVersion: 0.2.0\n")
    done = python("-c", "import jax_xhost.tunix", PYTHONPATH=str(tmp_path))
    assert "ImportError: jax_xhost.tunix supports google-tunix 0.1.8, but 0.2.0 is" in done.stderr
