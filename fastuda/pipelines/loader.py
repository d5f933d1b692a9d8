"""What all loaders share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

from fastuda.models.preprocessing import Preprocessing, normalized
from fastuda.pipelines.plan import Plan
from fastuda.threads import prefetch

Inputs = dict[str, Tensor]
Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass
class Loader(ABC):
    """Applies plans in two halves: `load` runs ahead on the host, and `render` runs inside the step."""

    preprocessing: Preprocessing
    device: torch.device

    def __post_init__(self) -> None:
        self.gain, self.offset = self.preprocessing.gain_and_offset(self.device)

    @abstractmethod
    def load(self, plan: Plan) -> Inputs:
        """The tensors that `render` needs, on the host or already on the device."""

    def render(self, inputs: Inputs, dtype: torch.dtype) -> Tensor:
        """The network's input: normalised channels_last views."""
        return normalized(inputs["views"], self.gain, self.offset, dtype)

    @property
    def threads(self) -> int:
        """How many plans may be loaded at once."""
        return 1

    def ahead(self, work: Callable[[Item], Result], items: Iterable[Item]) -> Generator[Result, None, None]:
        """Load while the GPU computes. On the CPU, a background thread would only take cores from the network."""
        if self.device.type != "cuda":
            return prefetch(work, items, 0)

        def on_own_gpu(item: Item) -> Result:
            with torch.cuda.device(self.device):  # a new thread starts on GPU 0
                return work(item)

        return prefetch(on_own_gpu, items, self.threads)

    def stage(self, array: NDArray[Any]) -> Tensor:
        """A host tensor that the device can fetch without blocking."""
        tensor = torch.from_numpy(array)
        return tensor.pin_memory() if self.device.type == "cuda" else tensor


def to_device(inputs: Inputs, device: torch.device) -> Inputs:
    return {name: tensor.to(device, non_blocking=True) for name, tensor in inputs.items()}
