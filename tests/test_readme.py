"""The code in the README and the manual runs as written, and the docs leave nothing out."""

import contextlib
import inspect
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import jax_xhost
import jax_xhost.prometheus
from harness import ROUTES, manual, worker
from test_flax import import_nnx

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
README = (ROOT / "README.md").read_text()
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
GUIDES = [DOCS / "tutorial.md", *sorted(DOCS.glob("guides/*.md"))]
SHARP_BITS = DOCS / "sharp-bits.md"


def test_the_example_runs(tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", README, re.S)
    arguments = shlex.split(re.search(r"`jax-xhost (run [^`]*)`", README)[1])
    (tmp_path / arguments[-1]).write_text(code)
    command = [sys.executable, "-m", "jax_xhost", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"received {1024 * 1024}" in done.stdout


def guides_with(kind):
    """Each page that has programs of this kind, with those programs."""
    for page in GUIDES:
        if page.stem == "tunix":  # `make test-tunix` runs it.
            continue
        in_one_job = kind == "one job"
        programs = [p for p in manual.programs_of(page) if (manual.JOINS_A_JOB in p) == in_one_job]
        if programs:
            yield pytest.param(page, programs, id=page.stem)


@pytest.mark.parametrize(("page", "programs"), list(guides_with("one job")))
def test_a_guide_runs_in_one_job(page, programs, shared_group, tmp_path):
    size = manual.job_size_of(page)
    for program in programs:
        manual.run_together(shared_group(ROUTES["shm"], size), [program] * size, tmp_path)


@pytest.mark.parametrize(("page", "programs"), list(guides_with("separate jobs")))
def test_a_guide_runs_in_separate_jobs(page, programs, shared_group, tmp_path):
    if any("flax" in program for program in programs):
        import_nnx()
    manual.run_together(shared_group(ROUTES["shm"], 3, jobs=[1, 1, 1]), programs, tmp_path)


def sharp_bits():
    for section in SHARP_BITS.read_text().split("\n## ")[1:]:
        title = re.sub(r"\W+", "-", section.partition("\n")[0].lower()).strip("-")
        wrong, right = re.findall(r"```python\n(.*?)```", section, re.S)
        assert wrong.startswith("# Wrong") and right.startswith("# Right"), title
        yield pytest.param(wrong, id=f"{title}-wrong")
        yield pytest.param(right, id=f"{title}-right")


@pytest.mark.parametrize("block", list(sharp_bits()))
def test_a_sharp_bit_raises_what_it_says_and_nothing_else(block, shared_group):
    group, program = shared_group(ROUTES["shm"]), manual.blocks_of(SHARP_BITS)[0] + block
    promised = re.match(r"# Wrong: raises (\w+)", block)
    if not promised:
        group.run(lambda me: manual.execute(program))
        return

    def errors_raised(me):
        try:
            manual.execute(program)
        except Exception as error:
            if promised_name not in (kind.__name__ for kind in type(error).__mro__):
                raise
            return 1
        return 0

    def start_afresh(me):
        with contextlib.suppress(jax_xhost.TransferError):
            jax_xhost.shutdown()

    promised_name = promised[1]
    group.call(worker.begin, group.route)
    raised = sum(group.call(errors_raised))
    group.call(start_afresh)
    assert raised


def test_no_other_page_has_python_that_would_go_untested():
    """The architecture's one block only names the call that the text then follows."""
    tested = {ROOT / "README.md", SHARP_BITS, *GUIDES, DOCS / "architecture.md"}
    assert [page.name for page in PAGES if page not in tested and manual.blocks_of(page)] == []


def public_names():
    for module in (jax_xhost, jax_xhost.pjrt, jax_xhost.prometheus):
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                yield f"{module.__name__}.{name}", value


def undocumented(name, value):
    """The names and arguments, in it and among its own members, that no docstring describes."""
    if not (value.__doc__ or "").strip():
        yield name
    # Users get objects of the other classes from a function, and never call their constructors.
    if inspect.isfunction(value) or value in (jax_xhost.Publisher, jax_xhost.Subscriber):
        for argument in inspect.signature(value).parameters.keys() - {"self"}:
            if not re.search(rf"^ +{argument}: \S", value.__doc__ or "", re.M):
                yield f"{name}({argument})"
    if inspect.isclass(value):
        for key, member in vars(value).items():
            if key.startswith("_"):
                continue
            if inspect.isfunction(member) or isinstance(member, property):
                yield from undocumented(f"{name}.{key}", member)
        source = inspect.getsource(value)
        assigned = re.findall(r"(?:^    |self\.)([a-z]\w*)(?:: [^=\n]+)? = ", source, re.M)
        for attribute in set(assigned):
            if not re.search(rf"Attributes:.*\n +{attribute}: \S", value.__doc__ or "", re.S):
                yield f"{name}.{attribute}"


def test_every_public_name_and_argument_has_a_docstring():
    assert [gap for name, value in public_names() for gap in undocumented(name, value)] == []


def test_the_api_reference_has_every_public_name():
    listed = re.findall(r"^::: (\S+)", (DOCS / "python.md").read_text(), re.M)
    listed = [name for name in listed if ".tunix." not in name]  # `make test-tunix` checks those.
    assert sorted(listed) == sorted(name for name, _ in public_names())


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
    assert f"({page.relative_to(ROOT)})" in README
