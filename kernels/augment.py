"""Three views of a batch from resized images. Run it with `python kernels/run.py augment`.

`pillow` is the torch loader, copy to the device included. `eager` and `compiled` are a lower bound for a PyTorch
version: they gather, crop, flip and normalise, and take the strong operations' result as given.
"""

import numpy as np
import torch
from harness import DEVICE, GPU, Benchmark, Forms
from torch import Tensor

from fastuda.data.cache import Rows
from fastuda.data.images import Decoder
from fastuda.data.store import Domain, ImageStore
from fastuda.loaders.choose import make_loader
from fastuda.loaders.loader import to_device
from fastuda.loaders.plan import AugmentConfig
from fastuda.loaders.streams import Planner
from fastuda.methods.streams import Views, datasets
from fastuda.models.preprocessing import Preprocessing, normalized, stored_size


def forms(batch: int, size: int) -> Forms:
    side, count = stored_size(size)[0], 4 * batch
    pixels = np.random.default_rng(0).integers(0, 256, (count, side, side, 3), np.uint8)
    store = ImageStore(
        [Domain([""] * count, np.arange(count, dtype=np.uint64), None, Rows.of(pixels))], side, Decoder()
    )
    planner = Planner(datasets(store.rows(0), store.rows(0)), batch, size, AugmentConfig(), 0)
    plan = planner.over(Views.STRONG_TARGET.streams)(0).plan
    fused, host = (make_loader(name, store, Preprocessing(size), DEVICE) for name in ("triton", "torch"))
    inputs = to_device(fused.load(plan), DEVICE)

    # The finished strong views go back among the images, to be cropped like the weak ones.
    strong = np.zeros((batch, side, side, 3), np.uint8)
    strong[:, :size, :size] = host.load(plan)["views"][2 * batch :]
    images, crops = torch.from_numpy(np.concatenate([pixels, strong])).to(DEVICE), inputs["crops"].long()
    crops[2 * batch :] = 0
    crops[2 * batch :, 0] = torch.arange(count, count + batch)

    def crop() -> Tensor:
        row, left, top, flip = crops.T[..., None, None]
        steps = torch.arange(size, device=DEVICE)
        views = images[row, top + steps[:, None], left + torch.where(flip == 1, size - 1 - steps, steps)]
        return normalized(views, host.gain, host.offset, torch.bfloat16)

    torch.compiler.reset()
    return {
        "triton": lambda: fused.render(inputs, torch.bfloat16),
        "pillow": lambda: host.views(plan, torch.bfloat16),
        "eager": crop,
    } | ({"compiled": torch.compile(crop, dynamic=False)} if GPU else {})


BENCHMARK = Benchmark("batch x size", [(32, 224), (32, 112), (128, 224), (1024, 224), (36, 299)], (2, 28), forms)
