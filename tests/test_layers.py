"""Imports run one way, and the engine knows no method."""

import ast
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest

from fastuda.methods.registry import known_terms
from tests.support import ROOT

PARTS = [
    *("__main__", "cli", "api", "recipes", "runs", "training", "evaluation", "methods"),
    *("loaders", "data", "models", "losses", "memory", "kernels", "runtime"),
]
FILES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts): file.read_text()
    for file in (ROOT / "fastuda").rglob("*.py")
}
MODULES = {name.removesuffix(".__init__") for name in FILES}


def imported(module, code):
    """Every way to import, at any depth: the module that each name comes from."""
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from (inner if (inner := f"{base}.{alias.name}") in MODULES else base for alias in node.names)
        elif isinstance(node, ast.Constant) and node.value in MODULES - {"fastuda"}:  # for import_module or python -m
            yield node.value


def upward(module, code):
    def place(name):
        return PARTS.index(name.split(".")[1] if "." in name else "api")  # the package itself offers the API

    own = (other for other in imported(module, code) if other.partition(".")[0] == "fastuda")
    return [other for other in own if place(other) < place(module)]


def test_the_package_has_these_parts_and_no_loose_module():
    assert {name.split(".")[1] for name in FILES} == {"__init__", *PARTS}


def test_no_part_imports_a_higher_one():
    found = {name: upward(name, code) for name, code in FILES.items() if name != "fastuda.__init__"}
    assert {name: others for name, others in found.items() if others} == {}


@pytest.mark.parametrize(
    "line",
    [
        "from fastuda.training.step import Step",
        "import fastuda.training.step",
        "from fastuda import training",
        "from fastuda import train",
        "import fastuda",
        "from ..training import step",
        "def later(): import_module('fastuda.training.step')",
    ],
)
def test_each_way_to_import_upward_is_seen(line):
    assert upward("fastuda.data.store", line)


def test_there_is_no_cycle():
    graph = {
        name.removesuffix(".__init__"): set(imported(name, code))
        for name, code in FILES.items()
        if name not in ("fastuda.__init__", "fastuda.api.backends.isolation")  # these name modules to run later
    }
    assert "fastuda.cli" in TopologicalSorter(graph).static_order()


def test_only_training_knows_accelerate():
    users = {name.split(".")[1] for name, code in FILES.items() if "accelerate" in " ".join(imported(name, code))}
    assert users == {"training"}


def test_the_engine_names_no_method_term_or_stream():
    names = {"source", "target", "weak", "strong", "rebalance", "warmup", *known_terms()}
    for module, code in FILES.items():
        if module.startswith("fastuda.training."):
            code = re.sub(r'["`]auto["`]', "", code) if module.endswith("optimizer") else code  # a value of its setting
            assert not names & set(re.findall("[a-z]+", code.lower().replace("thread(target=", ""))), module
