"""A stored model's outputs for any number of images, batch by batch."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import cache
from weakref import WeakSet

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastuda.api.backends.isolation import failed_parts
from fastuda.data.files import sample_span
from fastuda.data.memory import Data
from fastuda.data.ranges import Range, choose, fit
from fastuda.data.readers import read_index
from fastuda.evaluation.inference import apply_head, batch_size, infer
from fastuda.loaders.choose import make_decoder
from fastuda.loaders.file_loader import FileLoader
from fastuda.models.network import Network
from fastuda.runs.model import Model
from fastuda.runtime.console import warn
from fastuda.runtime.devices import DTYPES, device_choices, is_nvidia, keep_freed_memory, precision_choices
from fastuda.runtime.errors import UnreadableImages, machine_errors
from fastuda.runtime.libraries import installed
from fastuda.runtime.storage import PathLike

# For fewer files, DALI's self-test would take longer than Pillow's decoding.
DALI_FROM_IMAGES = 2000

_laid_out: WeakSet[Network] = WeakSet()


def _placed(network: Network, device: torch.device) -> Network:
    """Moving a network to where it already is would cost a good part of one image's forward pass."""
    if network not in _laid_out or next(network.parameters()).device != torch.empty(0, device=device).device:
        _laid_out.add(network.to(device, memory_format=torch.channels_last))  # type: ignore[call-overload]
    return network


def _decoder_for(images: int, device: torch.device) -> str:
    if images < DALI_FROM_IMAGES or not (is_nvidia(device.type) and installed("dali")):
        return "pillow"
    for cause in failed_parts(["decoder=dali"], torch.device("cuda", torch.cuda.current_device())).values():
        warn(f"DALI does not work here ({cause}), so Pillow decodes the images.")
        return "pillow"
    return "dali"


def _scale(model: Model, paths: Sequence[str]) -> Callable[[], Range | None]:
    """Picks one of the model's ranges for all of `paths`, when the first deep image turns up."""
    lock = threading.Lock()

    @cache
    def pick() -> Range | None:
        span, images = sample_span(paths)
        if span is None:
            return next(iter((model.ranges or {}).values()), None)
        if model.ranges is not None:
            return choose(list(model.ranges.values()), span, images)
        if fit(span) not in (Range(0, 1), Range(0, 255), Range(0, 65535)):
            warn(f"This run is too old to know the range of these images ({span}), and may misread them. Train again.")
        return None

    def locked() -> Range | None:
        with lock:
            return pick()

    return locked


def classify(
    model: Model, paths: Sequence[str], device_name: str, precision: str, output: str = "p"
) -> Iterator[tuple[list[int], Tensor]]:
    """Positions in `paths` with that `output` of the head. Raises UnreadableImages after giving all the rest."""
    device = torch.device(device_choices(device_name)[0])
    dtype = DTYPES[precision_choices(precision, device.type)[0]]
    if device.type == "cpu":
        keep_freed_memory()
    network = _placed(model.network, device)
    with closing(make_decoder(_decoder_for(len(paths), device), device)) as decoder:
        loader = FileLoader(model.preprocessing, device, paths, decoder, _scale(model, paths))
        batches = np.split(np.arange(len(paths)), range(0, len(paths), batch_size(loader))[1:])
        with closing(infer("Predicting", network, loader, batches, dtype)) as inferred:
            for rows, features in inferred:
                yield rows.tolist(), getattr(apply_head(network, features), output).cpu()
    if loader.unreadable:
        raise UnreadableImages(loader.unreadable)


def outputs(
    model: Model,
    images: Data,
    output: str,
    *,
    root: PathLike | None = None,
    replace_prefix: Sequence[str] = (),
    device: str = "auto",
    precision: str = "fp32",
) -> NDArray[np.float32]:
    """That `output` of the head for all images, as one array."""
    with machine_errors():
        paths = read_index(images, root, replace_prefix, labels=False).paths
        return torch.cat([batch for _, batch in classify(model, paths, device, precision, output)]).numpy()
