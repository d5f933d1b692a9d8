"""Runs one stage's step as CUDA graphs."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from fastuda.kernels.graphs import Recording
from fastuda.loaders.loader import Inputs, to_device

# Compilation, cuDNN's search and lazy allocations happen in these. They are real steps.
EAGER_STEPS = 3


class Replay[Result]:
    """Call `warm` for the first steps. The first call after them captures the step."""

    def __init__(self, step: Callable[[Inputs], Result], device: torch.device) -> None:
        self.step, self.device = step, device
        self.stream = torch.cuda.Stream(device)
        self.inputs: Inputs = {}
        self.recording: Recording[Result] | None = None

    def warm(self, inputs: Inputs) -> Result:
        with self._side_stream():
            return self.step(to_device(inputs, self.device))

    def __call__(self, inputs: Inputs) -> Result:
        if self.recording is None:
            self.inputs = {name: tensor.to(self.device, copy=True) for name, tensor in inputs.items()}
            gc.collect()  # an earlier graph or pipeline must not be destroyed during the capture
            torch.cuda.synchronize(self.device)
            torch.cuda.empty_cache()  # the graphs have a memory pool of their own
            with self._side_stream():
                self.recording = Recording(self._step_without_waiting)
        for name, tensor in inputs.items():
            self.inputs[name].copy_(tensor, non_blocking=True)
        return self.recording.replay()

    def _step_without_waiting(self) -> Result:
        """A host read would spoil the capture, and torch's generator with it. This way it raises before it does."""
        with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            return self.step(self.inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    @contextmanager
    def _side_stream(self) -> Iterator[None]:
        """The default stream cannot be captured, and autograd remembers the stream that it first ran on."""
        main = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(main)
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            main.wait_stream(self.stream)
