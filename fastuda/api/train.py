"""`fastuda.train`: from layered settings to a finished run."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fastuda.api.lifecycle import run_training
from fastuda.api.run import Run
from fastuda.data.memory import Data
from fastuda.models.backbone import CUSTOM_BACKBONE
from fastuda.recipes import recipe_settings
from fastuda.recipes.idle import refuse_idle_settings, warn_of_idle_settings
from fastuda.recipes.settings import Config, completed, make_config
from fastuda.runs.folder import RunFolder
from fastuda.runs.identity import PLACES, Stored
from fastuda.runtime.console import say
from fastuda.runtime.sections import flatten
from fastuda.runtime.storage import PathLike, user_path, utf8_path


def train(
    source: Data = None,
    target: Data = None,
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
    folder = utf8_path(user_path(out))
    module = backbone if isinstance(backbone, nn.Module) else None
    given = flatten(
        {"source": source, "target": target, "backbone": backbone if module is None else CUSTOM_BACKBONE} | settings
    )
    if resume and recipe is None and _continues(stored := RunFolder(folder).stored(completed), given):
        recipe = RunFolder(folder).config_file
        given = dict.fromkeys(stored.automatic, "auto") | given
    config = layered_config(recipe, given)
    warn_of_idle_settings(given, config)
    if not train_into(folder, config, resume, module):
        say(f"{folder} is already finished.")
    return Run(folder, module)


def train_into(folder: Path, config: Config, resume: bool, module: nn.Module | None = None) -> bool:
    """Whether there was work to do. It sets aside the caller's `no_grad` and autocast."""
    with torch.inference_mode(False), torch.enable_grad(), ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            stack.enter_context(torch.autocast(device, enabled=False))
        return run_training(config, RunFolder(folder), resume, module)


def _continues(stored: Stored, given: dict[str, Any]) -> bool:
    """Whether the settings are to come from the stored run: the user gave no data, or only where it has moved to."""
    if not stored.settings or "source" not in given:
        return bool(stored.settings)
    only_places = given.keys() - {"backbone"} <= PLACES and given.get("backbone") in (None, stored.settings["backbone"])
    return only_places and not all(Path(stored.settings[role]).exists() for role in ("source", "target"))


def layered_config(recipe: PathLike | None, given: dict[str, Any]) -> Config:
    """The defaults, under a recipe, under the dotted settings that the user gave."""
    config = make_config((recipe_settings(recipe, given) if recipe else {}) | given)
    refuse_idle_settings(given, config)
    return config
