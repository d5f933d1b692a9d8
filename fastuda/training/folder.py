"""Owning a run folder: never overwrite, never share, and resume only the same run."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fastuda import layout
from fastuda.config import Config, flatten, make_config, read_toml
from fastuda.data.cache import fingerprint
from fastuda.errors import FastudaError, some
from fastuda.storage import read_json, write_json, write_text
from fastuda.training.feed import Feed

# Data is compared by content, so it may move. The others do not change what is learnt.
MAY_CHANGE = {
    *("source", "target", "test", "root", "replace_prefix", "unlabelled_target"),
    *("checkpoint_every", "trackers", "cache", "fuse_backbone", "compile", "cuda_graphs"),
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


def require_same_settings(out: Path, config: Config) -> None:
    if not (out / layout.CONFIG).exists():
        return
    old, new = flatten(make_config(read_toml(out / layout.CONFIG)).settings()), flatten(config.settings())
    changed = [key for key in old | new if key not in MAY_CHANGE and old.get(key) != new.get(key)]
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


def record_start(out: Path, config: Config, data: dict[str, str], resumed_from: list[int]) -> None:
    write_text(out / layout.CONFIG, config.to_toml())
    write_json(out / layout.STATE, {"format_version": layout.STATE_VERSION, "data": data, "resumed_from": resumed_from})
