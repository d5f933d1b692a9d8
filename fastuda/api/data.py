"""A job's images, split into their roles and behind a loader."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fastuda.api.job import Job
from fastuda.data.cache import fingerprint
from fastuda.data.index import Integers
from fastuda.data.store import ImageStore
from fastuda.loaders.choose import make_loader, open_store
from fastuda.loaders.features import FeatureLoader
from fastuda.loaders.loader import Loader
from fastuda.loaders.plan import Plan
from fastuda.loaders.streams import Dataset, Stream
from fastuda.methods.streams import datasets
from fastuda.models.backbone import CUSTOM_BACKBONE
from fastuda.models.folding import folded
from fastuda.models.network import Network
from fastuda.models.preprocessing import sides
from fastuda.runs.identity import WEIGHTS
from fastuda.runtime.devices import DTYPES

SOURCE, TARGET, TEST = range(3)
MAX_HELD_OUT = 2000
NEVER_HELD_OUT = 4  # images of each class


@dataclass(frozen=True)
class Images:
    """A run's images, as rows of one store."""

    store: ImageStore
    loader: Loader
    labels: Integers  # of all source rows
    source_rows: Integers  # those trained on
    held_out_rows: Integers

    @property
    def target_rows(self) -> Integers:
        return self.store.rows(TARGET)

    @property
    def datasets(self) -> dict[str, Dataset]:
        return datasets(self.source_rows, self.target_rows, self.labels[self.source_rows])


def split_source(labels: Integers, fraction: float) -> tuple[Integers, Integers]:
    """Rows to train on, and rows held out for DEV: the same for every seed, and spread evenly over the classes."""
    by_class = np.argsort(labels, kind="stable")
    place_in_class = np.arange(len(labels)) - np.searchsorted(labels[by_class], labels[by_class])
    spare = by_class[place_in_class >= NEVER_HELD_OUT]
    count = min(int(fraction * len(labels)), MAX_HELD_OUT, len(spare))
    held_out = np.sort(spare[np.arange(count) * len(spare) // max(count, 1)])
    return np.delete(np.arange(len(labels)), held_out), held_out


def open_images(job: Job, device: torch.device) -> Images:
    config, task = job.config, job.task
    store = open_store(
        list(zip(task.files, job.ranges, strict=True)), config.image_size, config.decoder, device, config.cache
    )
    loader = make_loader(config.loader, store, job.model.preprocessing, device)
    labels = task.source.labels[task.files[SOURCE].order]
    return Images(store, loader, labels, *split_source(labels, config.holdout))


def extract_features(job: Job, images: Images, streams: Collection[Stream]) -> FeatureLoader:
    """The loader for a frozen backbone, with the views that `streams` show."""
    config, backbone, pixels = job.config, job.model.network.eval().backbone, images.loader

    quick = Network(backbone if config.backbone == CUSTOM_BACKBONE else folded(backbone), job.model.network.head)

    @torch.no_grad()
    def embed(plan: Plan, exact: bool) -> Tensor:
        dtype = torch.float32 if exact else DTYPES[config.precision]
        return (job.model.network if dtype == torch.float32 else quick).encode(pixels.views(plan, dtype))

    tensors = []
    if config.backbone == CUSTOM_BACKBONE:  # its code may have changed, which only its output shows
        noise = torch.randn(2, 3, *sides(config.image_size), generator=torch.Generator().manual_seed(0))
        with torch.no_grad():
            tensors.append(backbone(noise.to(pixels.device)))
    arrays = (tensor.cpu().double().numpy() for tensor in tensors)
    identity = fingerprint(
        repr(backbone),
        job.model.preprocessing,
        config.precision,
        config.loader,
        config.device,
        config.decoder,
        job.inputs[WEIGHTS],
        *arrays,
    )
    width = job.model.network.head.width
    loader = FeatureLoader(
        pixels.preprocessing, pixels.device, images.store, config.augment, embed, identity, width, job.begun_in == 1
    )
    for domain, name in enumerate(images.datasets):
        kinds = {stream.strong for stream in streams if stream.data == name}
        loader.extract(domain, weak=False in kinds, strong=True in kinds)
    if job.task.test:
        loader.extract(TEST)
    return loader
