"""A stored model's class probabilities for any number of image files, batch by batch."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import cache

import numpy as np
import torch
from torch import Tensor

from fastuda.api.backends.isolation import failed_parts
from fastuda.data.files import sample_span
from fastuda.data.ranges import Range, choose, fit
from fastuda.evaluation.inference import batch_size, infer
from fastuda.loaders.choose import make_decoder
from fastuda.loaders.file_loader import FileLoader
from fastuda.runs.model import Model
from fastuda.runtime.console import warn
from fastuda.runtime.devices import DTYPES, device_choices, is_nvidia, keep_freed_memory, precision_choices
from fastuda.runtime.errors import UnreadableImages
from fastuda.runtime.libraries import installed

# For fewer files, DALI's self-test would take longer than Pillow's decoding.
DALI_FROM_IMAGES = 2000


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
    model: Model, paths: Sequence[str], device_name: str, precision: str
) -> Iterator[tuple[list[int], Tensor]]:
    """Positions in `paths` with their probabilities. Raises UnreadableImages at the end, having given all the rest."""
    device = torch.device(device_choices(device_name)[0])
    dtype = DTYPES[precision_choices(precision, device.type)[0]]
    if device.type == "cpu":
        keep_freed_memory()
    network = model.network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    with closing(make_decoder(_decoder_for(len(paths), device), device)) as decoder:
        loader = FileLoader(model.preprocessing, device, paths, decoder, _scale(model, paths))
        batches = np.split(np.arange(len(paths)), range(0, len(paths), batch_size(loader))[1:])
        with closing(infer("Predicting", network, loader, batches, dtype)) as inferred:
            for rows, _, view in inferred:
                yield rows.tolist(), view.p.cpu()
    if loader.unreadable:
        raise UnreadableImages(loader.unreadable)
