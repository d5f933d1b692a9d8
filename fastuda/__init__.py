"""Fast unsupervised domain adaptation for image classification."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastuda.runtime.errors import FastudaError

if TYPE_CHECKING:
    from fastuda import losses
    from fastuda.api.adapter import FeatureAdapter
    from fastuda.api.check import check
    from fastuda.api.demo import demo
    from fastuda.api.doctor import doctor
    from fastuda.api.report import report
    from fastuda.api.run import Prediction, Run, load
    from fastuda.api.sweeps.sweep import sweep
    from fastuda.api.train import train
    from fastuda.data.cache_space import cache

__version__ = "0.1.0"
__all__ = [
    "FastudaError",
    "FeatureAdapter",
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
    "train": "api.train",
    "FeatureAdapter": "api.adapter",
    "demo": "api.demo",
    "load": "api.run",
    "Run": "api.run",
    "Prediction": "api.run",
    "cache": "data.cache_space",
    "check": "api.check",
    "doctor": "api.doctor",
    "report": "api.report",
    "sweep": "api.sweeps.sweep",
}


def __getattr__(name: str) -> Any:
    if name == "losses":
        return import_module("fastuda.losses")
    if name in _HOMES:
        return getattr(import_module(f"fastuda.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'fastuda' has no attribute {name!r}")
