"""The training loop: refreshes, steps, logging, checkpoints and stopping."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fastuda.methods.stage import Stage, Values
from fastuda.runtime.console import Advance, progress
from fastuda.runtime.errors import FastudaError
from fastuda.training.engine import Engine, images_a_step
from fastuda.training.runner import Runner
from fastuda.training.signals import stop_requests, stopped

# Bad steps in a row that end a run. fp16's scaler needs some to find its scale.
PATIENCE = 5
FP16_PATIENCE = 30
# Processes agree on a stop through a collective, which makes the host wait for a GPU.
GPU_STOP_EVERY = 10

Figures = dict[str, float]
Row = dict[str, float | None]


class Journal(Protocol):
    """Where the first process keeps the log and the checkpoints."""

    def log(self, row: Row) -> None: ...
    def save(self, step: int, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None: ...
    def wait(self) -> None: ...


class Intervals(NamedTuple):
    log: int
    checkpoint: int
    evaluate: int | None = None


@dataclass
class Position:
    """What a checkpoint holds beside its tensors. `images` and `seconds` leave out the steps that set a stage up."""

    step: int = 0
    images: int = 0
    seconds: float = 0.0
    log: list[Row] = field(default_factory=list)
    scaler: dict[str, Any] = field(default_factory=dict)
    notes: dict[str, float] = field(default_factory=dict)  # the caller's own


class Loop:
    """What `evaluate` gives goes into the log, and nowhere else."""

    def __init__(
        self, engine: Engine, journal: Journal, every: Intervals, position: Position, evaluate: Callable[[], Figures]
    ) -> None:
        self.evaluate = evaluate
        self.engine, self.journal, self.every, self.position = engine, journal, every, position
        self.team, self.steps = engine.step.team, engine.step.settings.steps
        self.setup_seconds = 0.0

    def run(self, stages: Sequence[Stage], refresh: Callable[[Stage], None]) -> None:
        """A checkpoint comes before the refreshes at its step, so a resumed run takes those again."""
        position = self.position
        if not any(stage.steps for stage in stages):  # then there is nothing to save, and a signal may end it at once
            for stage in stages:
                refresh(stage)
            return
        with stop_requests() as signal, progress("Training", self.steps, "steps", position.step) as advance:
            for stage in stages:
                runner = None
                for stretch in stage.stretches():
                    if position.step == stretch.start:
                        refresh(stage)
                    if position.step in stretch:
                        runner = runner or self.engine.runner(stage, stage.steps.stop - position.step)
                        self._take(runner, range(position.step, stretch.stop), signal, advance)
            self.journal.wait()

    def _take(self, runner: Runner, steps: range, signal: Callable[[], int], advance: Advance) -> None:
        position, stage = self.position, runner.stage
        timed_from = min(position.step - runner.taken + runner.setup_steps, stage.steps.stop - 1)
        note, before = "", time.perf_counter()
        with closing(self.engine.run(runner, steps)) as taken:
            for values in taken:
                position.step += 1
                evaluates = bool(self.every.evaluate and position.step % self.every.evaluate == 0)
                logs = evaluates or position.step % self.every.log == 0 or position.step == stage.steps.stop
                if logs or position.step in (timed_from, steps.stop):
                    values["loss"].item()  # waits for the device
                seconds = time.perf_counter() - before
                figures = self._evaluated() if evaluates else {}
                before = time.perf_counter()
                if logs:
                    note = self._log(values, figures)
                if position.step > timed_from:
                    position.images += images_a_step(stage, self.engine.planner.batch_size)
                    position.seconds += seconds
                else:
                    self.setup_seconds += seconds
                advance(1, note)
                stop = self._agreed(signal())
                if stop or position.step % self.every.checkpoint == 0 or position.step == self.steps:
                    self._save()
                if stop:
                    self.journal.wait()
                    self.team.wait()  # the launcher ends all processes once one has left
                    raise stopped(stop, position.step)

    def _agreed(self, signal: int) -> int:
        if self.team.size == 1:
            return signal
        if self.team.device.type == "cuda" and self.position.step % GPU_STOP_EVERY:
            return 0
        return self.team.largest(signal)

    def _evaluated(self) -> Figures:
        figures = self.evaluate()
        self.engine.step.trained.train()
        return figures

    def _log(self, values: Values, figures: Figures) -> str:
        """The only place where a step's values reach the host."""
        step = self.position.step
        *numbers, streak = torch.stack([*values.values(), self.engine.step.guard.streak.float()]).tolist()
        read = dict(zip(values, numbers, strict=True)) | figures
        if streak >= min(FP16_PATIENCE if self.team.dtype == torch.float16 else PATIENCE, max(self.steps // 2, 1)):
            parts = list(takewhile(lambda name: name != "loss", read))
            broken = [name for name in parts if not math.isfinite(read[name])]
            what = f"The loss of {', '.join(broken)}" if broken else f"The gradient of {' or '.join(parts)}"
            raise FastudaError(
                f"{what} was not finite for {streak:.0f} steps up to step {step}; those steps were skipped. "
                "Train again with a lower optimizer.lr or term weight, or with precision=fp32."
            )
        finite = {name: value for name, value in read.items() if math.isfinite(value)}
        row = {"step": step, **dict.fromkeys(read), **finite}
        self.position.log.append(row)
        if self.team.is_first:
            self.journal.log(row)
            self.team.track(finite, step)
        return f"loss {read['loss']:.3f}"

    def _save(self) -> None:
        if self.team.is_first:
            self.position.scaler = self.engine.step.scaler_state()
            self.journal.save(self.position.step, self.engine.step.state(), asdict(self.position))
