"""Turns the Python blocks of a page of the manual into programs, and runs them in workers.

A block whose first line is `# name.py` begins a program, and the blocks after it continue that. A
program that calls `jax.distributed.initialize()` runs as one job, of the size in the page's
`jax-xhost run -n`. The page's other programs run at the same time as each other, each as a job of
its own. A comment `# Prints "text"` is checked against the output.
"""

import contextlib
import os
import re
import secrets
from unittest import mock

import jax

from harness.group import free_address

JOINS_A_JOB = "jax.distributed.initialize()"
_PORTS = ("7000", "7001", "9100")


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)


def job_size_of(page):
    return int(re.search(r"jax-xhost run -n (\d+)", page.read_text())[1])


def programs_of(page):
    """The text of each program, once for each copy of it that the page says to start."""
    programs, copies = [], []
    for block in blocks_of(page):
        if header := re.match(r"# \w+\.py(: start two of these\.)?\n", block):
            programs.append("")
            copies.append(2 if header[1] else 1)
        assert programs, f"the first block of {page.name} must begin with `# name.py`"
        programs[-1] += block
    return [text for text, count in zip(programs, copies, strict=True) for _ in range(count)]


def execute(program):
    """Runs it as a script in this worker, which has joined its job already."""
    with mock.patch.object(jax.distributed, "initialize"):
        exec(compile(program, "<the manual>", "exec"), {"__name__": "__main__"})


def run_together(group, programs, folder):
    """Runs one program in each of the group's first workers, on free ports and in `folder`."""
    free = {port: free_address().rpartition(":")[2] for port in _PORTS}
    pattern = rf"\b({'|'.join(_PORTS)})\b"
    programs = [re.sub(pattern, lambda port: free[port[0]], text) for text in programs]
    environment = {"JAX_XHOST_SECRET": secrets.token_hex(16)}

    def body(me):
        with mock.patch.dict(os.environ, environment), contextlib.chdir(folder):
            if me.rank < len(programs):
                execute(programs[me.rank])

    assert len(group.run(body)) >= len(programs), "the page has more programs than there are jobs"
    output = "".join(group.output.values())
    for promised in re.findall(r'# Prints "([^"]*)"', "".join(programs)):
        assert promised in output, f"{promised!r} is not in:\n{output}"
