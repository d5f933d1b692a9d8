"""The fixed rules behind `auto`, and errors for back ends that are asked for and missing."""

import ctypes
import os
import platform
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec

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
COMPILE_FROM_STEPS = 2000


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


def cores() -> int:
    """This process's share of the machine's cores."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, usable // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def keep_freed_memory() -> None:
    """Have glibc reuse large freed blocks. By default it unmaps them, and each CPU step faults its tensors in anew."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 2**30)
        libc.mallopt(trim_threshold, 2**31 - 1)


def pick_device(asked: str) -> str:
    if asked not in ("auto", "cpu", "cuda"):
        raise FastudaError(f"The device must be auto, cpu or cuda, not {asked!r}.")
    if asked == "cuda" and not torch.cuda.is_available():
        raise FastudaError("device=cuda was asked for, but PyTorch sees no GPU. Use device=cpu or device=auto.")
    use_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")
    return asked if asked != "auto" else "cuda" if torch.cuda.is_available() and not use_cpu else "cpu"


def pick_precision(asked: str, device: str) -> str:
    launcher = os.environ.get("ACCELERATE_MIXED_PRECISION", "")
    asked = launcher if asked == "auto" and launcher in DTYPES else asked
    if asked not in ("auto", *DTYPES):
        raise FastudaError(f"The precision must be auto, fp32, bf16 or fp16, not {asked!r}.")
    if asked == "fp16" and device == "cpu":
        raise FastudaError("precision=fp16 needs a GPU. Use bf16 or fp32 on the CPU.")
    if asked != "auto":
        return asked
    if device == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    """For passes outside the training step, whose precision Accelerate sets."""
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


def triton_runs_on(device: str) -> bool:
    return installed("triton") and (device == "cuda" or os.environ.get("TRITON_INTERPRET") == "1")


def pick_loader(asked: str, device: str) -> str:
    if asked == "auto":
        return next((name for name in ("dali", "triton") if device == "cuda" and installed(name)), "torch")
    require(asked)
    if asked == "triton" and not triton_runs_on(device):
        raise FastudaError("--loader triton needs a GPU. Use --loader torch or dali on the CPU.")
    return asked


def pick_knn(asked: str, device: str) -> str:
    def faiss_sees_gpu() -> bool:
        import faiss

        return bool(faiss.get_num_gpus())

    if asked == "auto":
        return "faiss" if device == "cuda" and installed("faiss") and faiss_sees_gpu() else "torch"
    require(asked)
    if asked == "faiss" and device == "cuda" and not faiss_sees_gpu():
        raise FastudaError(f"This FAISS has no GPU support. Use --knn torch, or: {install_command('faiss')}")
    return asked


def _trains_in_one_piece(config: Config, processes: int) -> bool:
    """Synchronised BatchNorm stops the backbone at every layer."""
    return not config.freeze_backbone and not (processes > 1 and config.sync_batchnorm)


def resolve_backends(config: Config, processes: int, capturable: bool) -> Config:
    """Replace each `auto` by what the rules pick on this machine."""
    device = pick_device(config.device)
    gpu = device == "cuda"
    can_capture = gpu and processes == 1 and capturable
    if config.cuda_graphs is True and not can_capture:
        raise FastudaError("cuda_graphs=true needs one GPU process and terms that can be captured. Use auto.")
    for tracker in config.trackers:
        require(tracker)
    can_compile = gpu and installed("triton") and _trains_in_one_piece(config, processes) and not config.fuse_backbone
    compile_pays = can_compile and config.steps >= COMPILE_FROM_STEPS
    # The user's own module may read values back, which a capture forbids.
    capture_is_safe = can_capture and (config.backbone != CUSTOM_BACKBONE or config.freeze_backbone)
    picked = {
        "device": device,
        "loader": pick_loader(config.loader, device),
        "knn": pick_knn(config.knn, device),
        "precision": pick_precision(config.precision, device),
        "compile": compile_pays if config.compile == "auto" else config.compile,
        "cuda_graphs": capture_is_safe if config.cuda_graphs == "auto" else config.cuda_graphs,
    }
    return config.model_copy(update=picked)


def check_fusing(config: Config, processes: int, plain_resnet: bool) -> None:
    # The user's own ResNet may carry hooks or changes that the fused pass would skip.
    fits = plain_resnet and config.backbone != CUSTOM_BACKBONE and _trains_in_one_piece(config, processes)
    if config.compile or not (fits and triton_runs_on(config.device)):
        raise FastudaError(
            "fuse_backbone=true needs a GPU with Triton, and a plain timm ResNet that is not frozen, compiled or "
            "synchronised between processes."
        )
