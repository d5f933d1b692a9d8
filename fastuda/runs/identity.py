"""The one rule for whether a folder holds the very run that is asked for."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from fastuda.runs import files
from fastuda.runtime.errors import FastudaError, some

# Files are compared by content, so they may move.
PLACES = {"source", "target", "test", "target_labels", "init", "root", "replace_prefix", "weights"}
# These change what is learnt by no more than rounding.
MAY_CHANGE = PLACES | {
    *("unlabelled_target", "checkpoint_every", "eval_every", "trackers", "cache"),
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
    full scale, a frozen backbone's views are drawn by position, and its `source` head is trained in steps.
    """

    settings: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)
    automatic: list[str] = field(default_factory=list)
    resumed_from: list[int] = field(default_factory=list)
    begun_in: int = files.STATE_VERSION
    finished: bool = False


class Asked(NamedTuple):
    """The run that is asked for, in the same terms."""

    settings: dict[str, Any]
    inputs: dict[str, str]
    automatic: frozenset[str]


def require_same_run(out: Path, stored: Stored, asked: Asked) -> None:
    """A setting that is still `auto` agrees with any pick."""
    if not stored.settings:
        return
    start = f"{out} holds another finished run" if stored.finished else f"Cannot resume {out}"
    old, new, inputs = stored.settings, asked.settings, asked.inputs
    free = MAY_CHANGE | ({"sync_batchnorm"} & asked.automatic)  # that one follows the number of processes
    if WEIGHTS not in stored.inputs:  # then its path is all that is known of the file
        free -= {"weights"}
    free |= {key for key in asked.automatic if new[key] == "auto"}
    if changed := [key for key in old | new if key not in free and new.get(key) != old.get(key)]:
        listed = some((f"{key} was {old.get(key)!r} and is now {new.get(key)!r}" for key in changed), len(changed))
        raise FastudaError(f"{start}: {listed}. Give the same settings, or a new --out.")

    for part in {**stored.inputs, **inputs}:
        scored = part in (SCORED_LABELS, SCORED_COUNTS)
        if (scored and not stored.finished) or ((scored or part == WEIGHTS) and part not in stored.inputs):
            continue
        if (before := stored.inputs.get(part, "none")) != (now := inputs.get(part, "none")):
            way_out = "`fastuda eval` scores it on the new ones" if scored else "Restore them, or give a new --out"
            raise FastudaError(f"{start}: the {part} have changed, from {before} to {now}. {way_out}.")
