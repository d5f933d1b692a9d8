"""Decodes and resizes files with DALI: on the GPU where there is one, else by its CPU operators."""

import io
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from nvidia.dali import backend

from fastuda.data.depth import is_deep
from fastuda.data.images import Decoder, Pixels, Scale, open_image, read_each, read_rgb
from fastuda.data.samples import open_bytes
from fastuda.loaders.dali_graph import decode_graph, placement
from fastuda.models.preprocessing import Size
from fastuda.runtime.threads import cores

ENDINGS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
# Images are whole on the device until they are resized, at three bytes a pixel. These bound what is decoded at once.
PIXELS_AT_ONCE = 128_000_000
FILES_AT_ONCE = 256


class _File(NamedTuple):
    path: str
    pixels: int
    # The last bytes of an intact file, if DALI reads its kind as Pillow does.
    ending: bytes | None


def _inspect(path: str) -> _File:
    with open_image(path) as image:
        plain = image.mode in ("RGB", "L") and not image.has_transparency_data and not is_deep(image)
        if image.format == "PNG":
            plain = plain and "exif" not in image.info and ";" not in str(image.tile[0].args)
        return _File(path, image.width * image.height, ENDINGS.get(image.format or "") if plain else None)


def _encoded(path: str, ending: bytes | None, value_range: Scale) -> Pixels:
    """The file's own bytes. Anything unusual or cut short goes through Pillow."""
    if ending:
        with open_bytes(path) as file:
            if (content := file.read()).endswith(ending):
                return np.frombuffer(content, np.uint8)
    buffer = io.BytesIO()
    read_rgb(path, value_range).save(buffer, "BMP")
    return np.frombuffer(buffer.getvalue(), np.uint8)


def _portions(files: list[_File]) -> Iterator[list[_File]]:
    portion: list[_File] = []
    pixels = 0
    for file in files:
        if portion and (pixels + file.pixels > PIXELS_AT_ONCE or len(portion) == FILES_AT_ONCE):
            yield portion
            portion, pixels = [], 0
        portion.append(file)
        pixels += file.pixels
    yield portion


class DaliDecoder(Decoder):
    def __init__(self, device: torch.device) -> None:
        self.device, self.name = device, f"dali on {device.type}"
        self.pipelines: dict[Size, Any] = {}
        self.lock = threading.Lock()

    def __call__(self, paths: Sequence[str], size: Size, value_range: Scale = None) -> Pixels:
        portions = _portions(read_each(_inspect, paths))
        return np.concatenate([self._decode(files, size, value_range) for files in portions])

    def close(self) -> None:
        """Give the GPU's memory back, since DALI's pool is of no use to torch."""
        self.pipelines.clear()
        if self.device.type == "cuda":
            backend.ReleaseUnusedMemory()  # type: ignore[attr-defined]

    def _decode(self, files: list[_File], size: Size, value_range: Scale) -> Pixels:
        paths, endings = [file.path for file in files], {file.path: file.ending for file in files}
        try:
            return self._run(read_each(lambda path: _encoded(path, endings[path], value_range), paths), size)
        except RuntimeError:
            # DALI's errors name no file. Pillow either names it or decodes it.
            return self._run(read_each(lambda path: _encoded(path, None, value_range), paths), size)

    def _run(self, contents: list[Pixels], size: Size) -> Pixels:
        with self.lock:
            # Put back only after a success, as an error ends a pipeline.
            pipeline = self.pipelines.pop(size, None) or decode_graph(
                size=size, batch_size=FILES_AT_ONCE, num_threads=min(cores(), 16), **placement(self.device)
            )
            images = np.array(pipeline.run(files=contents)[0].as_cpu().as_tensor())
            self.pipelines[size] = pipeline
            return images
