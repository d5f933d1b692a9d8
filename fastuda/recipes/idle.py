"""Settings that the user gave and that would change nothing."""

from collections.abc import Collection
from pathlib import Path

from fastuda.data.readers.packs import find_packs
from fastuda.methods.registry import idle_options
from fastuda.recipes.settings import Config
from fastuda.runtime.console import warn
from fastuda.runtime.errors import FastudaError

FOR_STEPS = {
    "steps",
    "batch_size",
    "warmup",
    "label_smoothing",
    "rebalance",
    "eval_every",
    "optimizer",
    "augment",
    "auto",
}


def refuse_idle_settings(given: Collection[str], config: Config) -> None:
    for key in idle_options(given, config.method):
        raise FastudaError(
            f"{key} would have no effect, as {key.partition('.')[0]} is not in the method {config.method}."
        )


def warn_of_idle_settings(given: Collection[str], config: Config) -> None:
    """These are harmless, and one command may serve runs with and without a use for them."""
    starts = [config.terms.get(name, {}).get("start") for name in config.term_names]
    given_data = filter(None, (*config.sources, config.target, config.test, config.target_labels))
    no_list = all(isinstance(data, Path) and data.is_dir() and not find_packs(data) for data in given_data)
    closed_form = config.takes_no_steps and f"{config.method} fits the head of a frozen backbone without steps"
    reasons = {
        "warmup": None not in starts and "every term has a start of its own",
        "rebalance": config.rebalance and not config.warmup and not any(starts) and "there is no warm-up",
        "optimizer.backbone_lr_scale": config.freeze_backbone and "the backbone is frozen",
        "augment.frozen_views": not config.freeze_backbone and "the backbone is not frozen",
        "pretrained": config.weights and "weights" not in given and "the recipe names a weights file",
        "root": no_list and "no data is a list",
        "replace_prefix": no_list and bool(config.replace_prefix) and "no data is a list",
    }
    reasons |= {key: closed_form for key in given if closed_form and key.partition(".")[0] in FOR_STEPS}
    for key, reason in reasons.items():
        if reason and key in given:
            warn(f"{key} has no effect, as {reason}.")
