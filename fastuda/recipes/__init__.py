"""Recipes: any TOML file of settings, or one of the benchmarks' files in this folder."""

from collections.abc import Mapping
from itertools import permutations
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from fastuda.methods.registry import AUTO, known_terms, not_loaded, split_method, staged_method
from fastuda.runs.files import read_toml
from fastuda.runtime.errors import FastudaError, unknown
from fastuda.runtime.sections import Section, flatten, is_on, validate
from fastuda.runtime.storage import PathLike, user_path

FOLDER = Path(__file__).parent
# LeCo's authors sum over a batch of 36 and average over the classes; fastuda averages over the batch.
LECO_BATCH = 36
PAPERS = {"ncl", "leco"}


class Benchmark(Section):
    """A recipe's `[benchmark]` section. A domain lists the places where it may be, below the data set's folder."""

    classes: int
    metric: Literal["accuracy", "mean_class_accuracy"] = "accuracy"
    domains: dict[str, list[str]]
    tests: dict[str, list[str]] = Field(default_factory=dict)
    tasks: list[str] = Field(default_factory=list)  # default: every ordered pair
    source_only_paper: str = "ncl"
    leco_lambda: dict[str, float] = Field(default_factory=dict)
    published: dict[str, float] = Field(default_factory=dict)
    published_tasks: dict[str, dict[str, float]] = Field(default_factory=dict)

    @property
    def task_names(self) -> list[str]:
        return self.tasks or [":".join(pair) for pair in permutations(self.domains, 2)]


def _read(recipe: PathLike) -> tuple[dict[str, Any], str]:
    """A recipe's contents, and the paper that it names after a colon."""
    if user_path(recipe).is_file():
        return read_toml(user_path(recipe)), ""
    name, _, paper = str(recipe).partition(":")
    files = {file.stem: file for file in FOLDER.glob("*.toml")}
    if name not in files:
        raise FastudaError(f"No such file: {recipe}") if Path(name).suffix else unknown("recipe", name, files)
    return read_toml(files[name]), paper


def read_benchmark(recipe: PathLike) -> Benchmark | None:
    section = _read(recipe)[0].get("benchmark")
    return None if section is None else validate(Benchmark, section, "benchmark.")


def _check_sections(contents: Mapping[str, Any]) -> None:
    known = ["optimizer", "augment", *known_terms()]
    for name, value in contents.items():
        if isinstance(value, Mapping) and name not in known:
            raise not_loaded("section", name, known)


def recipe_settings(recipe: PathLike, given: Mapping[str, Any]) -> dict[str, Any]:
    """A recipe's settings under dotted keys, with the section of the paper that reports the given method."""
    contents, paper = _read(recipe)
    benchmark = read_benchmark(recipe)
    papers = contents.pop("paper", {}) if benchmark else {}  # elsewhere, nothing would ever pick one
    contents.pop("benchmark", None)
    for name in papers.keys() - PAPERS:
        raise unknown("paper", name, PAPERS)
    for section in (contents, *papers.values()):
        _check_sections(section)
    settings = flatten(contents)
    if "warmup" in given:
        # A stored config spells out the start that each term took from its warm-up.
        taken = [key for key in settings if key.endswith(".start") and settings[key] == settings.get("warmup")]
        settings = {key: value for key, value in settings.items() if key not in taken}
    chosen = settings | dict(given)
    # The papers' schedules are for fine-tuning, so a frozen backbone keeps its own unless a paper is named.
    frozen = is_on(chosen.get("freeze_backbone"))
    if benchmark is None or (frozen and not paper):
        return settings

    settings.setdefault("method", "ncl")  # a paper's recipe is for its own method
    terms = split_method(method := chosen.get("method", settings["method"]))
    if terms == [AUTO] and not paper:
        return settings
    if not paper and ("ncl" in terms or staged_method(method)):  # LeCo's schedule has no warm-up
        paper = "ncl"
    paper = paper or (benchmark.source_only_paper if terms == ["source"] else "leco")
    if paper not in papers:
        raise unknown("paper", paper, papers)
    if paper == "leco" and benchmark.leco_lambda:
        base = next((term for term in terms if term in benchmark.leco_lambda), "mcc")
        settings["leco.weight"] = LECO_BATCH * benchmark.leco_lambda[base] / benchmark.classes
    return settings | flatten(papers[paper])
