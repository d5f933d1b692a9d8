"""The one rule for whether a folder holds the very run that is asked for."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fastuda.config import Config, flatten, make_config, read_toml
from fastuda.errors import FastudaError, some
from fastuda.runs import files
from fastuda.runs.folder import holds_run
from fastuda.storage import read_json, read_tensors, write_json, write_text

# Files are compared by content, so they may move.
PLACES = {"source", "target", "test", "root", "replace_prefix", "weights"}
# These change what is learnt by no more than rounding.
MAY_CHANGE = PLACES | {
    *("unlabelled_target", "checkpoint_every", "trackers", "cache"),
    *("fuse_backbone", "compile", "cuda_graphs", "loader", "decoder", "knn", "losses"),
}
WEIGHTS = "backbone's weights"
# These decide only the reported accuracy, so they may change until there is one.
SCORED_LABELS = "labels that it was scored on"
SCORED_COUNTS = "numbers of labels that it was scored on"


@dataclass(frozen=True)
class Stored:
    """What a folder says about its run. `inputs` describes each by a hash, and `automatic` names what `auto` picked.

    A run goes on under the rules of the version that it was `begun_in`. In version 1, deep images have their type's
    full scale, and a frozen backbone's views are drawn by position.
    """

    settings: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)
    automatic: list[str] = field(default_factory=list)
    resumed_from: list[int] = field(default_factory=list)
    begun_in: int = files.STATE_VERSION
    finished: bool = False


def read_stored(out: Path) -> Stored:
    if not (holds_run(out) and (out / files.CONFIG).exists()):
        return Stored()
    state, finished = read_json(out / files.STATE, files.STATE_VERSION), (out / files.METRICS).exists()
    inputs = state["data"]
    if finished and SCORED_LABELS not in inputs and (out / files.AFTER).exists():
        # Version 1 kept no hash of these labels, but its confusion matrix has their numbers.
        truth, _, counts = read_tensors(out / files.AFTER, files.SNAPSHOT_VERSION)[0]["confusion"].T
        inputs[SCORED_COUNTS] = str([int(count) for count in truth.bincount(counts) if count])
    return Stored(
        flatten(make_config(read_toml(out / files.CONFIG)).settings()),
        inputs,
        state.get("automatic", []),
        state["resumed_from"],
        state.get("begun_in", state["format_version"]),
        finished,
    )


def require_same_run(
    out: Path, stored: Stored, config: Config, automatic: Collection[str], inputs: Mapping[str, str]
) -> None:
    """A setting that is still `auto` agrees with any pick."""
    if not stored.settings:
        return
    start = f"{out} holds another finished run" if stored.finished else f"Cannot resume {out}"
    old, new = stored.settings, flatten(config.settings())
    free = MAY_CHANGE | ({"sync_batchnorm"} & set(automatic))  # that one follows the number of processes
    if WEIGHTS not in stored.inputs:  # then its path is all that is known of the file
        free -= {"weights"}
    if changed := [key for key in old | new if key not in free and new.get(key) not in (old.get(key), "auto")]:
        listed = some((f"{key} was {old.get(key)!r} and is now {new.get(key)!r}" for key in changed), len(changed))
        raise FastudaError(f"{start}: {listed}. Give the same settings, or a new --out.")

    for part in {**stored.inputs, **inputs}:
        scored = part in (SCORED_LABELS, SCORED_COUNTS)
        if (scored and not stored.finished) or ((scored or part == WEIGHTS) and part not in stored.inputs):
            continue
        if (before := stored.inputs.get(part, "none")) != (now := inputs.get(part, "none")):
            way_out = "`fastuda eval` scores it on the new ones" if scored else "Restore them, or give a new --out"
            raise FastudaError(f"{start}: the {part} have changed, from {before} to {now}. {way_out}.")


def record_start(out: Path, config: Config, stored: Stored) -> None:
    """The state comes first, as it is what marks the folder as a run."""
    state = {name: getattr(stored, name) for name in ("resumed_from", "automatic", "begun_in")}
    write_json(out / files.STATE, {"format_version": files.STATE_VERSION, "data": stored.inputs, **state})
    write_text(out / files.CONFIG, config.to_toml())
