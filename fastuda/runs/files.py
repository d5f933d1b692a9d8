"""The files of a run folder, and the version of each."""

import tomllib
from pathlib import Path
from typing import Any

from fastuda.runtime.errors import FastudaError
from fastuda.runtime.storage import check_version

CONFIG = "config.toml"
MODEL = "model.safetensors"
METRICS = "metrics.json"  # written last: a run that has it is finished
LOG = "log.jsonl"
STATE = "state.json"
BEFORE = "before.safetensors"
AFTER = "after.safetensors"
SOURCE = "source.safetensors"
CHECKPOINTS = "checkpoints"
LOCK = ".lock"

CONFIG_VERSION = 1
MODEL_VERSION = 2
CHECKPOINT_VERSION = 2
METRICS_VERSION = 2  # covers LOG too
STATE_VERSION = 2
SNAPSHOT_VERSION = 2  # of BEFORE and AFTER
SOURCE_VERSION = 1


def read_toml(path: Path) -> dict[str, Any]:
    """A run's settings, or a recipe, which has the same form."""
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise FastudaError(f"{path} is not valid UTF-8 TOML: {error}.") from error
    check_version(path, settings.pop("format_version", CONFIG_VERSION), CONFIG_VERSION)
    return settings
