"""Takes one phase's steps, compiled and captured where that was picked.

Whether either works depends on the network and the terms, which no self-test sees. So the first step that uses one is a
trial: it is also taken without, from the same state, and the two must agree.
"""

import math
from collections.abc import Callable, Sequence

from fastuda.backends import seed_device
from fastuda.errors import one_line
from fastuda.methods.term import Term
from fastuda.pipelines.loader import Inputs, to_device
from fastuda.training.replay import EAGER_STEPS, Replay
from fastuda.training.step import Step, Values

# Between the two losses of a trial. Compiled code rounds differently and draws other dropout masks.
TOLERANCE = 0.1


class Runner:
    """`give_up` is told the setting that failed its trial and the cause. It raises if the user asked for that."""

    def __init__(
        self, step: Step, terms: Sequence[Term], compiled: bool, captured: bool, give_up: Callable[[str, str], None]
    ) -> None:
        self.step, self.terms, self.give_up = step, terms, give_up
        self.device = step.accelerator.device
        self.replay = Replay(self._eager, self.device) if captured else None
        # The step, counted from 0, at which each starts.
        self.starts = ({0: "compile"} if compiled else {}) | ({EAGER_STEPS: "cuda_graphs"} if captured else {})
        self.active: set[str] = set()
        self.taken = 0

    def __call__(self, inputs: Inputs, seed: int) -> Values:
        setting = self.starts.get(self.taken)
        self.taken += 1
        # Processes cannot take back a step that failed halfway through its exchanges.
        if setting and self.step.accelerator.num_processes == 1:
            return self._trial(setting, inputs, seed)
        if setting:
            self.active.add(setting)
        return self._take(inputs, seed)

    def _eager(self, inputs: Inputs) -> Values:
        return self.step(self.terms, inputs, compiled="compile" in self.active)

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
            self.give_up(setting, one_line(error))
        else:
            return values
        self.active.remove(setting)
        self.step.restore(before, scaler)
        return self._take(inputs, seed)
