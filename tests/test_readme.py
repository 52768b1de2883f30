"""The README's example runs as written, and the docs point only at things that exist."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text()
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_example_runs(tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", README, re.S)
    arguments = shlex.split(re.search(r"`jax-xhost (run [^`]*)`", README)[1])
    (tmp_path / arguments[-1]).write_text(code)
    command = [sys.executable, "-m", "jax_xhost", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"received {1024 * 1024}" in done.stdout


def test_the_recipes_run(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.S)
    marked = (f"{block}print('recipe {number} ran')\n" for number, block in enumerate(blocks))
    (tmp_path / "recipes.py").write_text("".join(marked))
    command = [sys.executable, "-m", "jax_xhost", "run", "-n", "2", "recipes.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(" ran") == 2 * len(blocks) > 10


def test_links_and_make_targets_exist():
    makefile = (ROOT / "Makefile").read_text()
    for page in PAGES:
        text = page.read_text()
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", text):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
        for target in re.findall(r"(?:`|^)make ([a-z-]+)(?:`|  |$)", text, re.M):
            assert re.search(rf"^{target}:", makefile, re.M), f"{page.name} names make {target}"


@pytest.mark.parametrize("page", PAGES[1:], ids=lambda page: page.name)
def test_the_readme_lists_every_page(page):
    assert f"(docs/{page.name})" in README
