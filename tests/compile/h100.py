"""XLA's real GPU compiler, aimed at an H100. It needs no GPU, and nothing that it makes is run."""

import functools
import os
import sys

import jax
import numpy as np
from jax._src import compiler
from jax._src.interpreters import mlir
from jax.experimental import topologies
from jaxlib import xla_client
from jaxlib.mlir import ir

from jax_xhost import _native
from jax_xhost._base import _compat
from jax_xhost._memory import _cuda

# From NVIDIA's data sheet for the H100 SXM, and the limits of compute capability 9.0.
_CARD = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 80 * 10**9,
    "memory_bandwidth": 3350 * 10**9,
    "l2_cache_size": 50 << 20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 64 << 10,
    "registers_per_core_limit": 64 << 10,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "thread_dim_limit_x": 1024,
    "thread_dim_limit_y": 1024,
    "thread_dim_limit_z": 64,
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    "driver_version": '"13.0.0"',
    "runtime_version": '"13.0.0"',
}
_MOST_DEVICES = 8


@functools.cache
def _devices():
    # The plugin is kept off the path until now, so that the simulated GPU's processes lack it.
    sys.path.append(os.environ["XHOST_COMPILE_CUDA"])
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    jax.config.update("jax_platforms", "cpu")
    figures = " ".join(f"{name}: {value}" for name, value in _CARD.items())
    target = (
        f'platform_name: "CUDA" dnn_version_info {{ major: 9 }} gpu_device_info {{ {figures} }}'
    )
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=target, topology=f"1x1x{_MOST_DEVICES}"
    )
    # As the library does at its first use of a GPU. The compiler looks the handler up.
    _compat.register_ffi(_cuda.HAND_BACK_TARGET, _native.hand_back_handler())
    return topology.devices


def compile_text(text, devices=1):
    """Compiles a StableHLO module.

    These devices would silently drop an array's kind of memory if JAX lowered for them. So the text
    comes from lowering for CUDA with CPU arrays.
    """
    chosen = tuple(_devices()[:devices])
    options = compiler.get_compile_options(1, devices, np.arange(devices).reshape(1, -1))
    toolkit = os.path.join(os.environ["XHOST_COMPILE_CUDA"], "nvidia/cu13")  # ptxas and libdevice
    options.executable_build_options.debug_options.xla_gpu_cuda_data_dir = toolkit
    with mlir.make_ir_context():
        module = ir.Module.parse(text)
    return chosen[0].client.compile(module, xla_client.DeviceList(chosen), options)
