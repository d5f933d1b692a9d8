"""The processes of a run, through Accelerate."""

import atexit
import os
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import AutocastKwargs, DistributedDataParallelKwargs, broadcast_object_list, gather_object
from torch import Tensor

from fastuda.config import Config
from fastuda.errors import FastudaError
from fastuda.training.peers import wait_for_all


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


def make_accelerator(config: Config, out: os.PathLike[str] | None = None) -> Accelerator:
    _join(config.device)
    AcceleratorState._reset_state()  # the same holds for its precision
    accelerator = Accelerator(
        cpu=config.device == "cpu",
        mixed_precision="no" if config.precision == "fp32" else config.precision,
        dynamo_backend="no",
        gradient_accumulation_steps=1,
        log_with=list(config.trackers) or None,
        project_dir=str(out) if out else None,
        kwargs_handlers=[
            AutocastKwargs(cache_enabled=False),  # cached casts cannot be captured
            DistributedDataParallelKwargs(gradient_as_bucket_view=True),
        ],
    )
    started = max(launched_processes(), int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")))
    if accelerator.num_processes < started:
        raise FastudaError(
            f"{started} processes were started, but each would train alone as rank 0. "
            "Start them with `accelerate launch --multi_gpu` or `torchrun`."
        )
    return accelerator


def on_first[Result](accelerator: Accelerator, work: Callable[[], Result]) -> Result:
    """Run `work` on the first process, and give all of them its result."""
    box: list[Any] = [work() if accelerator.is_main_process else None]
    wait_for_all()
    result: Result = broadcast_object_list(box)[0]
    return result


def from_all[Value](value: Value, device: str) -> list[Value]:
    """Every process's value."""
    if launched_processes() == 1:
        return [value]
    _join(device)
    wait_for_all()
    return list(gather_object([value]))


def gather_views(accelerator: Accelerator, features: Tensor, views: int) -> Tensor:
    """The global batch, view by view, with the gradient flowing to this process's rows.

    Every process then computes the same loss, so the backward pass needs no exchange here. The gradient is scaled up
    because DDP averages what should be summed.
    """
    processes = accelerator.num_processes
    if processes == 1:
        return features
    parts = list(accelerator.gather(features.detach()).chunk(processes))
    parts[accelerator.process_index] = features.detach() + processes * (features - features.detach())
    return torch.stack([part.unflatten(0, (views, -1)) for part in parts], 1).flatten(0, 2)


def average_gradients(accelerator: Accelerator, parameters: Iterable[Tensor]) -> None:
    """Keep replicas identical even where the devices round differently."""
    if accelerator.num_processes > 1:
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        mean = accelerator.reduce(torch.cat([gradient.flatten() for gradient in gradients]), "mean")
        for gradient, part in zip(gradients, mean.split([gradient.numel() for gradient in gradients]), strict=True):
            gradient.copy_(part.view_as(gradient))
