"""Each fast part against its plain form, on a tiny input. `isolation.py` runs them in child processes."""

import sys
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from fastuda import losses
from fastuda.api.backends.isolation import PASSED
from fastuda.data.cache import Rows
from fastuda.data.images import Decoder
from fastuda.data.store import Domain, ImageStore
from fastuda.kernels.augment_codes import SLOTS, Op
from fastuda.loaders.choose import make_decoder, make_loader
from fastuda.loaders.loader import Inputs, to_device
from fastuda.loaders.plan import AugmentConfig, operation_arguments
from fastuda.loaders.streams import Planner
from fastuda.memory.search import faiss_search, torch_search
from fastuda.methods.streams import Views, datasets
from fastuda.models.preprocessing import Preprocessing
from fastuda.runtime.devices import DTYPES, autocast
from fastuda.runtime.errors import one_line
from fastuda.training.replay import EAGER_STEPS, Replay

CPU = torch.device("cpu")


def _require_close(found: Tensor, expected: Tensor, tolerance: float, what: str) -> None:
    found, expected = found.detach().cpu().double(), expected.detach().cpu().double()
    if not (found - expected).norm() <= tolerance * expected.norm():
        raise ArithmeticError(f"its {what} differ from the plain form's")


def _training(device: torch.device, precision: str = "fp32", compiled: bool = False, captured: bool = False) -> None:
    """A few steps of a small network, beside the same steps on the CPU."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    initial = nn.Sequential(*layers, nn.Linear(72, 4)).to(memory_format=torch.channels_last)
    batches = [{"images": torch.randn(16, 8, 8, 3).permute(0, 3, 1, 2)} for _ in range(EAGER_STEPS + 3)]

    def stepper(where: torch.device, dtype: torch.dtype, compiled: bool) -> Callable[[Inputs], Inputs]:
        network = deepcopy(initial).to(where)
        forward = torch.compile(network, dynamic=False) if compiled else network
        optimizer = torch.optim.SGD(network.parameters(), 0.1, momentum=0.9, fused=True)

        def step(inputs: Inputs) -> Inputs:
            optimizer.zero_grad()
            with autocast(where, dtype):
                logits = forward(inputs["images"])
            logits.float().square().mean().backward()
            optimizer.step()
            return {"logits": logits.detach()}

        return step

    plain, fast = stepper(CPU, torch.float32, False), stepper(device, DTYPES[precision], compiled)
    replay = Replay(fast, device) if captured else None
    for number, batch in enumerate(batches):
        if replay:
            found = replay.warm(batch) if number < EAGER_STEPS else replay(batch)
        else:
            found = fast(to_device(batch, device))
        _require_close(found["logits"], plain(batch)["logits"], 0.1, "training steps")


def _losses(device: torch.device) -> None:
    a, b, bank = torch.randn(9, 12, device=device, requires_grad=True), *torch.randn(2, 9, 12, device=device)
    calls: list[Callable[[], Tensor]] = [
        partial(losses.cross_correlation, a, b),
        partial(losses.instance_correlation, a, b, bank),
        partial(losses.mcc, a),
        partial(losses.leco, a, b),
    ]
    for call in calls:
        with losses.use("triton"):
            found = call()
        with losses.use("torch"):
            expected = call()
        _require_close(found, expected, 1e-3, "values")
        _require_close(torch.autograd.grad(found, a)[0], torch.autograd.grad(expected, a)[0], 1e-3, "gradients")


def _fused_layers(device: torch.device) -> None:
    from fastuda.kernels.batch_norm import residual_batch_norm
    from fastuda.kernels.max_pool import max_pool

    x, norm = torch.randn(4, 16, 6, 6, device=device, requires_grad=True), nn.BatchNorm2d(16, device=device)
    for training in (True, False):  # `auto` keeps a trained backbone's statistics
        found = max_pool(residual_batch_norm(x, norm.train(training), x.flip(0))[0])
        expected = nn.functional.max_pool2d((norm(x) + x.flip(0)).relu(), 3, 2, 1)
        upstream = torch.randn_like(expected)
        _require_close(found, expected, 1e-3, "values")
        gradients = (torch.autograd.grad(each, x, upstream)[0] for each in (found, expected))
        _require_close(next(gradients), next(gradients), 1e-3, "gradients")


def _blobs(seed: int, size: tuple[int, int]) -> Image.Image:
    colors = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(colors).resize(size, Image.Resampling.BICUBIC)


def _loader(name: str, device: torch.device) -> None:
    count, side, size = len(Op) // SLOTS, 32, 28
    pixels = np.stack([np.asarray(_blobs(seed, (side, side))) for seed in range(count)])
    store = ImageStore(
        [Domain([""] * count, np.arange(count, dtype=np.uint64), None, Rows.of(pixels))], side, Decoder()
    )
    planner = Planner(datasets(store.rows(0), store.rows(0)), count, size, AugmentConfig(cutout=6), 0)
    ops = np.arange(count * SLOTS).reshape(count, SLOTS)  # each operation once
    amounts, warps = operation_arguments(ops, np.full_like(ops, 5), np.ones_like(ops), size)
    strong = planner.over(Views.STRONG_TARGET.streams)(0).plan._replace(ops=ops, amounts=amounts, warps=warps)
    fast, plain = (make_loader(each, store, Preprocessing(size), device) for each in (name, "torch"))
    for plan in (strong, planner.over(Views.SOURCE.streams)(0).plan):
        for found, expected in zip(fast.views(plan, torch.float32), plain.views(plan, torch.float32), strict=True):
            _require_close(found, expected, 0.05, "views")


def _decoder(device: torch.device) -> None:
    with TemporaryDirectory() as folder:
        paths = [str(Path(folder, f"image.{extension}")) for extension in ("jpg", "png", "bmp")]
        for seed, path in enumerate(paths):
            _blobs(seed, (96, 64)).save(path)
        found, expected = (torch.from_numpy(make_decoder(name, device)(paths, 32)) for name in ("dali", "pillow"))
    _require_close(found, expected, 0.02, "pixels")


def _faiss(device: torch.device) -> None:
    queries, bank = torch.randn(8, 64, device=device), torch.randn(500, 64, device=device)
    found = faiss_search(queries, bank, 5)
    _require_close(found, torch_search(queries, bank, 5), 0, "neighbours")


SELF_TESTS: dict[str, Callable[[torch.device], None]] = {
    **dict.fromkeys(["device=cpu", "device=cuda", "device=mps"], _training),
    "precision=bf16": partial(_training, precision="bf16"),
    "precision=fp16": partial(_training, precision="fp16"),
    "compile=true": partial(_training, compiled=True),
    "cuda_graphs=true": partial(_training, captured=True),
    "fuse_backbone=true": _fused_layers,
    "losses=triton": _losses,
    "loader=triton": partial(_loader, "triton"),
    "loader=dali": partial(_loader, "dali"),
    "decoder=dali": _decoder,
    "knn=faiss": _faiss,
}


def main(device_name: str, *parts: str) -> None:
    """Ends at the first failure, which may have left the device unusable."""
    device = torch.device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    for part in parts:
        torch.manual_seed(0)
        SELF_TESTS[part](device)
        print(PASSED, flush=True)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Exception as error:
        sys.exit(one_line(error))
