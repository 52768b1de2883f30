"""The simulated driver and NCCL keep their own rules, and report each one that is broken."""

import os
import pathlib
import re
import subprocess
import sys

import pytest

import sim

_TESTS = pathlib.Path(__file__).parent
# Read, not imported: importing it loads the simulated driver into this process.
_RULES = re.findall(r"^def (rule_\w+)", (_TESTS / "sim" / "rules.py").read_text(), re.MULTILINE)


@pytest.mark.parametrize("rule", _RULES)
def test_rule(rule):
    done = subprocess.run(
        [sys.executable, "-m", "sim.rules", rule],
        cwd=_TESTS,
        env=os.environ | sim.environment(),
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode == 0, done.stderr
