"""The runner behind `make test-gpu`: whatever one stage does, the others and the logs survive."""

import pathlib
import sys

import pytest

from gpu import stages, visit
from gpu.stages import Record, Stage
from harness import ROUTES, eventually

HANGS = """
import os, signal, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
if os.fork() == 0:
    print(os.getpid(), file=open(os.environ["NCCL_DEBUG_FILE"], "w"), flush=True)
print("last words", flush=True)
time.sleep(600)
"""


def python(name, code, seconds=60, **options):
    return Stage(name, seconds, [sys.executable, "-S", "-c", code], **options)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(stages, "GRACE", 0.1)

    def verdicts(*listed, limit=600):
        good = stages.run(listed, Record(tmp_path), {}, limit)
        lines = (tmp_path / "summary.txt").read_text().splitlines()
        return good, [line[15:27].strip() for line in lines]

    return verdicts


def test_a_hang_loses_only_its_stage(run, tmp_path):
    listed = python("hangs", HANGS, seconds=2.5), python("fails", "1 / 0"), python("works", "")
    assert run(*listed) == (False, ["HUNG", "FAILED", "passed"])
    assert "last words" in (tmp_path / "stages.log").read_text()
    child = pathlib.Path("/proc", (tmp_path / "nccl.log").read_text().split()[-1], "cwd")
    eventually(lambda: not child.exists())


def test_the_whole_run_has_a_limit(run):
    listed = python("slow", "import time; time.sleep(600)"), python("late", "")
    assert run(*listed, limit=0.3) == (False, ["OUT OF TIME", "NOT RUN"])


def test_nothing_follows_a_failed_build(run):
    listed = python("build", "1 / 0", essential=True), python("smoke", "")
    assert run(*listed) == (False, ["FAILED", "NOT RUN"])


def test_skipping_everything_is_no_success(run):
    listed = python("build", "", essential=True), python("s", "print('== 3 skipped in 0.1s ==')")
    assert run(*listed) == (False, ["passed", "skipped"])
    assert run(*listed, python("works", ""))[0]


@pytest.mark.parametrize("simulate", [False, True])
def test_every_stage_names_routes_and_tests_that_exist(simulate):
    root = pathlib.Path(__file__).parents[2]
    words = [word for stage in visit.all_stages(simulate, []) for word in stage.command]
    routes = {word.removeprefix("--transport=") for word in words if "--transport=" in word}
    assert routes and all(ROUTES[name].gpu != simulate for name in routes)
    for path, _, name in (word.partition("::") for word in words if word.startswith("tests/")):
        assert (root / path).exists()
        assert not name or f"def {name}(" in (root / path).read_text()
