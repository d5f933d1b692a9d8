"""Owning a run folder: never overwrite, never share, and resume only the same run."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fastuda import layout
from fastuda.config import flatten, make_config, read_toml
from fastuda.data.cache import fingerprint
from fastuda.errors import FastudaError, some
from fastuda.storage import read_json, write_json, write_text
from fastuda.training.feed import Feed
from fastuda.training.job import Job

# Data is compared by content, so it may move. The others change what is learnt by no more than rounding.
MAY_CHANGE = {
    *("source", "target", "test", "root", "replace_prefix", "unlabelled_target"),
    *("checkpoint_every", "trackers", "cache", "fuse_backbone", "compile", "cuda_graphs"),
    *("loader", "decoder", "knn", "losses"),
}


def check_folder(out: Path, resume: bool) -> None:
    if out.exists() and not out.is_dir():
        raise FastudaError(f"--out {out} is a file. Give a new folder.")
    if (out / layout.CONFIG).exists():
        if not resume:
            raise FastudaError(f"{out} already holds a run. Give another --out, or add --resume to continue it.")
    elif out.exists() and any(not entry.name.startswith(".") for entry in out.iterdir()):
        raise FastudaError(f"{out} is not empty and holds no run. Give a new folder as --out.")


@contextmanager
def own_folder(out: Path, resume: bool) -> Iterator[None]:
    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(out / layout.LOCK).acquire(timeout=0)
    except Timeout:
        raise FastudaError(f"Another job is training in {out}. Wait for it, or give another --out.") from None
    with lock:
        check_folder(out, resume)
        yield


def stored_settings(out: Path) -> dict[str, Any]:
    return flatten(make_config(read_toml(out / layout.CONFIG)).settings()) if (out / layout.CONFIG).exists() else {}


def left_to_auto(out: Path) -> list[str]:
    """The settings that `config.toml` gives as they were picked, and that the user did not ask for."""
    state = read_json(out / layout.STATE, layout.STATE_VERSION) if (out / layout.STATE).exists() else {}
    return list(state.get("automatic", []))


def require_same_settings(out: Path, job: Job) -> None:
    if not (old := stored_settings(out)):
        return
    new = flatten(job.config.settings())
    free = MAY_CHANGE | (job.automatic & {"sync_batchnorm"})  # it follows the number of processes
    changed = [key for key in old | new if key not in free and old.get(key) != new.get(key)]
    if changed:
        listed = some((f"{key} was {old.get(key)!r} and is now {new.get(key)!r}" for key in changed), len(changed))
        raise FastudaError(f"Cannot resume {out} with other settings: {listed}.")


def describe_data(feed: Feed, classes: tuple[str, ...]) -> dict[str, str]:
    described = {
        f"{role} images": f"{len(domain.paths)} files with hash {domain.content}"
        for role, domain in zip(("source", "target", "test"), feed.store.domains, strict=False)
    }
    return described | {"source labels": f"{len(classes)} classes with hash {fingerprint(classes, feed.labels)}"}


def require_same_data(out: Path, data: dict[str, str]) -> list[int]:
    """Returns the steps that the run has resumed from so far."""
    if not (out / layout.STATE).exists():
        return []
    state = read_json(out / layout.STATE, layout.STATE_VERSION)
    for part in state["data"] | data:
        if (old := state["data"].get(part, "none")) != (new := data.get(part, "none")):
            raise FastudaError(f"Cannot resume {out}: the {part} have changed, from {old} to {new}.")
    return list(state["resumed_from"])


def record_start(out: Path, job: Job, data: dict[str, str], resumed_from: list[int]) -> None:
    write_text(out / layout.CONFIG, job.config.to_toml())
    state = {"data": data, "resumed_from": resumed_from, "automatic": sorted(job.automatic)}
    write_json(out / layout.STATE, {"format_version": layout.STATE_VERSION, **state})
