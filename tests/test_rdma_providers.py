"""How a provider and a card are chosen, against a libfabric that only lists some."""

import ctypes
import os
import pathlib
import subprocess

import pytest

import jax_xhost
from harness import pattern

ROOT = pathlib.Path(__file__).parents[1]


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """The variables with which a process loads that libfabric."""
    folder = tmp_path_factory.mktemp("libfabric")
    source, name = ROOT / "tests/rdma/listed_providers.cc", "libfabric.so.1"
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{ROOT / 'plugin'}", f"-Wl,-soname,{name}"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", folder / name], check=True)
    return {"LD_LIBRARY_PATH": str(folder)}


def refusal(me, provider):
    """The error of a first transfer, in which libfabric lists this provider."""
    os.environ["XHOST_TEST_PROVIDER"] = provider
    jax_xhost.configure(transport="rdma")
    with pytest.raises((RuntimeError, ValueError)) as caught:
        me.move(pattern(8))
    return str(caught.value)


def test_only_a_provider_that_caches_minds_that_libfabric_was_loaded_before(spawn, environment):
    @spawn("rdma", env=environment).call
    def _(me):
        ctypes.CDLL("libfabric.so.1")  # As NCCL's plugin for AWS does.
        assert "start the process with FI_MR_CACHE_MAX_COUNT=0" in refusal(me, "verbs")
        assert "(efa on card" in refusal(me, "efa")


def test_processes_spread_over_the_cards_and_may_fork(spawn, environment):
    huge_pages = {"FI_EFA_USE_HUGE_PAGE": "1"}  # Beside which the setting would abort the process.

    @spawn("rdma", env=[environment, environment | huge_pages]).call
    def _(me):
        assert f"(efa on card{me.rank})" in refusal(me, "efa")
        getenv = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(("getenv", ctypes.CDLL(None)))
        assert getenv(b"FI_EFA_FORK_SAFE") == [b"1", None][me.rank]
