"""The usual and the tuned PyTorch loop, and the floor.

The two loops have fastuda's network, views and eager loss formulas, the Gram form of the instance loss included. They
decode a target image once for both its views.
"""

import random
import time
import warnings
from collections.abc import Callable
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import transforms

from fastuda import losses
from fastuda.api.job import Job
from fastuda.data.index import Index
from fastuda.kernels.augment_codes import GREY, SLOTS, Op
from fastuda.loaders.plan import operation_arguments
from fastuda.loaders.torch_loader import apply_operation
from fastuda.memory.bank import Bank
from fastuda.memory.search import torch_search
from fastuda.methods import Context, Embeddings, Outputs, Survey, Term
from fastuda.methods.registry import known_terms
from fastuda.models.fused_resnet import FusedResNet
from fastuda.models.network import EMBEDDING, Head, Network, View
from fastuda.models.preprocessing import Preprocessing, sides, stored_size
from fastuda.recipes.settings import make_config
from fastuda.runtime.devices import DTYPES, autocast, keep_freed_memory
from fastuda.runtime.threads import cores
from fastuda.training.replay import EAGER_STEPS, Replay


def strong_operations(image: Image.Image) -> Image.Image:
    for _ in range(SLOTS):
        if random.random() < 0.5:
            op, level, sign = random.randrange(len(Op)), random.randint(1, 9), random.choice((-1, 1))
            amount, warp = operation_arguments(np.array(op), np.array(level), np.array(sign), image.width)
            image = apply_operation(image, op, float(amount), warp.tolist())
    left, top = random.randrange(image.width) - 8, random.randrange(image.height) - 8
    image.paste((GREY,) * 3, (left, top, left + 16, top + 16))
    return image


class Files(Dataset[Any]):
    def __init__(self, index: Index, preprocessing: Preprocessing, strong: bool) -> None:
        self.index, size = index, preprocessing.image_size
        self.resize = transforms.Resize(stored_size(size))
        crop = [transforms.RandomCrop(size), transforms.RandomHorizontalFlip()]
        finish = [transforms.ToTensor(), transforms.Normalize(preprocessing.mean, preprocessing.std)]
        self.views = [transforms.Compose(crop + extra + finish) for extra in ([], [strong_operations])[: 1 + strong]]

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, row: int) -> tuple[Any, ...]:
        image = self.resize(Image.open(self.index.paths[row]).convert("RGB"))
        return row, self.index.labels[row], *(view(image) for view in self.views)


def data_loader(files: Files, batch: int, workers: int, **options: Any) -> DataLoader[Any]:
    """Workers fork. Python 3.14's default would have each import torch again, and charge that to the baseline."""
    warnings.filterwarnings("ignore", "This DataLoader will create")  # the usual loop has 4 workers on any machine
    return DataLoader(files, batch, num_workers=workers, multiprocessing_context="fork" if workers else None, **options)


def endless(job: Job, workers: int, **options: Any) -> Any:
    """Pairs of a source batch and a target batch, with no stall between epochs."""
    loaders = []
    for index, strong in ((job.task.source, False), (job.task.target, True)):
        files = Files(index, job.model.preprocessing, strong)
        sampler = RandomSampler(files, num_samples=10**9)
        loaders.append(data_loader(files, job.config.batch_size, workers, sampler=sampler, **options))
    return zip(*loaders, strict=True)


def loader_seconds(job: Job, batches: int) -> float:
    """The processor time that the usual loader takes for a step's views."""
    started = time.process_time()
    for source, target in islice(endless(job, workers=0), batches):
        torch.cat([source[2], *target[2:]])
    return (time.process_time() - started) / batches


def random_survey(context: Context, device: torch.device) -> Survey:
    """Banks to time steps with. Their values do not matter, and real ones take a pass over the data."""

    def unit(rows: int) -> Tensor:
        return nn.functional.normalize(torch.randn(rows, EMBEDDING, device=device), dim=1)

    target = Embeddings(unit(context.target_images), torch.randn(context.target_images, context.classes).softmax(1))
    return Survey(lambda: unit(context.source_images), lambda: target, torch.zeros(context.source_images))


def total_loss(terms: list[Term], views: tuple[View, ...], labels: Tensor, source: Tensor, target: Tensor) -> Tensor:
    """`source` and `target` are the images' positions. It is taken halfway through a run."""
    index = {"source": source, "weak": target, "strong": target}
    outputs = Outputs(dict(zip(index, views, strict=False)), index, {"source": labels}, views[0].z.new_full((), 0.5))
    loss = nn.functional.cross_entropy(outputs.source.logits, outputs.source_labels)
    return loss + sum(term.options.weight * value for term in terms for value in term(outputs).values())


def pytorch_loop(job: Job, device: torch.device, tuned: bool) -> Callable[[], object]:
    config, network, gpu = job.config, job.model.network.to(device).train(), device.type == "cuda"
    torch.backends.cudnn.benchmark = True
    sizes = (len(job.task.classes.names), len(job.task.source), len(job.task.target), config.batch_size)
    context = Context(*sizes, torch_search, network, config.steps)
    terms = [known_terms()[name](options, context).to(device) for name, options in job.options.items()]
    for term in terms:
        term.begin(random_survey(context, device))

    layout = torch.channels_last if tuned else torch.contiguous_format
    dtype = DTYPES[config.precision] if tuned else torch.float32
    network.to(memory_format=layout)
    backbone = torch.compile(network.backbone) if tuned and gpu else network.backbone
    groups = [{"params": network.backbone.parameters(), "lr": 1e-3}, {"params": network.head.parameters()}]
    optimizer = torch.optim.SGD(groups, 1e-2, momentum=0.9, nesterov=True, weight_decay=5e-4, fused=tuned or None)
    batches = endless(job, cores(), pin_memory=gpu, persistent_workers=True) if tuned else endless(job, 4)

    def step() -> None:
        source, target = ([tensor.to(device, non_blocking=tuned) for tensor in batch] for batch in next(batches))
        with autocast(device, dtype):
            features = backbone(torch.cat([source[2], *target[2:]]).contiguous(memory_format=layout))
        views = network.head(features).split(config.batch_size)
        with losses.use("torch"):
            loss = total_loss(terms, views, source[1], source[0], target[0])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if not tuned:
            loss.item()

    return step


def floor(job: Job, device: torch.device) -> Callable[[], object]:
    """The backbone and its optimizer alone, on a resident batch, with every trick that fastuda knows."""
    config, dtype = job.config, DTYPES[job.config.precision]
    keep_freed_memory()
    torch.backends.cudnn.benchmark = True
    backbone = job.model.network.backbone.to(device, memory_format=torch.channels_last).train()
    forward = FusedResNet(backbone) if config.fuse_backbone else backbone
    forward = torch.compile(forward, dynamic=False) if config.compile is True else forward
    images = torch.randn(3 * config.batch_size, 3, *sides(config.image_size), device=device)
    images = images.to(dtype, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(backbone.parameters(), 1e-4, momentum=0.9, nesterov=True, weight_decay=5e-4, fused=True)

    def step(_: object) -> dict[str, Tensor]:
        optimizer.zero_grad()
        with autocast(device, dtype):
            features = forward(images)
        features.float().square().mean().backward()
        optimizer.step()
        return {}

    if not config.cuda_graphs:
        return lambda: step({})
    replay, taken = Replay(step, device), count()
    return lambda: replay.warm({}) if next(taken) < EAGER_STEPS else replay({})


def head_step(method: str, sizes: tuple[int, int, int, int], width: int, device: torch.device) -> Callable[[], object]:
    """All of a step but the backbone: the head, the terms with their banks, and SGD, on resident features.

    `sizes` are the classes, the source images, the target images and the batch size.
    """
    options = make_config({"source": ".", "target": ".", "method": method}).term_options()
    head, batch = Head(width, sizes[0]).to(device), sizes[3]
    context = Context(*sizes, torch_search, Network(nn.Identity(), head), 1)
    terms = [known_terms()[name](each, context).to(device) for name, each in options.items()]
    for bank in (module for term in terms for module in term.modules() if isinstance(module, Bank)):
        bank.rows.uniform_(0, 2 / context.classes)
    optimizer = torch.optim.SGD(nn.ModuleList([head, *terms]).parameters(), 1e-4, momentum=0.9, fused=True)
    features = torch.randn(
        max((term.views for term in terms), default=1) * batch, width, device=device, requires_grad=True
    )
    labels, source, target = (torch.randint(size, (batch,), device=device) for size in context[:3])

    def step() -> None:
        optimizer.zero_grad()
        total_loss(terms, head(features).split(batch), labels, source, target).backward()
        optimizer.step()

    return step
