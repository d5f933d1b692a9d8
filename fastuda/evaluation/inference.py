"""A model's class probabilities for any number of image files, batch by batch."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import cache

import numpy as np
import torch
from torch import Tensor

from fastuda.backends import (
    DTYPES,
    autocast,
    device_choices,
    installed,
    is_nvidia,
    keep_freed_memory,
    precision_choices,
)
from fastuda.console import progress, warn
from fastuda.data.files import sample_span
from fastuda.data.images import stored_size
from fastuda.data.ranges import Range, choose, fit
from fastuda.errors import UnreadableImages
from fastuda.models.file import Model
from fastuda.models.preprocessing import normalized
from fastuda.pipelines.choose import make_decoder
from fastuda.pipelines.plan import center_plan
from fastuda.pipelines.torch_loader import apply_plan
from fastuda.threads import prefetch
from fastuda.vetting import failed_parts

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
    gpu, size = device.type != "cpu", model.preprocessing.image_size
    if not gpu:
        keep_freed_memory()
    network = model.network.to(device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
    gain, offset = model.preprocessing.gain_and_offset(device)
    decoder = make_decoder(_decoder_for(len(paths), device), device)
    batch = 256 if gpu else 32
    scale = _scale(model, paths)
    unreadable: dict[str, str] = {}

    def load(start: int) -> tuple[list[int], Tensor | None]:
        while rows := [row for row in range(start, min(start + batch, len(paths))) if paths[row] not in unreadable]:
            try:
                images = decoder([paths[row] for row in rows], stored_size(size), scale)
            except UnreadableImages as error:
                unreadable.update(error.reasons)
            else:
                return rows, torch.from_numpy(apply_plan(list(images), center_plan(np.array(rows), size), size))
        return [], None

    batches = prefetch(load, range(0, len(paths), batch), 2 if gpu else 0)
    with progress("Predicting", len(paths), "images") as advance, closing(decoder), closing(batches):
        for rows, views in batches:
            if views is None:
                continue
            with torch.no_grad(), autocast(device, torch.float32):  # whatever the caller's autocast
                with autocast(device, dtype):
                    features = network.backbone(normalized(views.to(device), gain, offset, dtype))
                p = network.head(features).p.cpu()
            advance(len(rows))
            yield rows, p
    if unreadable:
        raise UnreadableImages(unreadable)
