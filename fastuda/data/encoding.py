"""An image in memory as the bytes of a file, so that one decoder gives every image its pixels."""

import io
import os
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageFile, ImageOps

from fastuda.data.images import FORMATS, as_rgb
from fastuda.data.samples import Container
from fastuda.runtime.errors import one_line

ENCODED = (bytes, bytearray, memoryview)
ARRAYS = (np.ndarray, torch.Tensor)


def is_image_record(value: Any) -> bool:
    """How Hugging Face stores an image."""
    return isinstance(value, Mapping) and value.keys() == {"bytes", "path"}


def fault(image: Any) -> str:
    """Why this is no image, or nothing if it may be one."""
    if isinstance(image, (Image.Image, *ENCODED, str, os.PathLike)) or is_image_record(image):
        return ""
    if not isinstance(image, ARRAYS):
        found = "nothing" if image is None else type(image).__name__
        return f"expected a path, a Pillow image, encoded bytes or a uint8 array, and found {found}"
    if image.dtype not in (np.uint8, torch.uint8):
        return f"the values are {image.dtype}; give uint8 from 0 to 255, with no scaling or normalising transform"
    if image.ndim != 3 or image.shape[2] != 3 or 0 in image.shape:
        advice = "; move the channels last" if image.ndim == 3 and image.shape[0] == 3 else ""
        return f"the shape is {' x '.join(map(str, image.shape))}, and an image is H x W x 3{advice}"
    return ""


def encode(image: Any) -> bytes:
    """Bytes that the image came with are kept. Pixels are stored without loss or compression."""
    if cause := fault(image):
        raise ValueError(cause)
    if is_image_record(image):
        return encode(image["path"] if image["bytes"] is None else image["bytes"])
    if isinstance(image, ENCODED):
        return bytes(image)
    if isinstance(image, str | os.PathLike):
        return Path(os.path.expanduser(image)).read_bytes()
    if isinstance(image, ARRAYS):
        image = Image.fromarray(image.numpy(force=True) if isinstance(image, torch.Tensor) else image)
    if isinstance(image, ImageFile.ImageFile) and image.tile:  # its pixels have not been loaded yet
        if image.fp is None or getattr(image.fp, "closed", False):
            raise ValueError("its file was closed before its pixels were loaded")
        if image.format in FORMATS and not image.tell() and not image.decoderconfig:  # which `draft` sets
            image.fp.seek(0)
            return image.fp.read()
    upright, buffer = ImageOps.exif_transpose(image), io.BytesIO()
    if upright.mode.startswith(("I", "F")):
        upright.save(buffer, "TIFF", compression="raw")
    else:
        as_rgb(upright).save(buffer, "PPM")
    return buffer.getvalue()


def container_in_memory(name: str, image_at: Callable[[int], Any]) -> Container:
    lock = threading.Lock()  # neither Pillow's images nor a user's data set need be safe for threads

    def read(row: int) -> bytes:
        with lock:
            try:
                image = image_at(row)
            except Exception as error:  # the user's own code
                raise ValueError(one_line(error)) from error
            return encode(image)

    return Container(name, read)
