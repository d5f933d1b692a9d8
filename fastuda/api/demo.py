"""`fastuda.demo`: a real adaptation, small enough for a laptop, with nothing to download."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fastuda.api.train import train
from fastuda.data.digits import write_handwritten, write_printed
from fastuda.methods.registry import SOURCE_ONLY, check_method
from fastuda.models.backbone import SMALL
from fastuda.runtime.errors import FastudaError
from fastuda.runtime.interrupts import removed_on_ctrl_c
from fastuda.runtime.storage import PathLike, user_path

SETTINGS: dict[str, Any] = {
    "backbone": SMALL,
    "image_size": 21,
    "optimizer": {"backbone_lr_scale": 1.0},  # it starts from random weights
    "augment": {"flip": False, "cutout": 5},
}


def demo(out: PathLike | None = None, seed: int = 0, method: str = "ncl+mcc", steps: int = 2000) -> dict[str, float]:
    """The accuracy on handwritten digits of `source` and of `method`, both given labels for printed digits only."""
    if not check_method(method):
        raise FastudaError("The demo always runs `source`. Give a method to set beside it.")
    out = user_path(out) if out else None
    if out and out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise FastudaError(f"{out} is not empty. Give a new folder as --out.")
    with TemporaryDirectory() as scratch, removed_on_ctrl_c(Path(scratch)):
        folder = out or Path(scratch)
        source, target = write_printed(folder / "printed"), write_handwritten(folder / "handwritten")
        runs = {
            name: train(source, target, out=folder / name, method=name, seed=seed, steps=steps, **SETTINGS)
            for name in (SOURCE_ONLY, method)
        }
        return {name: run.metrics["accuracy"] for name, run in runs.items()}
