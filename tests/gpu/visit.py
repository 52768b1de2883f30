"""Builds the package and tests it on this machine's GPUs, with the likeliest to hang last.

It downloads nothing. With one GPU the processes share it, which shows correctness and not speed,
and tests that need more are skipped. Other arguments go to pytest. Without a GPU the status is 77.
"""

import argparse
import dataclasses
import importlib.metadata
import importlib.util
import os
import pathlib
import shutil
import signal
import subprocess
import sys

from gpu.stages import Record, Stage, run

SITE = pathlib.Path("build/gpu/site").resolve()
NEEDED = ("jax", "scikit_build_core", "nanobind", "tqdm", "pytest", "cloudpickle", "pip")
ON_REQUEST = ("conformance",)
# A test that hangs fails after twice this, with every process's stack, and its stage goes on.
TEST_TIMEOUT = 20


def all_stages(simulate, pytest_arguments):
    python = [sys.executable, "-m"]
    direct = "nccl" if simulate else "cuda"

    def tests(name, seconds, route, *paths, shown=False):
        options = ["-v", "--maxfail=3", "-p", "no:cacheprovider", f"--transport={route}"]
        paths = [f"tests/{path}" for path in paths]
        command = [*python, "pytest", *options, *["-s"] * shown, *paths, *pytest_arguments]
        return Stage(name, seconds, command, shown=shown)

    def timing(name, *arguments):
        return Stage(name, 60, [*python, "gpu.timing", *arguments], shown=True)

    build = "install --no-index --no-deps --no-build-isolation -Cbuild-dir=build/gpu-cmake ."
    values = "conformance/test_values.py"
    smoke = f"{values}::test_an_array_arrives_in_place_over_the_expected_transport"
    basics = (values, "gpu/test_layouts.py")
    killed, staged = "gpu/test_killed_peer.py", "gpu/test_staged_calls.py"
    platform = "cpu" if simulate else "cuda"
    return [
        Stage("build", 240, [*python, "pip", *build.split(), f"--target={SITE}"], essential=True),
        tests("smoke", 60, direct, smoke),
        tests("values", 90, direct, values, "gpu/test_layouts.py::test_a_narrow_type"),
        tests("staging", 90, f"{direct}-staged", *basics),
        tests("gpu-to-cpu", 90, f"{direct}-cpu", *basics),
        tests("host-memory", 60, f"{direct}-staged", f"{staged}::test_host_memory"),
        tests(
            "busy",
            60,
            f"{direct}-staged",
            f"{staged}::test_a_model_between_busy_devices",
            shown=True,
        ),
        tests("strided", 70, direct, "gpu/test_layouts.py::test_strided_pieces"),
        timing("timing", direct, "xhost"),
        timing("timing-staged", f"{direct}-staged", "xhost"),
        Stage("doctor", 60, [*python, "jax_xhost", "doctor", f"--platform={platform}"]),
        tests("pjrt", 60, direct, "gpu/test_wrapper.py"),
        tests("killed-peer", 70, direct, killed),
        tests("streams", 90, direct, "gpu/test_first_checks.py"),
        tests("schedules", 90, direct, "test_nccl_schedules.py"),
        timing("device-put", direct, "xhost,device_put"),
        tests("conformance", 540, direct, "conformance"),
    ]


def parse(argv):
    names = [stage.name for stage in all_stages(False, [])[1:]]
    parser = argparse.ArgumentParser("tests/gpu/run.sh", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--stages", help=f"some of {','.join(names)} (default: all but {', '.join(ON_REQUEST)})")
    add("--logs", type=pathlib.Path, default="build/gpu/logs", help="(default: %(default)s)")
    add(
        "--limit",
        type=float,
        default=os.environ.get("LIMIT_SECONDS", "560"),
        help="seconds for the whole run (default: %(default)s)",
    )
    add("--patience", type=float, default=1, help="multiplies each stage's own limit")
    add("--simulate", action="store_true", help="rehearse on the simulator, with no GPU")
    args, rest = parser.parse_known_args(argv)
    usual = [name for name in names if name not in ON_REQUEST]
    args.stages = [name.strip() for name in args.stages.split(",")] if args.stages else usual
    if unknown := set(args.stages) - set(names):
        parser.error(f"there is no stage {min(unknown)!r}: choose from {', '.join(names)}")
    if not (args.limit > 0 and 0 < args.patience < float("inf")):
        parser.error("--limit and --patience must be positive numbers")
    return args, rest


def gpu_names():
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True, timeout=30).strip()
    except (OSError, subprocess.SubprocessError):
        return ""


def main(argv):
    args, pytest_arguments = parse(argv)
    hardware = "SIMULATED: this shows nothing about a real GPU" if args.simulate else gpu_names()
    if not hardware:
        print("There is no GPU here (nvidia-smi lists none), so no test was run.", file=sys.stderr)
        return 77
    if missing := [name for name in NEEDED if not importlib.util.find_spec(name)]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}: install them, or set PYTHON")
    try:
        record = Record(args.logs)
    except OSError as error:
        sys.exit(f"Cannot write the logs ({error}): give --logs another folder")
    record.say(f"{hardware}\njax {importlib.metadata.version('jax')}, logs in {args.logs}")

    shutil.rmtree(SITE, ignore_errors=True)
    env = os.environ | {
        "JAX_PLATFORMS": "cpu",  # The workers get the GPUs; pytest must not take their memory.
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]),
        "PYTHONPATH": os.pathsep.join([str(SITE), os.environ.get("PYTHONPATH", "tests")]),
        "PYTHONUNBUFFERED": "1",
        "XHOST_TEST_TIMEOUT": str(max(round(TEST_TIMEOUT * args.patience), 1)),
    }
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    stages = [
        dataclasses.replace(stage, seconds=stage.seconds * args.patience)
        for stage in all_stages(args.simulate, pytest_arguments)
        if stage.essential or stage.name in args.stages
    ]
    return 0 if run(stages, record, env, args.limit) else 1


if __name__ == "__main__":
    for number in signal.SIGINT, signal.SIGTERM:  # So that the running stage is ended too.
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    sys.exit(main(sys.argv[1:]))
