"""Puts the library's programs through XLA's real GPU compiler, aimed at an H100.

First the conformance cases, and those of cases.py, run on the simulated GPU while capture.py writes
down each program that the library lowers. Then each is compiled, and must write its destinations in
place and stay within the temporaries that docs/gpu.md states. No program runs on a GPU.

`make test-compile` installs the compiler. With XHOST_COMPILE_ALL=1, the whole conformance suite is
captured instead of the files that use the most kinds of program.
"""

import os
import pathlib
import re
import subprocess
import sys

import pytest
from tqdm import tqdm

from compile import capture, cases, h100
from differential.test_differential import QUICK_COMPILING

TESTS = pathlib.Path(__file__).parents[1]
_CONFORMANCE = {
    "nccl": ["values", "parts", "convert", "host_leaves"],
    "nccl-staged": ["parts", "resharding"],
}
# XLA keeps indices and loop counters among the temporaries, and rounds each up.
_SLACK = 64 << 10
_DIGEST_TERMS = 33 << 20  # As docs/changes.md states it.


def capture_programs(folder):
    runs = [["compile/cases.py"]]
    for route, names in _CONFORMANCE.items():
        files = [f"conformance/test_{name}.py" for name in names]
        chosen = ["conformance"] if os.environ.get("XHOST_COMPILE_ALL") else files
        runs.append([f"--transport={route}", "-m", "not slow", *chosen])
    for arguments in runs:
        subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "-x", *arguments],
            cwd=TESTS,
            env=os.environ | QUICK_COMPILING | {capture.VARIABLE: str(folder)},
            check=True,
        )


def one_of_each_kind(programs):
    """Programs that have the same operations on the same types differ only in their sizes.

    Of those, the one is kept in which a temporary of a whole operand would show best.
    """

    def kind(program):
        lines = re.sub(r"(?<![a-zA-Z\d])\d+|(?<=x)\d+|(?<=arg)\d+", "", program.text).splitlines()
        return program.devices, frozenset(lines)

    def contrast(program):
        sizes = [x.elements * x.bits // 8 for x in program.arguments + program.results]
        return max(sizes, default=0) / allowed_temporaries(program)

    return list({kind(program): program for program in sorted(programs, key=contrast)}.values())


def allowed_temporaries(program):
    """Twice the values that it moves, and the widened shards of narrow types that it indexes."""

    def computed_size(x):
        if x.bits >= 8:
            return x.elements * x.bits // 8
        return x.elements * (4 if x.dtype.startswith("float") else 1)

    has_destinations = any(x.donated for x in program.arguments)
    moved = [x for x in program.arguments if not x.donated] if has_destinations else program.results
    allowed = _SLACK + 2 * sum(map(computed_size, moved))
    if "jax_xhost_digest" in program.name:
        allowed += min(8 * sum(x.elements for x in program.arguments), _DIGEST_TERMS)
    if re.search(r"stablehlo\.(dynamic_slice|dynamic_update_slice|gather|scatter)", program.text):
        narrow = [x for x in program.arguments if x.bits < 8]
        allowed += sum(computed_size(x) + x.on_host * x.elements * x.bits // 8 for x in narrow)
    return allowed


def faults_of(program):
    try:
        executable = h100.compile_text(program.text, program.devices)
    except RuntimeError as error:
        yield f"does not compile: {str(error)[:400]}"
        return
    text, memory = executable.hlo_modules()[0].to_string(), executable.get_compiled_memory_stats()
    aliased = {int(number) for number in re.findall(r"\((\d+), \{\}, \w+-alias\)", text)}
    if copied := [i for i, x in enumerate(program.arguments) if x.donated and i not in aliased]:
        yield f"does not write into its donated arguments {copied}"
    temporaries = memory.temp_size_in_bytes + memory.host_temp_size_in_bytes
    if temporaries > (allowed := allowed_temporaries(program)):
        yield f"needs temporaries of {temporaries} bytes, and {allowed} are allowed"
    if "HostExecute" in text or 'execution_thread="host"' in text:
        yield "computes on the host"


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = os.environ.get(capture.VARIABLE)  # To look again at what an earlier run captured.
    if not folder:
        capture_programs(folder := tmp_path_factory.mktemp("programs"))
    return list(capture.load(folder))


@pytest.mark.parametrize("on_host", [False, True], ids=cases.MEMORIES)
@pytest.mark.parametrize("donated", [False, True], ids=["read", "written"])
def test_every_dtype_was_captured(programs, on_host, donated):
    operands = [(x, program) for program in programs for x in program.arguments]
    found = [(x, p) for x, p in operands if (x.on_host, x.donated) == (on_host, donated)]
    assert {x.dtype for x, _ in found} >= set(cases.DTYPES)
    assert not on_host or all("pinned_host" in program.text for _, program in found)


@pytest.mark.parametrize("name", ["digest", "compare", "read_changes", "write_changes"])
def test_the_programs_for_changes_were_captured_for_every_dtype(programs, name):
    found = {x.dtype for p in programs if f"jax_xhost_{name}" in p.name for x in p.arguments}
    assert found >= set(cases.DTYPES)


def test_every_program_compiles_in_place_and_within_its_temporaries(programs):
    chosen, faults = one_of_each_kind(programs), []
    for program in tqdm(chosen, unit="program", disable=None):
        dtypes = ", ".join(sorted({x.dtype for x in program.arguments}))
        where = " in host memory" * any(x.on_host for x in program.arguments)
        subject = f"{program.name} from {program.origin}, on {dtypes}{where},"
        faults += [f"{subject} {fault}" for fault in faults_of(program)]
    print(f"compiled {len(chosen)} kinds of program, out of {len(programs)} that were captured")
    assert not faults, "\n".join(faults)
