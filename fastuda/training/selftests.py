"""Small checks of each back end against its reference. `python -m fastuda.selftest NAME` runs one."""

import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image

from fastuda.backends import pick_device, pick_knn
from fastuda.config import AugmentConfig
from fastuda.data.store import Domain, ImageStore
from fastuda.losses import plain
from fastuda.memory.search import make_search, torch_search
from fastuda.models.preprocessing import Preprocessing
from fastuda.pipelines.choose import make_loader
from fastuda.pipelines.loader import to_device
from fastuda.pipelines.plan import Planner, Views


def _loader(name: str, device: torch.device) -> None:
    with TemporaryDirectory() as folder:
        paths = [str(Path(folder, f"{number}.jpg")) for number in range(4)]
        for number, path in enumerate(paths):
            blobs = np.random.default_rng(number).integers(0, 256, (4, 4, 3), np.uint8)
            Image.fromarray(blobs).resize((64, 48), Image.Resampling.BICUBIC).save(path)
        store = ImageStore([Domain(folder, paths, np.arange(4), "")], 32)
        plan = Planner(store.rows(0), store.rows(0), 4, 28, AugmentConfig(), 0).step(0, Views.STRONG_TARGET).plan
        loaders = (make_loader(each, store, Preprocessing(28), device) for each in (name, "torch"))
        views, expected = (each.render(to_device(each.load(plan), device), torch.float32) for each in loaders)
    assert (views - expected).abs().mean() < 0.04, "its views differ from Pillow's"  # about two levels in 255


def _torch(device: torch.device) -> None:
    images, weights = torch.randn(2, 3, 16, 16), torch.randn(8, 3, 3, 3)
    result = torch.conv2d(images.to(device), weights.to(device)).cpu().double()
    torch.testing.assert_close(result, torch.conv2d(images.double(), weights.double()), atol=0.05, rtol=0)


def _faiss(device: torch.device) -> None:
    queries, bank = torch.randn(8, 64, device=device), torch.randn(500, 64, device=device)
    found = make_search(pick_knn("faiss", device.type), device)(queries, bank, 5)
    assert torch.equal(found, torch_search(queries, bank, 5)), "its neighbours differ from torch's"


def _triton(device: torch.device) -> None:
    from fastuda.kernels import ops

    a, b, bank = torch.randn(9, 12, device=device, requires_grad=True), *torch.randn(2, 9, 12, device=device)
    calls = {
        "cross_correlation": (a, b),
        "instance_correlation": (a, b, bank, 0.1, 8),
        "mcc": (a, 2.5, True),
        "leco": (a, b, 2.5),
    }
    for name, arguments in calls.items():
        values = (getattr(form, name)(*arguments) for form in (ops, plain))
        torch.testing.assert_close(*((value, *torch.autograd.grad(value, a)) for value in values), rtol=1e-3, atol=1e-5)
    _loader("triton", device)


SELF_TESTS: dict[str, Callable[[torch.device], None]] = {
    "torch": _torch,
    "triton": _triton,
    "dali": lambda device: _loader("dali", device),
    "faiss": _faiss,
}

if __name__ == "__main__":
    torch.manual_seed(0)
    SELF_TESTS[sys.argv[1]](torch.device(pick_device("auto")))
