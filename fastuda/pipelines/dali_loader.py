"""Decodes and applies plans with DALI: on the GPU where there is one, else by its CPU operators."""

import io
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastuda.backends import cores
from fastuda.data.images import Pixels, open_image, read_each, to_rgb
from fastuda.data.index import Integers
from fastuda.data.store import ImageStore
from fastuda.pipelines.dali_graph import Feed, crop_matrices, decode_graph, strong_feed, views_graph
from fastuda.pipelines.loader import Inputs, Loader
from fastuda.pipelines.plan import Plan

ENDINGS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}


def _transcoded(path: str) -> Pixels:
    buffer = io.BytesIO()
    with open_image(path) as image:
        to_rgb(image).save(buffer, "BMP")
    return np.frombuffer(buffer.getvalue(), np.uint8)


def _encoded(path: str) -> Pixels:
    """The file's bytes if DALI reads them as Pillow does; anything unusual or cut short goes through Pillow."""
    with open_image(path) as image:
        plain = image.mode in ("RGB", "L") and not image.has_transparency_data
        ending = ENDINGS.get(image.format or "")
        if image.format == "PNG":
            plain = plain and "exif" not in image.info and ";" not in str(image.tile[0].args)
    if plain and ending:
        content = np.fromfile(path, np.uint8)
        if content[-len(ending) :].tobytes() == ending:
            return content
    return _transcoded(path)


class _Runner:
    """One graph, built when first needed and again after a failure or for a larger batch."""

    def __init__(self, graph: Callable[..., Any], device: torch.device) -> None:
        self.device = device
        self.graph = partial(
            graph,
            device="gpu" if device.type == "cuda" else "cpu",
            device_id=(device.index or 0) if device.type == "cuda" else None,
            num_threads=min(cores(), 16),
        )
        self.pipeline: Any = None
        self.lock = threading.Lock()

    def run(self, images: list[Pixels], feed: Feed) -> list[Tensor]:
        with self.lock:
            pipeline, self.pipeline = self.pipeline, None
            if pipeline is None or pipeline.max_batch_size < len(images):
                pipeline = self.graph(batch_size=len(images))
            outputs = [torch.from_dlpack(output.as_tensor()) for output in pipeline.run(images=images, **feed)]
            self.pipeline = pipeline
            return outputs

    def run_files(self, paths: Sequence[str], feed: Feed) -> list[Tensor]:
        try:
            return self.run(read_each(_encoded, paths), feed)
        except RuntimeError:
            # DALI's errors name no file. Pillow either names it or decodes it.
            return self.run(read_each(_transcoded, paths), feed)


class DaliDecoder:
    """Decodes and resizes, for the cache."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.runners: dict[int, _Runner] = {}

    def __call__(self, paths: Sequence[str], side: int) -> Pixels:
        runner = self.runners.setdefault(side, _Runner(partial(decode_graph, side=side), self.device))
        return runner.run_files(paths, {})[0].cpu().numpy()


@dataclass
class DaliLoader(Loader):
    store: ImageStore

    def __post_init__(self) -> None:
        super().__post_init__()
        graph = partial(
            views_graph, encoded=not self.store.cached, side=self.store.side, size=self.preprocessing.image_size
        )
        self.weak_only = _Runner(partial(graph, strong=False), self.device)
        self.weak_and_strong = _Runner(partial(graph, strong=True), self.device)

    def load(self, plan: Plan) -> Inputs:
        size, split = self.preprocessing.image_size, len(plan.rows) - plan.strong
        crops = crop_matrices(plan.crops[: len(plan.rows)], size)
        views = []
        if split:
            views += self._run(self.weak_only, plan.rows[:split], {"weak_crop": crops[:split]})
        if plan.strong:
            feed = {"weak_crop": crops[split:], **strong_feed(plan, size)}
            views += self._run(self.weak_and_strong, plan.rows[split:], feed)
        return {"views": torch.cat(views)}

    def _run(self, runner: _Runner, rows: Integers, feed: Feed) -> list[Tensor]:
        if self.store.cached:
            return runner.run(self.store.take(rows), feed)
        return runner.run_files(self.store.paths(rows), feed)
