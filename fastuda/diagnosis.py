"""`fastuda.doctor`: the machine, and whether each back end works on it."""

import os
import platform
import shutil
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import packages_distributions, version
from pathlib import Path
from typing import NamedTuple

import torch

from fastuda import backends
from fastuda.data.cache import cache_folder
from fastuda.threads import prefetch

TESTED = ("torch", "triton", "dali", "faiss")
TIMEOUT_SECONDS = 180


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
        "processor": f"{processor}, {backends.cores()} cores",
        "gpu": ", ".join(f"{gpu.name} ({gpu.total_memory / 2**30:.0f} GiB)" for gpu in gpus) or "none",
        "driver": driver,
        "python": platform.python_version(),
        "torch": torch.__version__,
    }


def _examine(name: str) -> Finding:
    if name != "torch" and not backends.installed(name):
        return Finding(name, "missing", backends.install_command(name))
    if name not in TESTED:
        return Finding(name, "ok", "installed")
    gpu = backends.pick_device("auto") == "cuda"
    # In a process of its own, because a broken GPU library may crash rather than raise.
    try:
        done = subprocess.run(
            [sys.executable, "-m", "fastuda.selftest", name],
            env=os.environ | ({} if gpu else {"TRITON_INTERPRET": "1"}),
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return Finding(name, "failed", f"no answer in {TIMEOUT_SECONDS} s")
    if done.returncode:
        return Finding(name, "failed", done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}")
    packages = [each for each in packages_distributions().get("nvidia" if name == "dali" else name, []) if name in each]
    where = "on the GPU" if gpu else "in the interpreter" if name == "triton" else "on the CPU"
    return Finding(name, "ok", f"{version(packages[0]) if packages else 'it'} matches its reference {where}")


def doctor() -> Diagnosis:
    device = backends.pick_device("auto")
    picks = (backends.pick_loader, backends.pick_knn, backends.pick_precision)
    loader, knn, precision = (pick("auto", device) for pick in picks)
    machine = describe_machine() | {
        "auto picks": f"device={device}, loader={loader}, knn={knn}, precision={precision}",
        "cache": str(cache_folder()),
    }
    return Diagnosis(machine, list(prefetch(_examine, ["torch", *backends.OPTIONAL], min(backends.cores(), 4))))
