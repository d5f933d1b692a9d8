"""Takes one stage's steps, compiled and captured where that was picked.

Whether either works depends on the network and the terms, which no self-test sees. So the first step that uses one is a
trial: it is also taken without, from the same state, and the two must agree.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from fastuda.loaders.loader import Inputs, to_device
from fastuda.methods.stage import Stage, Values
from fastuda.runtime.devices import seed_device
from fastuda.runtime.errors import one_line
from fastuda.training.replay import EAGER_STEPS, Replay
from fastuda.training.step import Step

# Between the two losses of a trial. Compiled code rounds differently and draws other dropout masks.
TOLERANCE = 0.1


@dataclass
class Speedups:
    """`on_failure` is told the setting that failed its trial and the cause. It raises if the user asked for that."""

    compile_from_images: float  # that a stage must have on this process; infinite for never
    cuda_graphs: bool
    on_failure: Callable[[str, str], None]

    def give_up(self, setting: str, cause: str) -> None:
        self.on_failure(setting, cause)
        if setting == "compile":
            self.compile_from_images = math.inf
        else:
            self.cuda_graphs = False


class Runner:
    """`images` is how many this process has still to train on in the stage."""

    def __init__(self, step: Step, stage: Stage, speedups: Speedups, images: int) -> None:
        self.step, self.stage, self.speedups = step, stage, speedups
        self.device = step.team.device
        compiled, captured = images >= speedups.compile_from_images, speedups.cuda_graphs
        # These first steps also compile, search for cuDNN's algorithms and capture.
        self.setup_steps = EAGER_STEPS + 1 if captured else 1
        self.replay = Replay(self._eager, self.device) if captured else None
        # The step, counted from 0, at which each starts.
        self.starts = ({0: "compile"} if compiled else {}) | ({EAGER_STEPS: "cuda_graphs"} if captured else {})
        self.active: set[str] = set()
        self.taken = 0

    def __call__(self, inputs: Inputs, seed: int) -> Values:
        setting = self.starts.get(self.taken)
        self.taken += 1
        # Processes cannot take back a step that failed halfway through its exchanges.
        if setting and self.step.team.size == 1:
            return self._trial(setting, inputs, seed)
        if setting:
            self.active.add(setting)
        return self._take(inputs, seed)

    def _eager(self, inputs: Inputs) -> Values:
        return self.step(self.stage, inputs, compiled="compile" in self.active)

    def _take(self, inputs: Inputs, seed: int) -> Values:
        seed_device(self.device, seed)
        if self.replay is None:
            return self._eager(to_device(inputs, self.device))
        return self.replay(inputs) if "cuda_graphs" in self.active else self.replay.warm(inputs)

    def _trial(self, setting: str, inputs: Inputs, seed: int) -> Values:
        before, scaler = self.step.state_on_host(), self.step.scaler_state()
        expected = float(self._take(inputs, seed)["loss"])
        self.step.restore(before, scaler)
        self.active.add(setting)
        try:
            values = self._take(inputs, seed)
            found = float(values["loss"])
            if math.isfinite(expected) and not math.isclose(found, expected, rel_tol=TOLERANCE, abs_tol=TOLERANCE):
                raise ArithmeticError(f"it gave a loss of {found:.3g} in place of {expected:.3g}")
        except Exception as error:  # the compiler and CUDA raise many unrelated types
            self.speedups.give_up(setting, one_line(error))
        else:
            return values
        self.active.remove(setting)
        self.step.restore(before, scaler)
        return self._take(inputs, seed)
