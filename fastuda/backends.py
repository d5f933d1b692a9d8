"""What `auto` may pick, in order of preference, and errors for back ends that are asked for and missing."""

import ctypes
import os
import platform
from contextlib import AbstractContextManager
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

from fastuda.config import CUSTOM_BACKBONE, Config
from fastuda.errors import FastudaError

# Back end: (module, package to install).
OPTIONAL = {
    "dali": ("nvidia.dali", "nvidia-dali-cuda130"),
    "faiss": ("faiss", "faiss-gpu"),
    "triton": ("triton", "triton"),
    "tensorboard": ("tensorboard", "tensorboard"),
    "wandb": ("wandb", "wandb"),
    "mlflow": ("mlflow", "mlflow"),
    "onnx": ("onnxscript", "onnx onnxscript"),
}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# The form of each part that the others are tested against.
PLAIN = {"device": "cpu", "precision": "fp32", "decoder": "pillow", "compile": False, "cuda_graphs": False}
PLAIN |= dict.fromkeys(["loader", "knn", "losses"], "torch")
# The resized images may take this much of a GPU's memory. The rest is left to the network.
RESIDENT_SHARE = 0.4
# With this many images a view, a GPU's own BatchNorm statistics are as good as those of the papers' whole batch.
OWN_STATISTICS_FROM = 32

# Each setting's values, best first.
Choices = dict[str, list[Any]]


class Needs(NamedTuple):
    """What the rules must know about a run beside its settings."""

    processes: int = 1
    capturable: bool = True
    pixel_bytes: int = 0  # of all resized images


def installed(backend: str) -> bool:
    try:
        return find_spec(OPTIONAL[backend][0]) is not None
    except ModuleNotFoundError:  # the parent package is missing
        return False


def install_command(backend: str) -> str:
    return f"pip install {OPTIONAL[backend][1]}"


def require(backend: str) -> None:
    if backend in OPTIONAL and not installed(backend):
        raise FastudaError(f"{backend} is not installed. Install it with: {install_command(backend)}")


def keep_freed_memory() -> None:
    """Have glibc reuse large freed blocks. By default it unmaps them, and each CPU step faults its tensors in anew."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 2**30)
        libc.mallopt(trim_threshold, 2**31 - 1)


def part_name(setting: str, value: object) -> str:
    """As the user would write it."""
    return f"{setting}={str(value).lower()}"


def device_choices(asked: str, processes: int = 1) -> list[str]:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available() and processes == 1, "cpu": True}
    if asked not in ("auto", *present):
        raise FastudaError(f"The device must be auto, cpu, cuda or mps, not {asked!r}.")
    if asked != "auto":
        if not present[asked]:
            raise FastudaError(f"device={asked} was asked for, but PyTorch sees no such GPU. Use device=cpu or auto.")
        return [asked]
    if os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true"):
        return ["cpu"]
    # Processes that have met on their GPUs cannot move to the CPU.
    return [name for name, there in present.items() if there][: None if processes == 1 else 1]


def precision_choices(asked: str, device: str) -> list[str]:
    launcher = os.environ.get("ACCELERATE_MIXED_PRECISION", "")
    asked = launcher if asked == "auto" and launcher in DTYPES else asked
    if asked not in ("auto", *DTYPES):
        raise FastudaError(f"The precision must be auto, fp32, bf16 or fp16, not {asked!r}.")
    if asked == "fp16" and device != "cuda":
        raise FastudaError(f"precision=fp16 needs a GPU with CUDA. Use bf16 or fp32 with device={device}.")
    if asked != "auto":
        return [asked]
    if device == "cuda":
        return ["bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16", "fp32"]
    return ["bf16", "fp32"] if device == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16") else ["fp32"]


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    """For passes outside the training step, whose precision Accelerate sets. Cached casts cannot be captured."""
    if dtype == torch.float32:
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, dtype, cache_enabled=False)


def seed_device(device: torch.device, seed: int) -> None:
    if device.type in ("cuda", "mps"):
        torch.get_device_module(device).manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)


def is_nvidia(device: str) -> bool:
    """AMD's ROCm also calls its devices `cuda`, but the kernels, DALI and FAISS are written for NVIDIA's."""
    return device == "cuda" and torch.version.hip is None


def triton_runs_on(device: str) -> bool:
    return installed("triton") and (is_nvidia(device) or os.environ.get("TRITON_INTERPRET") == "1")


def _library_choices(setting: str, asked: str, device: str, preferred: list[str]) -> list[Any]:
    if asked == "auto":
        return [*filter(installed, preferred), PLAIN[setting]]
    require(asked)
    if asked == "triton" and not triton_runs_on(device):
        raise FastudaError(
            f"{setting}=triton needs an NVIDIA GPU, or TRITON_INTERPRET=1 to try it on the CPU. Use {setting}=torch."
        )
    return [asked]


def _synchronises(config: Config, processes: int) -> bool:
    if config.sync_batchnorm == "auto":
        return config.batch_size // processes < OWN_STATISTICS_FROM
    return config.sync_batchnorm


def _trains_in_one_piece(config: Config, processes: int) -> bool:
    """Synchronised BatchNorm stops the backbone at every layer."""
    return not config.freeze_backbone and not (processes > 1 and _synchronises(config, processes))


def choices_on(device: str, config: Config, needs: Needs) -> Choices:
    """A setting that the user gave has that one choice. `compile` stays `auto` where the run's length decides."""
    nvidia = is_nvidia(device)
    can_capture = device == "cuda" and needs.processes == 1 and needs.capturable
    if config.cuda_graphs is True and not can_capture:
        raise FastudaError("cuda_graphs=true needs one GPU process and terms that can be captured. Use auto.")
    # The user's own module may branch in Python, which a capture would fix for good.
    capture = can_capture and nvidia and (config.backbone != CUSTOM_BACKBONE or config.freeze_backbone)
    can_compile = nvidia and _trains_in_one_piece(config, needs.processes) and not config.fuse_backbone
    memory = torch.cuda.get_device_properties().total_memory if nvidia else 0
    resident = config.cache and needs.pixel_bytes <= RESIDENT_SHARE * memory
    preferred = {
        "loader": (["triton", "dali"] if resident else ["dali", "triton"]) if nvidia else [],
        "decoder": ["dali"] if config.loader == "dali" or (nvidia and config.loader != "torch") else [],
        "knn": ["faiss"] if nvidia else [],
        "losses": ["triton"] if nvidia else [],
    }
    return {
        "precision": precision_choices(config.precision, device),
        **{name: _library_choices(name, getattr(config, name), device, each) for name, each in preferred.items()},
        "cuda_graphs": ([True, False] if capture else [False])
        if config.cuda_graphs == "auto"
        else [config.cuda_graphs],
        "compile": [False if config.compile == "auto" and not can_compile else config.compile],
        "sync_batchnorm": [_synchronises(config, needs.processes)],
    }


def check_fusing(config: Config, processes: int, plain_resnet: bool) -> None:
    # The user's own ResNet may carry hooks or changes that the fused pass would skip.
    fits = plain_resnet and config.backbone != CUSTOM_BACKBONE and _trains_in_one_piece(config, processes)
    if config.compile or not (fits and triton_runs_on(config.device)):
        raise FastudaError(
            "fuse_backbone=true needs a GPU with Triton, and a plain timm ResNet that is not frozen, compiled or "
            "synchronised between processes."
        )
