"""Imports run one way."""

import ast
from graphlib import TopologicalSorter

from tests.support import ROOT

LOWEST_FIRST = [
    "errors text interrupts console threads storage outputs config backends vetting",
    "runs",
    "kernels",
    "losses memory data",
    "models",
    "pipelines",
    "methods",
    "evaluation",
    "training",
    "recipes",
    "api run sweeps checking reporting diagnosis demonstration",
    "cli __main__",
]
LEVELS = {part: level for level, parts in enumerate(LOWEST_FIRST) for part in parts.split()}


def imports():
    """Each module of the package, with the modules that it imports from."""
    files = {
        ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
        for file in (ROOT / "fastuda").rglob("*.py")
    }
    del files["fastuda"]  # it names the API, lazily
    return {
        module: {
            submodule if (submodule := f"{node.module}.{alias.name}") in files else node.module
            for node in ast.walk(ast.parse(file.read_text()))
            if isinstance(node, ast.ImportFrom)
            for alias in node.names
        }
        for module, file in files.items()
    }


def test_no_part_imports_a_higher_one():
    def level(module):
        return LEVELS[module.split(".")[1]] if module.startswith("fastuda.") else 0

    assert [
        (module, other) for module, others in imports().items() for other in others if level(other) > level(module)
    ] == []


def test_there_is_no_cycle():
    assert "fastuda.cli" in TopologicalSorter(imports()).static_order()


def test_only_training_knows_accelerate():
    users = {
        module.split(".")[1] for module, others in imports().items() if any("accelerate" in other for other in others)
    }
    assert users == {"training"}
