"""The pixels that a file stands for. Every loader and `predict` agree with `decode`."""

from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from fastuda.backends import cores
from fastuda.errors import UnreadableImages
from fastuda.threads import prefetch

MAX_PIXELS = 170_000_000
# No other decoder sees a user's file: some of Pillow's run outside programs.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "AVIF", "TIFF", "PPM")

Pixels = NDArray[np.uint8]


def stored_size(image_size: int) -> int:
    """The side that images are resized to before cropping."""
    return round(image_size * 8 / 7)


def open_image(path: str) -> ImageFile.ImageFile:
    image = Image.open(path, formats=FORMATS)
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise ValueError(f"{image.width} x {image.height} is over the limit of {MAX_PIXELS:,} pixels")
    return image


def to_rgb(image: Image.Image) -> Image.Image:
    """As a viewer shows it: upright, 8 bits a channel, and transparency over white."""
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        full_scale = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
        image = Image.fromarray(np.rint(values * (255 / full_scale)).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def decode(path: str, side: int) -> Pixels:
    with open_image(path) as image:
        return np.asarray(to_rgb(image).resize((side, side), Image.Resampling.BILINEAR))


def read_each[Result](read: Callable[[str], Result], paths: Sequence[str]) -> list[Result]:
    """Read files in parallel, and name every one that fails."""
    reasons: dict[str, str] = {}

    def read_part(part: Sequence[str]) -> list[Result]:
        results = []
        for path in part:
            try:
                results.append(read(path))
            except UnidentifiedImageError:
                reasons[path] = "not an image in a supported format"
            except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
                reasons[path] = getattr(error, "strerror", None) or str(error)
        return results

    threads = min(cores(), 16)
    share = max(1, len(paths) // (4 * threads))
    parts = (paths[start : start + share] for start in range(0, len(paths), share))
    results = list(chain.from_iterable(prefetch(read_part, parts, threads)))
    if reasons:
        raise UnreadableImages(dict(sorted(reasons.items())))
    return results


class Decoder:
    """Files to an array of n x side x side x 3. This one uses Pillow."""

    name = "pillow"  # part of the cache's keys

    def __call__(self, paths: Sequence[str], side: int) -> Pixels:
        return np.stack(read_each(lambda path: decode(path, side), paths))

    def close(self) -> None:
        """Free what the decoder holds. It can still be called afterwards."""
