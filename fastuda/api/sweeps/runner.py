"""Runs a sweep's entries, one at a time on each GPU."""

import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

import torch

from fastuda.api.sweeps.grid import Entry
from fastuda.api.train import layered_config, train_into
from fastuda.data.memory import in_memory, several
from fastuda.methods.plugins import listed
from fastuda.recipes.settings import completed
from fastuda.runs.folder import RunFolder
from fastuda.runtime.console import say
from fastuda.runtime.errors import FastudaError, Interrupted
from fastuda.runtime.storage import PathLike

ROLES = ("source", "target", "test", "target_labels")


def visible_gpus() -> list[str]:
    count = torch.cuda.device_count()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else [str(number) for number in range(count)]


def run_entries(
    entries: list[Entry], recipe: PathLike | None, out: Path, plugins: Sequence[str] = ()
) -> dict[Path, str]:
    """Finish every run that can be finished. Returns the error of each that cannot."""
    pending = [each for each in entries if not RunFolder(each.folder(out)).finished]
    say(f"{len(entries)} runs, of which {len(entries) - len(pending)} are finished.")
    failures: dict[Path, str] = {}
    given = (each.settings[role] for each in entries for role in ROLES if role in each.settings)
    data = (each for one in given for each in (one if several(one) else [one]))
    gpus = [] if any(in_memory(each, "data") for each in data) else visible_gpus()  # a child cannot be given those
    free: SimpleQueue[str] = SimpleQueue()
    for gpu in gpus:
        free.put(gpu)

    def in_child(entry: Entry, folder: Path) -> None:
        words = [sys.executable, "-m", "fastuda", "train", "--resume", f"--out={folder}"]
        words += [f"--recipe={recipe}"] if recipe else []
        for key, value in (entry.settings | {"plugin": plugins}).items():
            if key in ("source", "replace_prefix", "plugin"):
                words += [f"--{key.replace('_', '-')}={each}" for each in listed(value)]
            else:
                words.append(f"--set={key}={','.join(map(str, value)) if isinstance(value, list | tuple) else value}")
        gpu = free.get()
        try:
            done = subprocess.run(
                words, env=os.environ | {"CUDA_VISIBLE_DEVICES": gpu}, capture_output=True, errors="replace"
            )
        finally:
            free.put(gpu)
        if done.returncode:
            raise FastudaError(done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}")

    def run(number: int | None, entry: Entry) -> None:
        """A finished run has no number. Training then only checks that it is the very run asked for."""
        folder = entry.folder(out)
        if number:
            say(f"[{number}/{len(pending)}] {entry.task}, {entry.row}, seed {entry.seed}")
        try:
            if number and len(gpus) > 1:
                in_child(entry, folder)
            else:
                torch.compiler.reset()  # or the runs would use up one budget of recompilations
                config = layered_config(recipe, entry.settings, RunFolder(folder).stored(completed))
                train_into(folder, config, resume=True)
        except Interrupted:
            raise
        except FastudaError as error:
            failures[folder] = str(error)
            say(f"Failed: {error}")

    for entry in entries:
        if entry not in pending:
            run(None, entry)
    numbers = range(1, len(pending) + 1)
    if len(gpus) > 1:
        with ThreadPoolExecutor(len(gpus)) as pool:
            try:
                list(pool.map(run, numbers, pending))
            finally:
                pool.shutdown(cancel_futures=True)  # after Ctrl-C, no further run starts
    else:
        list(map(run, numbers, pending))
    return failures
