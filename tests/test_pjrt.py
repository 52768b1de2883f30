"""The PJRT plugin over XLA's real plugins, as C clients and JAX see it."""

import json
import re
import sys

import jax
import jax.extend.backend
import ml_dtypes
import numpy as np
import pytest

import jax_xhost
from abi import CPU_PLUGIN, CUDA_PLUGIN, PJRT_HEADERS, ROOT, cc, cxx, real, run
from harness import assert_equal, pattern

pytestmark = pytest.mark.abi

EXAMPLE = ROOT / "examples" / "pjrt_transfer.c"
CASES = ROOT / "tests" / "abi" / "pjrt_cases.c"
WALK = ROOT / "tests" / "abi" / "walk_chain.py"
EXTENSION_TYPE = int.from_bytes(b"XHOS")


def build(source, folder):
    program = folder / source.stem
    headers = (f"-isystem{real(PJRT_HEADERS)}", f"-I{jax_xhost.pjrt.include_dir()}")
    cc(*headers, source, "-ldl", "-o", program)
    return program


def over_cpu_plugin(*command, **env):
    return run(*command, env={"JAX_XHOST_PJRT_PLUGIN": real(CPU_PLUGIN), **env})


def test_the_c_example(tmp_path):
    printed = over_cpu_plugin(build(EXAMPLE, tmp_path), jax_xhost.pjrt.plugin_path())
    assert printed == "process 1 received 256 values in place: 0, 1, 4 ... 65025\n"


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return build(CASES, tmp_path_factory.mktemp("pjrt"))


@pytest.mark.parametrize("case", re.findall(r"^  CASE\((\w+)\);", CASES.read_text(), re.MULTILINE))
def test_two_processes_through_the_c_table(cases, case):
    over_cpu_plugin(cases, jax_xhost.pjrt.plugin_path(), case)


def test_arrays_of_another_plugin_go_to_and_from_a_stock_cpu_job_with_no_setting(spawn):
    path = real(CPU_PLUGIN)

    def body(me):
        values = {"w": pattern((300, 4001), ml_dtypes.bfloat16), "n": pattern(5)}
        device = jax.devices()[0]
        if me.rank == 0:
            # The plugin calls itself "cpu", whatever name it is loaded under.
            assert device.client is jax.extend.backend.get_backend("other")
        me.open_link()
        mine = jax.device_put(jax.tree.map(np.zeros_like, values), device)
        if me.rank == 1:
            me.link.send(me.array(values, 1)).wait()
        else:
            me.link.send(me.link.receive(mine).result()).wait()
        if me.rank == 1:
            assert_equal(me.link.receive(mine).result(), values)
        return jax_xhost.stats()["staged"]

    other = {"JAX_PLATFORMS": "other", "PJRT_NAMES_AND_LIBRARY_PATHS": f"other:{path}"}
    assert spawn("link", env=[other, None]).call(body) == [2 * (300 * 4001 * 2 + 20), 0]


def test_jax_runs_a_jit_through_the_wrapper():
    script = """
import sys, jax
from jax._src import xla_bridge
xla_bridge.register_plugin("wrapped", library_path=sys.argv[1])
result = jax.jit(lambda x: (x * x).sum())(jax.numpy.arange(10))
print(int(result), result.device.client is xla_bridge.get_backend("wrapped"))
"""
    command = (sys.executable, "-c", script, jax_xhost.pjrt.plugin_path())
    assert over_cpu_plugin(*command, JAX_PLATFORMS="wrapped").split() == ["285", "True"]


@pytest.mark.parametrize("inner", [CPU_PLUGIN, CUDA_PLUGIN], ids=["cpu", "cuda"])
def test_the_wrapper_adds_one_extension_and_changes_nothing_else(inner):
    command = (sys.executable, WALK, jax_xhost.pjrt.plugin_path(), real(inner))
    ours, theirs = json.loads(run(*command, env={"JAX_XHOST_PJRT_PLUGIN": real(inner)}))
    assert theirs["chain"] and EXTENSION_TYPE not in theirs["chain"]
    assert ours == theirs | {"chain": [EXTENSION_TYPE, *theirs["chain"]]}
    offsets = re.findall(r"  X\(\w+, (\d+),", (ROOT / "plugin" / "pjrt" / "abi.h").read_text())
    assert offsets and all(theirs["table"][int(offset) // 8] for offset in offsets)


@pytest.mark.parametrize(
    ("inner", "reason"),
    [
        ("", "set JAX_XHOST_PJRT_PLUGIN"),
        ("/no/such/plugin.so", "cannot be loaded"),
        ("libm.so.6", "is not a PJRT plugin"),
        (None, "jax_xhost's own plugin"),
    ],
)
def test_a_wrong_inner_plugin_is_explained(cases, inner, reason):
    plugin = jax_xhost.pjrt.plugin_path()
    with pytest.raises(AssertionError, match=f"(?s)status 1\n.*{reason}"):
        run(
            cases,
            plugin,
            "one_way",
            env={"JAX_XHOST_PJRT_PLUGIN": plugin if inner is None else inner},
        )


def test_the_plugin_needs_no_python_and_no_cuda():
    plugin = jax_xhost.pjrt.plugin_path()
    needed = re.findall(r"NEEDED.*\[(.*)\]", run("readelf", "--dynamic", plugin))
    assert needed and not [name for name in needed if re.search("python|cuda|nccl", name)]
    assert not re.findall(r" _?Py\w+", run("nm", "--dynamic", "--undefined-only", plugin))
    exported = run("nm", "--dynamic", "--defined-only", "--format=just-symbols", plugin)
    assert exported.split() == ["GetPjrtApi", "JaxXhost_GetExtension"]


@pytest.mark.parametrize(("compiler", "language"), [(cc, "c"), (cxx, "c++")], ids=["c", "c++"])
def test_the_header_stands_alone(compiler, language):
    header = jax_xhost.pjrt.include_dir() / "jax_xhost" / "extension.h"
    compiler("-pedantic", "-fsyntax-only", "-x", language, header)
