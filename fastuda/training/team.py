"""The processes of a run, through Accelerate."""

import atexit
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import (
    AutocastKwargs,
    DistributedDataParallelKwargs,
    broadcast,
    broadcast_object_list,
    gather_object,
)
from torch import Tensor

from fastuda.runtime.devices import DTYPES
from fastuda.runtime.errors import FastudaError
from fastuda.training.peers import fail_together, wait_for_all


def launched_processes() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def own_device(kind: str) -> torch.device:
    """This process's device. It may be asked before the processes have met."""
    if kind != "cuda":
        return torch.device(kind)
    return torch.device(
        kind, int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())) % torch.cuda.device_count()
    )


def _join(device: str) -> None:
    if not dist.is_initialized():
        # Accelerate keeps its first device for the life of the process, and one process may train many runs.
        PartialState._reset_state()
    joined, state = dist.is_initialized(), PartialState(cpu=device == "cpu")
    if dist.is_initialized() and not joined:
        atexit.register(state.destroy_process_group)


def from_all[Value](value: Value, device: str) -> list[Value]:
    """Every process's value."""
    if launched_processes() == 1:
        return [value]
    _join(device)
    wait_for_all()
    return list(gather_object([value]))


class Team:
    """This process among the others. With one process, every exchange does nothing."""

    def __init__(
        self, device: str, precision: str, trackers: Sequence[str] = (), out: os.PathLike[str] | None = None
    ) -> None:
        _join(device)
        AcceleratorState._reset_state()  # the same holds for its precision
        self.accelerator = Accelerator(
            cpu=device == "cpu",
            mixed_precision="no" if precision == "fp32" else precision,
            dynamo_backend="no",
            gradient_accumulation_steps=1,
            log_with=list(trackers) or None,
            project_dir=str(out) if out else None,
            kwargs_handlers=[
                AutocastKwargs(cache_enabled=False),  # cached casts cannot be captured
                DistributedDataParallelKwargs(gradient_as_bucket_view=True),
            ],
        )
        self.device: torch.device = self.accelerator.device
        self.dtype = DTYPES[precision]
        self.rank: int = self.accelerator.process_index
        self.size: int = self.accelerator.num_processes
        self.is_first = self.rank == 0
        started = max(launched_processes(), int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")))
        if self.size < started:
            raise FastudaError(
                f"{started} processes were started, but each would train alone as rank 0. "
                "Start them with `accelerate launch --multi_gpu` or `torchrun`."
            )

    def failing_together(self) -> AbstractContextManager[None]:
        return fail_together(self.rank, self.size)

    def wait(self) -> None:
        wait_for_all()
        self.accelerator.wait_for_everyone()

    def on_first[Result](self, work: Callable[[], Result]) -> Result:
        """Run `work` on the first process, and give all of them its result."""
        box: list[Any] = [work() if self.is_first else None]
        wait_for_all()
        result: Result = broadcast_object_list(box)[0]
        return result

    def copy_from_first(self, tensors: list[Tensor]) -> None:
        wait_for_all()
        broadcast(tensors)

    def sum(self, tensors: list[Tensor]) -> list[Tensor]:
        if self.size == 1:
            return tensors
        wait_for_all()
        return list(self.accelerator.reduce(tensors, "sum"))

    def largest(self, number: int) -> int:
        return int(self.accelerator.gather(torch.tensor([number], device=self.device)).max())

    def gather_streams(self, features: Tensor, streams: int) -> Tensor:
        """The global batch, stream by stream, with the gradient flowing to this process's rows.

        Every process then computes the same loss, so the backward pass needs no exchange here. The gradient is scaled
        up because DDP averages what should be summed.
        """
        if self.size == 1:
            return features
        parts = list(self.accelerator.gather(features.detach()).chunk(self.size))
        parts[self.rank] = features.detach() + self.size * (features - features.detach())
        return torch.stack([part.unflatten(0, (streams, -1)) for part in parts], 1).flatten(0, 2)

    def average_gradients(self, parameters: Iterable[Tensor]) -> None:
        """Keep replicas identical even where the devices round differently."""
        if self.size > 1 and (gradients := [each.grad for each in parameters if each.grad is not None]):
            mean = self.accelerator.reduce(torch.cat([gradient.flatten() for gradient in gradients]), "mean")
            for gradient, part in zip(gradients, mean.split([each.numel() for each in gradients]), strict=True):
                gradient.copy_(part.view_as(gradient))

    def start_trackers(self, settings: Mapping[str, Any]) -> None:
        self.accelerator.init_trackers("fastuda", {key: str(value) for key, value in settings.items()})

    def track(self, values: Mapping[str, float], step: int) -> None:
        self.accelerator.log(values, step=step)

    def finish_trackers(self) -> None:
        for tracker in self.accelerator.trackers:
            tracker.finish()
