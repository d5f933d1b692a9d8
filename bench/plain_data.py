"""How the two PyTorch loops get their images: Pillow and torchvision, in DataLoaders."""

import math
import random
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import transforms

from fastuda.data.index import Index
from fastuda.kernels.augment_codes import GREY, SLOTS, Op
from fastuda.loaders.plan import operation_arguments
from fastuda.loaders.torch_loader import apply_operation
from fastuda.models.preprocessing import Preprocessing, normalized, stored_size
from fastuda.runtime.threads import cores

USUAL_WORKERS = 4
MOST_KEPT_BYTES = 4e9  # of a domain's resized images


def strong_operations(image: Image.Image) -> Image.Image:
    for _ in range(SLOTS):
        if random.random() < 0.5:
            op, level, sign = random.randrange(len(Op)), random.randint(1, 9), random.choice((-1, 1))
            amount, warp = operation_arguments(np.array(op), np.array(level), np.array(sign), image.width)
            image = apply_operation(image, op, float(amount), warp.tolist())
    left, top = random.randrange(image.width) - 8, random.randrange(image.height) - 8
    image.paste((GREY,) * 3, (left, top, left + 16, top + 16))
    return image


class Views(Dataset[Any]):
    """An image's position, its label, and each of its `views`, from one decoding."""

    def __init__(self, domain: "Domain", views: Sequence[str]) -> None:
        self.domain, size = domain, domain.preprocessing.image_size
        mean, std = domain.preprocessing.mean, domain.preprocessing.std
        weak = [transforms.RandomCrop(size), transforms.RandomHorizontalFlip()]
        kinds = {"centre": [transforms.CenterCrop(size)], "weak": weak, "strong": [*weak, strong_operations]}
        finish = (
            [transforms.PILToTensor()] if domain.tuned else [transforms.ToTensor(), transforms.Normalize(mean, std)]
        )
        self.views = [transforms.Compose(kinds[view] + finish) for view in views]

    def __len__(self) -> int:
        return len(self.domain.index)

    def __getitem__(self, row: int) -> tuple[Any, ...]:
        image = self.domain.kept[row] if self.domain.kept else self.domain.read(row)
        return row, self.domain.index.labels[row], *(view(image) for view in self.views)


class Domain:
    """A `tuned` one decodes each file once where the images fit in memory, and normalises them on the device."""

    def __init__(self, index: Index, preprocessing: Preprocessing, device: torch.device, tuned: bool) -> None:
        self.index, self.preprocessing, self.device, self.tuned = index, preprocessing, device, tuned
        size = stored_size(preprocessing.image_size)
        self.resize, self.kept = transforms.Resize(size), []
        self.gain, self.offset = preprocessing.gain_and_offset(device)
        if tuned and 3 * math.prod(size) * len(index) <= MOST_KEPT_BYTES:
            with ThreadPoolExecutor(cores()) as pool:
                self.kept = list(pool.map(self.read, range(len(index))))

    def read(self, row: int) -> Image.Image:
        return self.resize(Image.open(self.index.paths[row]).convert("RGB"))

    def loader(self, views: Sequence[str], batch: int, workers: int | None = None, **options: Any) -> DataLoader[Any]:
        """Workers fork. Python 3.14's default would have each import torch again, and charge that to the baseline."""
        warnings.filterwarnings("ignore", "This DataLoader will create")  # the usual loop has 4 workers on any machine
        workers = (cores() if self.tuned else USUAL_WORKERS) if workers is None else workers
        options |= {"pin_memory": self.tuned and self.device.type == "cuda", "num_workers": workers}
        return DataLoader(Views(self, views), batch, multiprocessing_context="fork" if workers else None, **options)

    def endless(self, views: Sequence[str], batch: int, workers: int | None = None) -> Iterator[list[Tensor]]:
        """With no stall between epochs."""
        return iter(self.loader(views, batch, workers, sampler=RandomSampler(self.index.paths, num_samples=10**9)))

    def on_device(self, views: Sequence[Tensor]) -> Tensor:
        """Batches of views, as one input of the network."""
        images = torch.cat([view.to(self.device, non_blocking=self.tuned) for view in views])
        if self.tuned:
            return normalized(images.permute(0, 2, 3, 1).contiguous(), self.gain, self.offset, torch.float32)
        return images
