"""`fastuda.train`: from layered settings to a finished run."""

from pathlib import Path
from typing import Any

from torch import nn

from fastuda import layout
from fastuda.config import CUSTOM_BACKBONE, Config, flatten, make_config
from fastuda.data.reader import PathLike
from fastuda.errors import FastudaError
from fastuda.methods.registry import idle_options
from fastuda.recipes import recipe_settings
from fastuda.run import Run
from fastuda.training.folder import left_to_auto
from fastuda.training.train import run_training


def train(
    source: PathLike | None = None,
    target: PathLike | None = None,
    *,
    out: PathLike,
    recipe: PathLike | None = None,
    backbone: str | nn.Module | None = None,
    resume: bool = False,
    **settings: Any,
) -> Run:
    """Adapt a model from labelled `source` images to unlabelled `target` images, and write it to `out`.

    `settings` are the keys of `config.toml`, such as `method="mcc+leco"`, `steps=400` or `ncl={"k": 3}`. They override
    the `recipe`. `backbone` is a timm name, or a module that maps images to feature vectors and is trained in place.
    """
    folder = Path(out).expanduser().absolute()
    module = backbone if isinstance(backbone, nn.Module) else None
    given = flatten(
        {"source": source, "target": target, "backbone": backbone if module is None else CUSTOM_BACKBONE} | settings
    )
    if resume and recipe is None and "source" not in given and (folder / layout.CONFIG).exists():
        recipe = folder / layout.CONFIG
        given = dict.fromkeys(left_to_auto(folder), "auto") | given
    run_training(layered_config(recipe, given), folder, resume, module)
    return Run(folder, module)


def layered_config(recipe: PathLike | None, given: dict[str, Any]) -> Config:
    """The defaults, under a recipe, under the dotted settings that the user gave."""
    config = make_config((recipe_settings(recipe, given) if recipe else {}) | given)
    for key in idle_options(given, config.method):
        raise FastudaError(
            f"{key} would have no effect, as {key.partition('.')[0]} is not in the method {config.method}."
        )
    return config
