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
from fastuda.data.task import LABELLED, SOURCE, TARGET, TEST
from fastuda.loaders.choose import make_loader, open_store
from fastuda.loaders.features import FeatureLoader
from fastuda.loaders.loader import Loader
from fastuda.loaders.plan import Plan
from fastuda.loaders.streams import Dataset, Stream
from fastuda.methods.fitting.examples import places_in_group
from fastuda.models.backbone import CUSTOM_BACKBONE
from fastuda.models.folding import folded
from fastuda.models.network import Network
from fastuda.models.preprocessing import sides
from fastuda.runs.identity import WEIGHTS
from fastuda.runtime.devices import DTYPES

MAX_HELD_OUT = 2000
NEVER_HELD_OUT = 4  # images of each class


@dataclass(frozen=True)
class Images:
    """A run's images, as rows of one store, whose domains have these `roles`. Streams draw from the `datasets`."""

    store: ImageStore
    loader: Loader
    roles: list[str]
    datasets: dict[str, Dataset]
    held_out: Dataset

    def rows(self, role: str) -> Integers:
        return self.store.rows(self.roles.index(role)) if role in self.roles else np.arange(0)


def split_source(labels: Integers, fraction: float) -> tuple[Integers, Integers]:
    """Rows to train on, and rows held out: the same for every seed, and spread evenly over the classes."""
    by_class = np.argsort(labels, kind="stable")
    spare = by_class[places_in_group(labels)[by_class] >= NEVER_HELD_OUT]
    count = min(int(fraction * len(labels)), MAX_HELD_OUT, len(spare))
    held_out = np.sort(spare[np.arange(count) * len(spare) // max(count, 1)])
    return np.delete(np.arange(len(labels)), held_out), held_out


def store_of(job: Job, device: torch.device) -> ImageStore:
    config, domains = job.config, [(files, job.ranges[role]) for role, files in job.task.files.items()]
    return open_store(domains, config.image_size, config.decoder, device, config.cache)


def open_images(job: Job, device: torch.device) -> Images:
    task, store, labels = job.task, store_of(job, device), job.task.labels(SOURCE)
    kept, held_out = split_source(labels, job.config.holdout)  # the source is the store's first domain
    loader = make_loader(job.config.loader, store, job.model.preprocessing, device)
    images = Images(store, loader, list(task.files), {}, Dataset(held_out, labels[held_out]))
    origins = None if task.origins is None else task.origins[task.files[SOURCE].order][kept]
    images.datasets[SOURCE] = Dataset(kept, labels[kept], origins)
    unseen = task.unseen(TARGET)
    images.datasets[TARGET] = Dataset(images.rows(TARGET)[unseen if len(unseen) else slice(None)])
    images.datasets[LABELLED] = Dataset(images.rows(LABELLED), task.labels(LABELLED))
    return images


def extract_features(job: Job, images: Images, streams: Collection[Stream]) -> FeatureLoader:
    """The loader for a frozen backbone, with the views that `streams` show."""
    config, backbone, pixels = job.config, job.model.network.eval().backbone, images.loader

    quick = Network(folded(backbone), job.model.network.head)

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
    for domain, role in enumerate(images.roles):
        kinds = {stream.strong for stream in streams if stream.data == role}
        # What the run reports must be what `eval` and `predict` give. A closed-form fit needs no such precision.
        exact = role in (TARGET, TEST) or bool(streams) or config.precision == "fp32"
        loader.extract(domain, weak=False in kinds, strong=True in kinds, exact=exact)
    return loader
