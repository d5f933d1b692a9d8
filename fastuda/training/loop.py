"""The training loop: phases, logging, checkpoints and stopping."""

import json
import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from fastuda.console import Advance, progress
from fastuda.errors import FastudaError
from fastuda.runs import files
from fastuda.storage import write_text
from fastuda.training.checkpoints import Checkpoint, Checkpoints
from fastuda.training.results import record_before
from fastuda.training.signals import stop_requests, stopped
from fastuda.training.step import Values, views_needed
from fastuda.training.trainer import Phase, Trainer

# Bad steps in a row that end a run. fp16's scaler needs some to find its scale.
PATIENCE = 5
FP16_PATIENCE = 30
# Processes agree on a stop through a collective, which makes the host wait for a GPU.
GPU_STOP_EVERY = 10


@dataclass
class Position:
    """What a checkpoint holds beside its tensors. `images` and `seconds` leave out the steps that set a phase up."""

    step: int = 0
    images: int = 0
    seconds: float = 0.0
    log: list[dict[str, float | None]] = field(default_factory=list)
    scaler: dict[str, Any] = field(default_factory=dict)


class Loop:
    def __init__(self, trainer: Trainer, out: Path, checkpoints: Checkpoints, start: Checkpoint | None) -> None:
        self.trainer, self.out, self.checkpoints = trainer, out, checkpoints
        self.config, self.accelerator = trainer.job.config, trainer.accelerator
        self.position = Position(**start.header) if start else Position()
        self.setup_seconds = 0.0
        if start:
            trainer.restore(start.tensors, self.position.scaler)

    def run(self) -> Position:
        if self.accelerator.is_main_process:
            write_text(self.out / files.LOG, "".join(json.dumps(row) + "\n" for row in self.position.log))
        phases = self.trainer.phases()
        with stop_requests() as signal, progress("Training", self.config.steps, "steps", self.position.step) as advance:
            for phase in phases:
                if self.position.step == phase.steps.start and (before := self.trainer.begin(phase)):
                    record_before(self.trainer, before, self.out)
                    del before  # as large as the banks
                if self.position.step in phase.steps:
                    self._run_phase(phase, signal, advance)
            self.checkpoints.wait()
        return self.position

    def _run_phase(self, phase: Phase, signal: Callable[[], int], advance: Advance) -> None:
        position, config = self.position, self.config
        timed_from = min(position.step + self.trainer.setup_steps(), phase.steps.stop - 1)
        note, before = "", time.perf_counter()
        with closing(self.trainer.run(phase, range(position.step, phase.steps.stop))) as steps:
            for values in steps:
                position.step += 1
                if position.step % config.log_every == 0 or position.step == phase.steps.stop:
                    note = self._log(values)
                if position.step == timed_from:
                    values["loss"].item()  # waits for the device
                seconds, before = time.perf_counter() - before, time.perf_counter()
                if position.step > timed_from:
                    position.images += config.batch_size * views_needed(phase.terms)
                    position.seconds += seconds
                else:
                    self.setup_seconds += seconds
                advance(1, note)
                stop = self._agreed(signal())
                if stop or position.step % config.checkpoint_every == 0 or position.step == config.steps:
                    self._save()
                if stop:
                    self.checkpoints.wait()
                    self.accelerator.wait_for_everyone()  # the launcher ends all processes once one has left
                    raise stopped(stop, position.step)

    def _agreed(self, signal: int) -> int:
        if self.accelerator.num_processes == 1:
            return signal
        if self.accelerator.device.type == "cuda" and self.position.step % GPU_STOP_EVERY:
            return 0
        return int(self.accelerator.gather(torch.tensor([signal], device=self.accelerator.device)).max())

    def _log(self, values: Values) -> str:
        """The only place where a step's values reach the host."""
        step = self.position.step
        *numbers, streak = torch.stack([*values.values(), self.trainer.step.guard.streak.float()]).tolist()
        read = dict(zip(values, numbers, strict=True))
        if streak >= min(FP16_PATIENCE if self.accelerator.scaler else PATIENCE, max(self.config.steps // 2, 1)):
            parts = [name for name in read if name == "source" or "." in name]
            broken = [name for name in parts if not math.isfinite(read[name])]
            what = f"The loss of {', '.join(broken)}" if broken else f"The gradient of {' or '.join(parts)}"
            raise FastudaError(
                f"{what} was not finite for {streak:.0f} steps up to step {step}; those steps were skipped. "
                "Train again with a lower optimizer.lr or term weight, or with precision=fp32."
            )
        finite = {name: value for name, value in read.items() if math.isfinite(value)}
        row = {"step": step, **dict.fromkeys(read), **finite}
        self.position.log.append(row)
        if self.accelerator.is_main_process:
            self.checkpoints.poll()
            self.accelerator.log(finite, step=step)
            with (self.out / files.LOG).open("a") as file:
                file.write(json.dumps(row) + "\n")
        return f"loss {read['loss']:.3f}"

    def _save(self) -> None:
        if self.accelerator.is_main_process:
            self.position.scaler = self.trainer.step.scaler_state()
            self.checkpoints.save(self.position.step, self.trainer.state(), asdict(self.position))
