"""Runs a sweep's entries, one at a time on each GPU."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

import torch

from fastuda import layout
from fastuda.api import layered_config, train
from fastuda.config import Config, flatten
from fastuda.console import say
from fastuda.data.reader import PathLike
from fastuda.errors import FastudaError, Interrupted
from fastuda.methods.registry import term_options
from fastuda.run import Run
from fastuda.sweeps.grid import Entry


def visible_gpus() -> list[str]:
    count = torch.cuda.device_count()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else [str(number) for number in range(count)]


def _is_finished(folder: Path, config: Config) -> bool:
    """Whether `folder` holds this very run, finished. If it holds another, training will name the difference."""
    if not (folder / layout.METRICS).exists():
        return False
    stored = flatten(Run(folder).config.settings())
    terms = {name: options.model_dump() for name, options in term_options(config).items()}
    wanted = flatten(config.model_copy(update={"terms": terms}).settings())
    return all(value in ("auto", stored.get(key)) for key, value in wanted.items())


def run_entries(entries: list[Entry], recipe: PathLike | None, out: Path) -> dict[Path, str]:
    """Finish every run that can be finished. Returns the error of each that cannot."""
    pending = [each for each in entries if not _is_finished(each.folder(out), layered_config(recipe, each.settings))]
    say(f"{len(entries)} runs, of which {len(entries) - len(pending)} are finished.")
    failures: dict[Path, str] = {}
    gpus = visible_gpus()
    free: SimpleQueue[str] = SimpleQueue()
    for gpu in gpus:
        free.put(gpu)

    def in_child(entry: Entry, folder: Path) -> None:
        words = [sys.executable, "-m", "fastuda", "train", "--resume", f"--out={folder}"]
        words += [f"--recipe={recipe}"] if recipe else []
        for key, value in entry.settings.items():
            if key == "replace_prefix":
                words += [f"--replace-prefix={swap}" for swap in ([value] if isinstance(value, str) else value)]
            else:
                words.append(f"--set={key}={','.join(value) if isinstance(value, list | tuple) else value}")
        gpu = free.get()
        try:
            done = subprocess.run(words, env=os.environ | {"CUDA_VISIBLE_DEVICES": gpu}, capture_output=True, text=True)
        finally:
            free.put(gpu)
        if done.returncode:
            raise FastudaError(done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}")

    def run(number: int, entry: Entry) -> None:
        folder = entry.folder(out)
        say(f"[{number}/{len(pending)}] {entry.task}, {entry.row}, seed {entry.seed}")
        try:
            if len(gpus) > 1:
                in_child(entry, folder)
            else:
                torch.compiler.reset()  # or the runs would use up one budget of recompilations
                train(out=folder, recipe=recipe, resume=True, **entry.settings)
        except Interrupted:
            raise
        except FastudaError as error:
            failures[folder] = str(error)
            say(f"Failed: {error}")

    numbers = range(1, len(pending) + 1)
    if len(gpus) > 1:
        with ThreadPoolExecutor(len(gpus)) as pool:
            list(pool.map(run, numbers, pending))
    else:
        list(map(run, numbers, pending))
    return failures
