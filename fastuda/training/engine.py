"""Runs stages: plan, load, step. It knows no method, term or stream by name."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import numpy as np

from fastuda.loaders.loader import Inputs, Loader
from fastuda.loaders.streams import Draw, Planner
from fastuda.methods.stage import Stage, Values
from fastuda.training.runner import Runner, Speedups
from fastuda.training.step import Step


def images_a_step(stage: Stage, batch_size: int) -> int:
    return len(stage.streams) * batch_size


@dataclass
class Engine:
    step: Step
    planner: Planner
    loader: Loader
    speedups: Speedups

    def runner(self, stage: Stage, steps: int) -> Runner:
        """For the `steps` that are left of a stage. It keeps its compiled code and its graphs across refreshes."""
        images = steps * images_a_step(stage, self.planner.batch_size // self.planner.processes)
        return Runner(self.step, stage, self.speedups, images)

    def load(self, stage: Stage, draw: Callable[[int], Draw], step: int) -> Inputs:
        positions, plan = draw(step)
        known = ((self.planner.datasets[stream.data].labels, positions[stream.name]) for stream in stage.streams)
        labels = [labels[each] for labels, each in known if labels is not None]
        return self.loader.load(plan) | {"batch": self.loader.stage(np.stack([*positions.values(), *labels]))}

    def run(self, runner: Runner, steps: range) -> Generator[Values]:
        """Take `steps` that no refresh falls between, yielding each one's values as tensors on the device."""
        load = partial(self.load, runner.stage, self.planner.over(runner.stage.streams))
        self.step.trained.train()
        with closing(self.loader.ahead(load, steps)) as batches:
            for number, inputs in zip(steps, batches, strict=True):
                # Dropout too is a function of the seed and the step, so a resumed run needs no generator state.
                yield runner(inputs, hash((self.planner.seed, number, self.planner.rank)))
