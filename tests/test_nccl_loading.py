"""Finding NCCL, reading its settings, and what a user is told when it cannot be used."""

import ctypes.util
import json
import os
from unittest import mock

import pytest

import jax_xhost
import sim
from abi import cc, run
from harness import KIB, pattern
from jax_xhost._runtime import _lifecycle
from sim.build import library_dir

CURE = "JAX_XHOST_STAGING=always"

# JAX would load the wheel's NCCL by itself.
CLIENT = """
#include <jax_xhost/extension.h>
#include <stdio.h>

static void show(void* file, JaxXhost_Bytes json) { fwrite(json.data, 1, json.size, file); }

int main(void) {
  JaxXhost_Session_Create_Args args = {.struct_size = sizeof args};
  return JaxXhost_GetExtension()->Probe(&args, show, stdout) != NULL;
}
"""


@pytest.mark.skipif(bool(ctypes.util.find_library("nccl")), reason="the system has an NCCL")
@pytest.mark.parametrize("beside", ["nothing", "the inner plugin", "this package"])
def test_a_c_client_finds_the_wheels_nccl(tmp_path, beside):
    def place(source, folder):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / source.name).write_bytes(source.read_bytes())
        return tmp_path / folder / source.name

    plugin, client = place(jax_xhost.pjrt.plugin_path(), "ours/jax_xhost"), tmp_path / "client"
    (source := tmp_path / "client.c").write_text(CLIENT)
    linking = (plugin, f"-Wl,-rpath,{plugin.parent}")
    cc(f"-I{jax_xhost.pjrt.include_dir()}", source, *linking, "-o", client)
    (tmp_path / "theirs/jax_plugins/xla_cuda13").mkdir(parents=True)
    site = {"nothing": "elsewhere", "the inner plugin": "theirs", "this package": "ours"}[beside]
    place(library_dir() / "libnccl.so.2", f"{site}/nvidia/nccl/lib")
    env = {
        "LD_LIBRARY_PATH": str(place(library_dir() / "libcuda.so.1", "driver").parent),
        "JAX_XHOST_PJRT_PLUGIN": str(tmp_path / "theirs/jax_plugins/xla_cuda13/plugin.so"),
    }
    nccl = json.loads(run(client, env=env))["transports"]["nccl"]
    assert nccl["available"] == (beside != "nothing"), nccl
    assert nccl["available"] or ("libnccl.so.2" in nccl["reason"] and CURE in nccl["reason"])


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("JAX_XHOST_NCCL_MAX_CTAS", ["0", "65", "8.5", "many"]),
        ("JAX_XHOST_NCCL_COMMUNICATORS", ["-1", "99999999999", "4 each"]),
        ("JAX_XHOST_NCCL_IDLE_SECONDS", ["0", "nan", "1,5"]),
    ],
)
def test_a_bad_setting_is_named(name, values):
    for value in values:
        with mock.patch.dict(os.environ, {name: value}):
            reason = _lifecycle.probe()["transports"]["nccl"]["reason"]
        assert reason.startswith(f"{name} is '{value}'; use ")


@pytest.mark.parametrize("function", ["ncclGetUniqueId", "ncclCommInitRankConfig", "ncclSend"])
def test_an_nccl_that_fails_to_connect_points_both_ends_to_staging(nccl_pair, function):
    @nccl_pair.run
    def _(me):
        if me.rank == 0:
            sim.fail(function)
        with pytest.raises(jax_xhost.TransferError, match=f"{function}.*{CURE}"):
            me.move(pattern(KIB)).wait()


def test_an_nccl_that_never_connects_points_to_staging(nccl_pair):
    @nccl_pair.run
    def _(me):
        me.greet()
        sim.cut_network()
        values = pattern(KIB)
        src, dst = me.array(values, 0), me.zeros_like(values, 1)
        me.barrier()
        if me.rank == 0:
            me.hear("offered")  # Or it would time out while it waits for the peer's call.
        transfer = me.start(src, dst, tag="a new lane", timeout=[1, 60][me.rank])
        me.tell("offered")
        with pytest.raises(jax_xhost.TransferError, match=CURE):
            transfer.wait()
