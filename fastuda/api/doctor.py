"""`fastuda.doctor`: the machine, and whether each back end works on it."""

import platform
import shutil
import subprocess
from contextlib import suppress
from importlib.metadata import packages_distributions, version
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch

from fastuda.api.backends.choices import Needs, choices_on, part_name
from fastuda.api.backends.isolation import failed_parts
from fastuda.recipes.settings import make_config
from fastuda.runtime.devices import device_choices, is_nvidia
from fastuda.runtime.libraries import OPTIONAL, install_command, installed
from fastuda.runtime.storage import cache_home
from fastuda.runtime.threads import cores
from fastuda.training.team import own_device

LIBRARY_PARTS = {
    "triton": ["losses=triton", "loader=triton", "fuse_backbone=true"],
    "dali": ["decoder=dali", "loader=dali"],
    "faiss": ["knn=faiss"],
}


class Finding(NamedTuple):
    name: str
    state: str  # ok, missing or failed
    detail: str


class Diagnosis(NamedTuple):
    machine: dict[str, str]
    backends: list[Finding]


def describe_machine() -> dict[str, str]:
    processor = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        processor = Path("/proc/cpuinfo").read_text().split("model name")[1].partition("\n")[0].strip("\t :")
    gpus = [torch.cuda.get_device_properties(number) for number in range(torch.cuda.device_count())]
    driver = "none"
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        driver = subprocess.run(query, capture_output=True, text=True).stdout.partition("\n")[0] or "none"
    return {
        "processor": f"{processor}, {cores()} cores",
        "gpu": ", ".join(f"{gpu.name} ({gpu.total_memory / 2**30:.0f} GiB)" for gpu in gpus) or "none",
        "driver": driver,
        "python": platform.python_version(),
        "torch": torch.__version__,
    }


def _examine(name: str, parts: list[str], failures: dict[str, str], device: str) -> Finding:
    if name in OPTIONAL and not installed(name):
        return Finding(name, "missing", install_command(name))
    if not parts:
        return Finding(name, "ok", "installed")
    if causes := [f"{part}: {failures[part]}" for part in parts if part in failures]:
        return Finding(name, "failed", "; ".join(causes))
    packages = [each for each in packages_distributions().get("nvidia" if name == "dali" else name, []) if name in each]
    where = "on the GPU" if device != "cpu" else "in the interpreter" if name == "triton" else "on the CPU"
    return Finding(name, "ok", f"{version(packages[0]) if packages else 'it'} matches its reference {where}")


def doctor() -> Diagnosis:
    device = device_choices("auto")[0]
    choices = choices_on(device, make_config({"source": ".", "target": "."}), Needs())
    halves = [part_name("precision", value) for value in choices["precision"] if value != "fp32"]
    parts = {"torch": [f"device={device}", *halves]}
    if is_nvidia(device):
        parts |= {"cuda_graphs": ["cuda_graphs=true"], "compile": ["compile=true"]}
    if is_nvidia(device) or device == "cpu":
        parts |= {name: each for name, each in LIBRARY_PARTS.items() if installed(name)}
    failures = failed_parts(chain(*parts.values()), own_device(device))
    picks = (
        next(part for value in choices[setting] if (part := part_name(setting, value)) not in failures)
        for setting in ("loader", "decoder", "losses", "knn", "precision", "fuse_backbone", "cuda_graphs")
    )
    machine = describe_machine() | {
        "auto picks": "device=cpu" if f"device={device}" in failures else ", ".join([f"device={device}", *picks]),
        "cache": str(cache_home()),
    }
    names = dict.fromkeys([*parts, *OPTIONAL])
    return Diagnosis(machine, [_examine(name, parts.get(name, []), failures, device) for name in names])
