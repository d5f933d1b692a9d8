"""Checkpoints: atomic, versioned, checksummed, free of pickle, and written in the background."""

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from fastuda.console import warn
from fastuda.errors import FastudaError
from fastuda.storage import DamagedFile, read_tensors, write_tensors

CHECKPOINT_VERSION = 1
KEPT = 2


class Checkpoint(NamedTuple):
    tensors: dict[str, Tensor]
    header: dict[str, Any]


def require_finite(tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise FastudaError(f"{name} is not finite, so nothing was saved. Try a lower optimizer.lr.")


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._writer = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def _files(self) -> list[Path]:
        return sorted(self.folder.glob(f"step-{'[0-9]' * 10}.safetensors"))

    def latest(self) -> Checkpoint | None:
        """The newest intact checkpoint."""
        files = self._files()
        for file in reversed(files):
            try:
                return Checkpoint(*read_tensors(file, CHECKPOINT_VERSION))
            except DamagedFile as error:
                warn(f"{error} Trying the checkpoint before it.")
        if files:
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
        write_tensors(file, tensors, CHECKPOINT_VERSION, header)
        # Later names can only be damaged files that a resume passed over; they must not push out a good one.
        kept = [each for each in self._files() if each <= file][-KEPT:]
        for other in set(self._files()).difference(kept):
            other.unlink()

    def poll(self) -> None:
        """Raise the error of a write that has failed."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def remove(self) -> None:
        """Anything that the user has put in the folder stays."""
        for file in [*self._files(), *self.folder.glob(".step-*.partial")]:
            file.unlink()
        if not any(self.folder.iterdir()):
            self.folder.rmdir()

    def close(self) -> None:
        self._writer.shutdown()
