"""Each folder imports only from those below it, and no files import each other in a circle."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE, PLUGIN = ROOT / "python/jax_xhost", ROOT / "plugin"

# Lowest first.
PYTHON_LAYERS = [
    "_base",
    "_tree",
    "_plan",
    "_memory",
    "_runtime",
    "_link",
    "_publishing",
    ".",
    "tunix",
    "cli",
]
CPP_LAYERS = ["base", "net", "memory", "transport", "connect", "engine", "pjrt", "bindings"]


def python_imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def file_of(name):
    """The file that defines a dotted name of the package; None for the native module's."""
    path = PACKAGE.parent.joinpath(*name.split("."))
    for module in path, path.parent:
        for candidate in module.with_suffix(".py"), module / "__init__.py":
            if candidate.is_file() and "_native" not in path.parts:
                return candidate.relative_to(PACKAGE)
    return None


def python_graph():
    return {
        path.relative_to(PACKAGE): {
            file
            for name in python_imports(path)
            if name.startswith("jax_xhost") and (file := file_of(name))
        }
        for path in PACKAGE.rglob("*.py")
        if path.name != "__main__.py"
    }


def cpp_graph():
    return {
        path.relative_to(PLUGIN): {
            Path(name)
            for name in re.findall(r'^#include "(.+)"', path.read_text(), re.MULTILINE)
            if name != "jax_xhost/extension.h"
        }
        for layer in set(PLUGIN.iterdir()) - {PLUGIN / "include"}
        for path in layer.rglob("*.[hc]*")
    }


@pytest.mark.parametrize(
    ("read", "layers"), [(python_graph, PYTHON_LAYERS), (cpp_graph, CPP_LAYERS)], ids=["py", "c++"]
)
def test_imports_go_downward(read, layers):
    def level(path):
        return layers.index(path.parts[0] if len(path.parts) > 1 else ".")

    graph = read()
    edges = [(path, target) for path, targets in graph.items() for target in targets]
    assert {level(path) for path, _ in edges} == set(range(len(layers)))
    assert [edge for edge in edges if level(edge[0]) < level(edge[1])] == []
    graphlib.TopologicalSorter(graph).prepare()


def test_the_tunix_adapter_uses_only_public_names():
    used = {
        target
        for path, targets in python_graph().items()
        for target in targets
        if path.parts[0] == "tunix" and target.parts[0] != "tunix"
    }
    assert used == {Path("__init__.py")}


def test_only_the_extension_knows_of_nccl():
    users = {
        path.parts[0]
        for path, targets in cpp_graph().items()
        if "nccl" not in path.parts and any("nccl" in target.parts for target in targets)
    }
    assert users == {"pjrt"}


def test_one_module_imports_what_is_private_to_jax():
    users = {
        path.name
        for path in PACKAGE.rglob("*.py")
        if any(name.startswith(("jax._src", "jaxlib.")) for name in python_imports(path))
    }
    assert users == {"_compat.py"}
