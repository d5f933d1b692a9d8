"""Recipes: a TOML file of settings, or one of the benchmarks' files in this folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastuda.config import flatten, read_toml
from fastuda.data.reader import PathLike
from fastuda.errors import FastudaError


def recipe_settings(recipe: PathLike, given: Mapping[str, Any]) -> dict[str, Any]:
    """A recipe's settings under dotted keys."""
    if not Path(recipe).is_file():
        raise FastudaError(f"No such recipe: {recipe}")
    return flatten(read_toml(Path(recipe)))
