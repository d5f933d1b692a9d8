"""Runs one phase's step as CUDA graphs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from fastuda.kernels.graphs import Recording
from fastuda.pipelines.loader import Inputs, to_device
from fastuda.training.step import Values

# Compilation, cuDNN's search and lazy allocations happen in these. They are real steps.
EAGER_STEPS = 3


class Replay:
    def __init__(self, step: Callable[[Inputs], Values], device: torch.device) -> None:
        self.step, self.device = step, device
        self.stream = torch.cuda.Stream(device)
        self.calls = 0
        self.inputs: Inputs = {}
        self.recording: Recording[Values] | None = None

    def __call__(self, inputs: Inputs) -> Values:
        self.calls += 1
        if self.calls <= EAGER_STEPS:
            with self._side_stream():
                return self.step(to_device(inputs, self.device))
        if self.recording is None:
            self.inputs = {name: tensor.to(self.device, copy=True) for name, tensor in inputs.items()}
            torch.cuda.synchronize(self.device)
            torch.cuda.empty_cache()  # the graphs have a memory pool of their own
            with self._side_stream():
                self.recording = Recording(lambda: self.step(self.inputs))
        for name, tensor in inputs.items():
            self.inputs[name].copy_(tensor, non_blocking=True)
        return self.recording.replay()

    @contextmanager
    def _side_stream(self) -> Iterator[None]:
        """The default stream cannot be captured, and autograd remembers the stream that it first ran on."""
        main = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(main)
        with torch.cuda.stream(self.stream):
            yield
        main.wait_stream(self.stream)
