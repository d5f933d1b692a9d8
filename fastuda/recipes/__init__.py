"""Recipes: any TOML file of settings, or one of the benchmarks' files in this folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from fastuda.config import Config, Section, flatten, read_toml, split_method, validate
from fastuda.data.reader import PathLike
from fastuda.errors import FastudaError, unknown

FOLDER = Path(__file__).parent
# LeCo's authors sum over a batch of 36 and average over the classes; fastuda averages over the batch.
LECO_BATCH = 36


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


def _read(recipe: PathLike) -> tuple[dict[str, Any], str]:
    """A recipe's contents, and the paper that it names after a colon."""
    if Path(recipe).is_file():
        return read_toml(Path(recipe)), ""
    name, _, paper = str(recipe).partition(":")
    files = {file.stem: file for file in FOLDER.glob("*.toml")}
    if name not in files:
        raise FastudaError(f"No such file: {recipe}") if Path(name).suffix else unknown("recipe", name, files)
    return read_toml(files[name]), paper


def read_benchmark(recipe: PathLike) -> Benchmark | None:
    section = _read(recipe)[0].get("benchmark")
    return validate(Benchmark, section, "benchmark.") if section else None


def recipe_settings(recipe: PathLike, given: Mapping[str, Any]) -> dict[str, Any]:
    """A recipe's settings under dotted keys, with the section of the paper that reports the given method."""
    contents, paper = _read(recipe)
    benchmark, papers = read_benchmark(recipe), contents.pop("paper", {})
    contents.pop("benchmark", None)
    settings = flatten(contents)
    chosen = settings | dict(given)
    # The papers' schedules are for fine-tuning, so a frozen backbone keeps its own unless a paper is named.
    frozen = str(chosen.get("freeze_backbone")).lower() in ("true", "1", "yes", "on")
    if benchmark is None or (frozen and not paper):
        return settings

    terms = split_method(chosen.get("method", Config.model_fields["method"].default))
    paper = paper or ("ncl" if "ncl" in terms else benchmark.source_only_paper if terms == ["source"] else "leco")
    if paper not in papers:
        raise unknown("paper", paper, papers)
    if paper == "leco" and benchmark.leco_lambda:
        base = next((term for term in terms if term in benchmark.leco_lambda), "mcc")
        settings["leco.weight"] = LECO_BATCH * benchmark.leco_lambda[base] / benchmark.classes
    return settings | flatten(papers[paper])
