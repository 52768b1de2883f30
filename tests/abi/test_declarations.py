"""Our own declarations of CUDA, NCCL, libfabric, PJRT and XLA's FFI agree with the real headers."""

import pathlib
import re
import sys

import pytest

from abi import CUDA_HEADERS, NCCL_HEADERS, NCCL_LIBRARY, PJRT_HEADERS, ROOT, cxx, real, run
from sim.build import jaxlib_include_dir

pytestmark = pytest.mark.abi

PLUGIN = ROOT / "plugin"
CHECKS = {
    "transport/nccl/api.h": "check_cuda.cc",
    "transport/nccl/ffi_abi.h": "check_ffi.cc",
    "transport/rdma/api.h": "check_fabric.cc",
    "pjrt/abi.h": "check_pjrt.cc",
}


def check(header, first=PLUGIN):
    """Compiles the check for `header`, which is looked for in `first` before the product."""
    theirs = [real(CUDA_HEADERS), real(NCCL_HEADERS), real(PJRT_HEADERS), jaxlib_include_dir()]
    if "rdma" in header and not pathlib.Path("/usr/include/rdma/fabric.h").exists():
        pytest.skip("needs libfabric-dev")
    cxx(
        "-fsyntax-only",
        *(f"-I{folder}" for folder in (first, PLUGIN, PLUGIN / "include")),
        *(f"-isystem{folder}" for folder in theirs),
        pathlib.Path(__file__).with_name(CHECKS[header]),
    )


@pytest.mark.parametrize("header", CHECKS)
def test_declarations_match(header):
    check(header)


@pytest.mark.parametrize(
    ("header", "right", "wrong"),
    [
        ("transport/nccl/api.h", "kNcclInProgress = 7", "kNcclInProgress = 6"),
        ("transport/nccl/api.h", "int, NcclId, int", "int, NcclId*, int"),
        ("transport/nccl/api.h", "cuMemAlloc_v2", "cuMemAlloc"),
        ("transport/nccl/ffi_abi.h", "unused[3]", "unused[2]"),
        ("transport/rdma/api.h", "void* unused[4]", "void* unused[3]"),
        ("pjrt/abi.h", "X(Buffer_Device, 560", "X(Buffer_Device, 568"),
    ],
)
def test_a_wrong_declaration_is_noticed(tmp_path, header, right, wrong):
    text = (PLUGIN / header).read_text()
    assert right in text
    (tmp_path / header).parent.mkdir(parents=True)
    (tmp_path / header).write_text(text.replace(right, wrong))
    with pytest.raises(AssertionError, match=r"static.assert"):
        check(header, tmp_path)


@pytest.mark.parametrize("header", [name for name in CHECKS if name.startswith("transport")])
def test_every_constant_is_checked(header):
    constants = re.findall(r"constexpr [\w: ]+ (k\w+) =", (PLUGIN / header).read_text())
    checked = pathlib.Path(__file__).with_name(CHECKS[header]).read_text()
    assert constants
    assert [name for name in constants if not re.search(rf"\b{name}\b", checked)] == []


def test_the_real_nccl_has_every_symbol():
    names = re.findall(r"X\((nccl\w+),", (PLUGIN / "transport/nccl/api.h").read_text())
    assert "ncclSend" in names
    script = """
import ctypes, sys
nccl = ctypes.CDLL(sys.argv[1])
print(*(name for name in sys.argv[2:] if hasattr(nccl, name)))
"""
    assert run(sys.executable, "-c", script, real(NCCL_LIBRARY), *names).split() == names
