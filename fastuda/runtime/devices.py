"""The devices and precisions that this machine has."""

import ctypes
import os
import platform
from contextlib import AbstractContextManager
from functools import cache

import torch

from fastuda.runtime.errors import FastudaError
from fastuda.runtime.libraries import installed

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@cache
def keep_freed_memory() -> None:
    """Have glibc reuse large freed blocks. By default it unmaps them, and each CPU step faults its tensors in anew."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 2**30)
        libc.mallopt(trim_threshold, 2**31 - 1)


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
        return torch.autocast("cpu" if device.type == "meta" else device.type, enabled=False)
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
