"""Loaders and decoders by name. DALI and Triton are imported only when picked."""

from collections.abc import Sequence

import torch

from fastuda.backends import installed
from fastuda.data.images import Decoder, decode_with_pillow, stored_size
from fastuda.data.index import Index
from fastuda.data.store import ImageStore, open_domain
from fastuda.models.preprocessing import Preprocessing
from fastuda.pipelines.loader import Loader
from fastuda.pipelines.torch_loader import TorchLoader


def make_decoder(loader: str, device: torch.device) -> tuple[Decoder, str]:
    """The decoder that goes with a loader, and its name for the cache."""
    if loader == "dali" or (loader == "triton" and device.type == "cuda" and installed("dali")):
        from fastuda.pipelines.dali_loader import DaliDecoder

        return DaliDecoder(device), f"dali on {device.type}"
    return decode_with_pillow, "pillow"


def open_store(indexes: Sequence[Index], image_size: int, loader: str, device: torch.device, cache: bool) -> ImageStore:
    side = stored_size(image_size)
    decoder, decoder_name = make_decoder(loader, device)
    return ImageStore([open_domain(index, side, decoder, decoder_name, cache) for index in indexes], side)


def make_loader(name: str, store: ImageStore, preprocessing: Preprocessing, device: torch.device) -> Loader:
    if name == "dali":
        from fastuda.pipelines.dali_loader import DaliLoader

        return DaliLoader(preprocessing, device, store)
    if name == "triton":
        from fastuda.pipelines.triton_loader import TritonLoader

        return TritonLoader(preprocessing, device, store)
    return TorchLoader(preprocessing, device, store)
