"""Fast unsupervised domain adaptation for image classification."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastuda.errors import FastudaError

if TYPE_CHECKING:
    from fastuda import losses
    from fastuda.api import train
    from fastuda.checking import check
    from fastuda.data.cache_space import cache
    from fastuda.demonstration import demo
    from fastuda.diagnosis import doctor
    from fastuda.reporting import report
    from fastuda.run import Prediction, Run, load
    from fastuda.sweeps.sweep import sweep

__version__ = "0.1.0"
__all__ = [
    "FastudaError",
    "Prediction",
    "Run",
    "cache",
    "check",
    "demo",
    "doctor",
    "load",
    "losses",
    "report",
    "sweep",
    "train",
]

# Imported on first use, so that `fastuda --help` does not wait for torch.
_HOMES = {
    "train": "api",
    "demo": "demonstration",
    "load": "run",
    "Run": "run",
    "Prediction": "run",
    "cache": "data.cache_space",
    "check": "checking",
    "doctor": "diagnosis",
    "report": "reporting",
    "sweep": "sweeps.sweep",
}


def __getattr__(name: str) -> Any:
    if name == "losses":
        return import_module("fastuda.losses")
    if name in _HOMES:
        return getattr(import_module(f"fastuda.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'fastuda' has no attribute {name!r}")
