"""Importing Tunix and compiling take most of these tests' time, so they share both."""

import os
import sys
from pathlib import Path

import pytest

from harness import ROUTES, Group

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "examples"))  # For the example's model.


@pytest.fixture(scope="session")
def environment(tmp_path_factory):
    cache = os.environ.get("JAX_COMPILATION_CACHE_DIR") or str(tmp_path_factory.mktemp("compiled"))
    return {
        "JAX_COMPILATION_CACHE_DIR": cache,
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "PYTHONPATH": f"{ROOT / 'examples'}:{ROOT / 'tests'}",
    }


@pytest.fixture(scope="session")
def groups():
    started = []
    yield started
    for group in started:
        group.close()


@pytest.fixture
def jobs(groups, environment):
    """Four jobs of one process. Rank 0, the trainer, has four devices, and the others two."""

    def import_tunix(me):
        import jax_xhost.tunix  # noqa: F401

    if not groups or groups[-1].closed:
        env = [environment | {"JAX_NUM_CPU_DEVICES": devices} for devices in "4222"]
        groups.append(Group(ROUTES["shm"], jobs=[1, 1, 1, 1], env=env))
        groups[-1].call(import_tunix, deadline=300)
    return groups[-1]
