"""What a run keeps as it goes: its log, and checkpoints that are atomic, checksummed and free of pickle."""

import json
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from fastuda.runs import files
from fastuda.runtime.console import warn
from fastuda.runtime.errors import FastudaError
from fastuda.runtime.storage import DamagedFile, read_tensors, write_tensors, write_text

KEPT = 2


class Checkpoint(NamedTuple):
    tensors: dict[str, Tensor]
    header: dict[str, Any]


def require_finite(tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise FastudaError(f"{name} is not finite, so nothing was saved. Try a lower optimizer.lr.")


def _migrated(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """In version 1, the engine kept the predictions that `rebalance` goes by."""
    moved = {"plan.warm_up_predictions": "model.terms.rebalance.predictions"}
    return {moved.get(name, name): tensor for name, tensor in tensors.items()}


class Journal:
    def __init__(self, run: Path) -> None:
        self.folder, self.log_file = run / files.CHECKPOINTS, run / files.LOG
        self._writer = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def start_log(self, rows: Iterable[Mapping[str, Any]]) -> None:
        write_text(self.log_file, "".join(json.dumps(row) + "\n" for row in rows))

    def log(self, row: Mapping[str, Any]) -> None:
        if self._pending and self._pending.done():
            self.wait()  # raises the error of a write that has failed
        with self.log_file.open("a") as file:
            file.write(json.dumps(row) + "\n")

    def _files(self) -> list[Path]:
        return sorted(self.folder.glob(f"step-{'[0-9]' * 10}.safetensors"))

    def latest(self) -> Checkpoint | None:
        """The newest intact checkpoint."""
        found = self._files()
        for file in reversed(found):
            try:
                tensors, header = read_tensors(file, files.CHECKPOINT_VERSION)
                return Checkpoint(_migrated(tensors), header)
            except DamagedFile as error:
                warn(f"{error} Trying the checkpoint before it.")
        if found:
            raise FastudaError(f"Every checkpoint in {self.folder} is damaged. Remove them to start afresh.")
        return None

    def save(self, step: int, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
        """Copy the state now; check and write it while training goes on."""
        self.wait()
        copies = {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
        self._pending = self._writer.submit(self._write, step, copies, header)

    def _write(self, step: int, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
        require_finite(tensors)
        file = self.folder / f"step-{step:010d}.safetensors"
        write_tensors(file, tensors, files.CHECKPOINT_VERSION, header)
        # Later names can only be damaged files that a resume passed over; they must not push out a good one.
        kept = [each for each in self._files() if each <= file][-KEPT:]
        for other in set(self._files()).difference(kept):
            other.unlink()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def remove_checkpoints(self) -> None:
        """Anything that the user has put in the folder stays."""
        for file in [*self._files(), *self.folder.glob(".step-*.partial")]:
            file.unlink()
        if self.folder.is_dir() and not any(self.folder.iterdir()):
            self.folder.rmdir()

    def close(self) -> None:
        self._writer.shutdown()
