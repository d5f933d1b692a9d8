"""The one inference pass. It serves refreshes, a run's own figures, `eval` and `predict`."""

from collections.abc import Generator, Sequence
from contextlib import closing, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from fastuda.data.index import Integers
from fastuda.loaders.features import FeatureLoader
from fastuda.loaders.loader import Inputs, Loader, to_device
from fastuda.loaders.plan import center_plan
from fastuda.models.folding import folded
from fastuda.models.network import Network, View
from fastuda.runtime.console import progress
from fastuda.runtime.devices import autocast

FOLD_FROM_IMAGES = 200  # for fewer, copying the backbone takes longer than it saves


class Inferred(NamedTuple):
    """`rows` are those of the batch that could be read."""

    rows: Tensor
    features: Tensor


def batch_size(loader: Loader) -> int:
    return 1024 if isinstance(loader, FeatureLoader) else 32 if loader.device.type == "cpu" else 256


@torch.no_grad()
def apply_head(network: Network, features: Tensor) -> View:
    with autocast(features.device, torch.float32):  # whatever the caller's autocast
        view: View = network.head(features)
    return view


def infer(
    title: str, network: Network, loader: Loader, batches: Sequence[Integers], dtype: torch.dtype
) -> Generator[Inferred]:
    """The features of the centre views of each batch of rows, in eval mode."""

    def load(rows: Integers) -> Inputs:
        return {"rows": torch.from_numpy(rows)} | loader.load(center_plan(rows, loader.preprocessing.image_size))

    network.eval()
    if dtype != torch.float32 and sum(map(len, batches)) >= FOLD_FROM_IMAGES:
        network = Network(folded(network.backbone), network.head)
    bar = progress(title, sum(map(len, batches)), "images") if len(batches) > 1 else nullcontext(lambda count: None)
    with bar as advance, closing(loader.ahead(load, batches)) as loaded:
        for inputs in loaded:
            if len(rows := inputs.pop("rows")):
                with torch.no_grad():
                    features = network.encode(loader.render(to_device(inputs, loader.device), dtype))
                advance(len(rows))
                yield Inferred(rows, features)
