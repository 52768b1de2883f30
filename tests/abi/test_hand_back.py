"""The program and the FFI handler that hand received GPU memory back to the installed jaxlib."""

import re
import sys

import jax
import jax.numpy as jnp
import pytest

from abi import run
from jax_xhost._memory import _cuda

pytestmark = pytest.mark.abi


def test_the_program_lowers_for_cuda_with_its_aliasing_intact():
    # Equal types could be paired crosswise, which would make XLA copy them.
    types = [((4, 8), jnp.float32), ((4, 8), jnp.float32), ((3,), jnp.bfloat16), ((8,), jnp.int4)]
    traced = _cuda.hand_back_program.trace([jax.ShapeDtypeStruct(*each) for each in types])
    text = traced.lower(lowering_platforms=("cuda",)).as_text()

    in_place = [(str(i), str(i)) for i in range(len(types))]
    assert re.findall(r"%arg(\d): tensor<\w+> \{tf.aliasing_output = (\d)", text) == in_place
    assert re.findall(r"output_tuple_indices = \[(\d)\], operand_index = (\d)", text) == in_place
    assert re.findall(r"stablehlo\.(\w+) @?(\w*)", text) == [
        ("custom_call", _cuda.HAND_BACK_TARGET)
    ]


def test_jaxlib_accepts_and_calls_the_handler():
    # XLA:CPU has no stream to give, so the handler gets as far as asking for one.
    script = """
import jax
from jax_xhost._memory import _cuda
from jax_xhost import _native
jax.devices()
jax.ffi.register_ffi_target(_cuda.HAND_BACK_TARGET, _native.hand_back_handler(), platform="cpu")
program = _cuda.hand_back_program.lower([jax.numpy.ones(3)]).compile()
try:
    jax.block_until_ready(program([jax.numpy.ones(3)]))
except jax.errors.JaxRuntimeError as error:
    print(error)
"""
    printed = run(sys.executable, "-c", script, env={"JAX_PLATFORMS": "cpu"})
    assert "GPU context is not available" in printed
