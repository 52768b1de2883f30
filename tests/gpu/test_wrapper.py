"""Our PJRT plugin over JAX's CUDA plugin. Without a GPU, XLA's CPU plugin stands in for that."""

import importlib.util
import pathlib
import sys

import pytest

import jax_xhost
from abi import CPU_PLUGIN, PJRT_HEADERS, cc, real, run
from harness import over
from harness.routes import gpu_environment

pytestmark = [over("nccl"), pytest.mark.abi]

THROUGH_JAX = """
import ctypes, sys, jax
from jax._src import xla_bridge
platform, wrapper = sys.argv[1:]
register = xla_bridge.register_plugin
if platform == "cuda":  # JAX's own set-up does the rest, with our library in its plugin's place.
    xla_bridge.register_plugin = lambda name, **given: register(
        name, **given | {"library_path": wrapper}
    )
else:
    register(platform, library_path=wrapper)
result = jax.jit(lambda x: (x * x).sum())(jax.numpy.arange(10))
print(int(result), wrapper in open("/proc/self/maps").read())
"""


@pytest.fixture
def env(route):
    if not route.gpu:
        return {"JAX_XHOST_PJRT_PLUGIN": real(CPU_PLUGIN), "JAX_PLATFORMS": "wrapped"}
    folders = importlib.util.find_spec("jax_plugins").submodule_search_locations
    plugin, *_ = (p for f in folders for p in pathlib.Path(f).glob("xla_cuda*/xla_cuda_plugin.so"))
    # As one of more ranks than there are GPUs, so that it is set up to share.
    shared = gpu_environment(0, sys.maxsize, 1)
    return shared | {"JAX_XHOST_PJRT_PLUGIN": plugin, "JAX_PLATFORMS": "cuda"}


def test_jax_runs_a_jit_through_the_wrapper(env):
    wrapper = jax_xhost.pjrt.plugin_path().resolve()
    printed = run(sys.executable, "-c", THROUGH_JAX, env["JAX_PLATFORMS"], wrapper, env=env)
    assert printed.split() == ["285", "True"]


def test_a_c_client_sends_into_a_buffer(env, tmp_path):
    headers = (f"-isystem{real(PJRT_HEADERS)}", f"-I{jax_xhost.pjrt.include_dir()}")
    source = pathlib.Path(__file__).with_name("shared_gpu.c")
    cc(*headers, source, "-pthread", "-ldl", "-o", tmp_path / "client")
    printed = run(tmp_path / "client", jax_xhost.pjrt.plugin_path(), env=env)
    assert printed == "process 1 received 256 values in place: 0, 1, 4 ... 65025\n"
