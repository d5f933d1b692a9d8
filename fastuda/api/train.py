"""`fastuda.train`: from layered settings to a finished run."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from fastuda.api.lifecycle import run_training
from fastuda.api.run import Run, load
from fastuda.data.memory import Data
from fastuda.methods.plugins import Plugins, load_plugins
from fastuda.models.backbone import CUSTOM_BACKBONE
from fastuda.recipes import recipe_settings
from fastuda.recipes.idle import refuse_idle_settings, warn_of_idle_settings
from fastuda.recipes.settings import Config, completed, make_config
from fastuda.runs.folder import RunFolder
from fastuda.runs.identity import PLACES, Stored
from fastuda.runtime.console import say
from fastuda.runtime.sections import flatten, is_on
from fastuda.runtime.storage import PathLike, user_path, utf8_path


def train(
    source: Data = None,
    target: Data = None,
    *,
    out: PathLike,
    recipe: PathLike | None = None,
    backbone: str | nn.Module | None = None,
    resume: bool = False,
    plugin: Plugins = (),
    **settings: Any,
) -> Run:
    """Adapt a model from labelled `source` images to unlabelled `target` images, and write it to `out`.

    `settings` are the keys of `config.toml`, such as `method="mcc+leco"`, `steps=400` or `ncl={"k": 3}`. They override
    the `recipe`. `backbone` is a timm name, or a module that maps images to feature vectors and is trained in place.
    `source` may be a list of several, and `plugin` names files or modules with terms and methods of your own.
    """
    load_plugins(plugin)
    folder = utf8_path(user_path(out))
    module = backbone if isinstance(backbone, nn.Module) else None
    given = flatten(
        {"source": source, "target": target, "backbone": backbone if module is None else CUSTOM_BACKBONE} | settings
    )
    stored = RunFolder(folder).stored(completed) if resume else Stored()
    if recipe is None and _continues(stored, given):
        recipe = RunFolder(folder).config_file
        given = dict.fromkeys(stored.automatic, "auto") | given
    config = layered_config(recipe, given, stored)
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
    places = np.hstack([stored.settings.get("source", []), stored.settings["target"]]).tolist()
    return only_places and not all(map(os.path.exists, places))


def _for_ncl(settings: dict[str, Any]) -> list[str]:
    return [key for key, value in settings.items() if key.startswith("ncl.") or (key == "rebalance" and is_on(value))]


def layered_config(recipe: PathLike | None, given: dict[str, Any], stored: Stored | None = None) -> Config:
    """The defaults, under a recipe, under the dotted settings that the user gave. `stored` is the run to resume."""
    settings = (recipe_settings(recipe, given) if recipe else {}) | given
    if stored and stored.begun_in == 1:  # these defaults have changed since, and its command must still resume it
        settings = {key: stored.settings[key] for key in ("method", "backbone", "holdout")} | settings
    implying = [] if "method" in settings else _for_ncl(settings)
    settings |= {"method": "ncl"} if implying else {}
    if "init" in settings:
        earlier = load(settings["init"]).files.settings()
        settings = {key: earlier[key] for key in ("backbone", "image_size")} | settings
    config = make_config(settings)
    refuse_idle_settings(given, config)
    if implying and config.term_options():  # which refuses a bad option first
        say(f"The method is ncl, since {implying[0]} is given and auto has no use for it.")
    return config
