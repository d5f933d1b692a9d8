"""Loaders and decoders by name. DALI and Triton are imported only when picked."""

from collections.abc import Sequence
from contextlib import closing

import torch

from fastuda.data.files import Files
from fastuda.data.images import Decoder
from fastuda.data.ranges import Range
from fastuda.data.store import ImageStore, open_domain
from fastuda.loaders.loader import Loader
from fastuda.loaders.torch_loader import TorchLoader
from fastuda.models.preprocessing import Preprocessing, Size, stored_size


def make_decoder(name: str, device: torch.device) -> Decoder:
    if name == "dali":
        from fastuda.loaders.dali_decoder import DaliDecoder

        return DaliDecoder(device)
    return Decoder()


def open_store(
    domains: Sequence[tuple[Files, Range | None]], image_size: Size, decoder: str, device: torch.device, cache: bool
) -> ImageStore:
    size = stored_size(image_size)
    with closing(make_decoder(decoder, device)) as decode:
        return ImageStore([open_domain(*domain, size, decode, cache) for domain in domains], size, decode)


def make_loader(name: str, store: ImageStore, preprocessing: Preprocessing, device: torch.device) -> Loader:
    if name == "dali":
        from fastuda.loaders.dali_loader import DaliLoader

        return DaliLoader(preprocessing, device, store)
    if name == "triton":
        from fastuda.loaders.triton_loader import TritonLoader

        return TritonLoader(preprocessing, device, store)
    return TorchLoader(preprocessing, device, store)
