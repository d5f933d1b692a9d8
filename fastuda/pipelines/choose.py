"""Loaders and decoders by name. DALI and Triton are imported only when picked."""

from collections.abc import Sequence
from contextlib import closing

import torch

from fastuda.data.files import Files
from fastuda.data.images import Decoder, stored_size
from fastuda.data.ranges import Range
from fastuda.data.store import ImageStore, open_domain
from fastuda.models.preprocessing import Preprocessing
from fastuda.pipelines.loader import Loader
from fastuda.pipelines.torch_loader import TorchLoader


def make_decoder(name: str, device: torch.device) -> Decoder:
    if name == "dali":
        from fastuda.pipelines.dali_decoder import DaliDecoder

        return DaliDecoder(device)
    return Decoder()


def open_store(
    domains: Sequence[tuple[Files, Range | None]], image_size: int, decoder: str, device: torch.device, cache: bool
) -> ImageStore:
    side = stored_size(image_size)
    with closing(make_decoder(decoder, device)) as decode:
        return ImageStore([open_domain(*domain, side, decode, cache) for domain in domains], side, decode)


def make_loader(name: str, store: ImageStore, preprocessing: Preprocessing, device: torch.device) -> Loader:
    if name == "dali":
        from fastuda.pipelines.dali_loader import DaliLoader

        return DaliLoader(preprocessing, device, store)
    if name == "triton":
        from fastuda.pipelines.triton_loader import TritonLoader

        return TritonLoader(preprocessing, device, store)
    return TorchLoader(preprocessing, device, store)
