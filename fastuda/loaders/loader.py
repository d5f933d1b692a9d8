"""What all loaders share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastuda.data.images import Pixels
from fastuda.loaders.plan import Plan
from fastuda.models.preprocessing import Preprocessing, normalized
from fastuda.runtime.threads import prefetch

Inputs = dict[str, Tensor]

# The resized images may take this much of a GPU's memory. The rest is left to the network.
RESIDENT_SHARE = 0.4


@dataclass
class Loader(ABC):
    """Applies plans in two halves: `load` runs ahead on the host, and `render` runs inside the step."""

    preprocessing: Preprocessing
    device: torch.device

    def __post_init__(self) -> None:
        self.gain, self.offset = self.preprocessing.gain_and_offset(self.device)

    @abstractmethod
    def load(self, plan: Plan) -> Inputs:
        """The host's part of the work."""

    def finish(self, loaded: Iterable[Inputs]) -> Generator[Inputs]:
        """Any work on the device between `load` and the step."""
        yield from loaded

    def render(self, inputs: Inputs, dtype: torch.dtype) -> Tensor:
        """The network's input: normalised channels_last views."""
        return normalized(inputs["views"], self.gain, self.offset, dtype)

    def views(self, plan: Plan, dtype: torch.dtype) -> Tensor:
        """One plan from start to end."""
        (inputs,) = self.finish([self.load(plan)])
        return self.render(to_device(inputs, self.device), dtype)

    @property
    def threads(self) -> int:
        """How many plans may be loaded at once."""
        return 1

    def ahead[Item](self, load: Callable[[Item], Inputs], items: Iterable[Item]) -> Generator[Inputs]:
        """Load while a GPU computes. On the CPU, a background thread would only take cores from the network."""
        gpu = self.device.type == "cuda"

        def on_own_gpu(item: Item) -> Inputs:
            with torch.cuda.device(self.device if gpu else -1):  # a new thread starts on GPU 0
                return load(item)

        with closing(prefetch(on_own_gpu, items, self.threads if gpu or self.device.type == "mps" else 0)) as loaded:
            yield from self.finish(loaded)

    def stage(self, array: NDArray[Any]) -> Tensor:
        """A host tensor that the device can fetch without blocking."""
        tensor = torch.from_numpy(array)
        return tensor.pin_memory() if self.device.type == "cuda" else tensor

    def stage_images(self, images: Sequence[Pixels]) -> Tensor:
        """The same for images of one size, which are copied once."""
        tensor = torch.empty((len(images), *images[0].shape), dtype=torch.uint8, pin_memory=self.device.type == "cuda")
        np.stack(images, out=tensor.numpy())
        return tensor


def to_device(inputs: Inputs, device: torch.device) -> Inputs:
    # Only CUDA's pinned memory is kept alive until such a copy is done.
    return {name: tensor.to(device, non_blocking=device.type == "cuda") for name, tensor in inputs.items()}
