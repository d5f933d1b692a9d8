"""The pixels that a file stands for. Every loader and `predict` agree with `decode`."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps, ImageSequence, UnidentifiedImageError

from fastuda.data.depth import deep_values, is_deep
from fastuda.data.ranges import Range, image_span
from fastuda.data.samples import Sample
from fastuda.models.preprocessing import Size, sides
from fastuda.runtime.errors import UnreadableImages
from fastuda.runtime.threads import cores, prefetch

MAX_PIXELS = 170_000_000
# No other decoder sees a user's file: some of Pillow's run outside programs.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "AVIF", "TIFF", "PPM")
UNREADABLE = (OSError, ValueError, SyntaxError, EOFError, TypeError, Image.DecompressionBombError)
SUBFILE_TYPE, REDUCED = 254, 1  # a TIFF tag, and one of its bits

Pixels = NDArray[np.uint8]
# The range of deep images, or a function that is asked for it when one turns up.
Scale = Range | Callable[[], Range | None] | None


def open_image(path: str) -> ImageFile.ImageFile:
    file = io.BytesIO(path.read()) if isinstance(path, Sample) else path
    with ExitStack() as on_failure:
        image = on_failure.enter_context(Image.open(file, formats=FORMATS))
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"{image.width} x {image.height} is over the limit of {MAX_PIXELS:,} pixels")
        if image.format == "TIFF" and _has_more_pages(image):
            raise ValueError("a TIFF of several pages; save each as an image of its own")
        on_failure.pop_all()
    return image


def _has_more_pages(image: ImageFile.ImageFile) -> bool:
    """Smaller copies, as in a pyramid or a thumbnail, are no pages."""
    if not getattr(image, "is_animated", False):
        return False
    width, height = image.size
    pages: Iterator[Any] = islice(ImageSequence.Iterator(image), 1, None)
    more = any(
        not page.tag_v2.get(SUBFILE_TYPE, 0) & REDUCED and (2 * page.width > width + 1 or 2 * page.height > height + 1)
        for page in pages
    )
    image.seek(0)
    return more


def value_span(path: str) -> tuple[float, float]:
    """NaN for an image of 8 bits, of which only the header is read."""
    with open_image(path) as image:
        deep = is_deep(image)
    return image_span(deep_values(partial(open_image, path))[0]) if deep else (np.nan, np.nan)


def read_rgb(path: str, value_range: Scale = None) -> Image.Image:
    """As a viewer shows it: upright, 8 bits a channel, and transparency over white.

    Without a range, deep values have their type's full scale.
    """
    image: Image.Image
    with open_image(path) as image:
        if is_deep(image):
            floats, (values, opacity) = image.mode == "F", deep_values(partial(open_image, path))
            value_range = value_range() if callable(value_range) else value_range
            low, high = value_range or (0, 65535 if not floats else 1 if values.max() <= 1 else 255)
            levels = (np.nan_to_num(values, nan=low).clip(low, high) - low) * (255 / (high - low))
            image = Image.fromarray(np.rint(levels).astype(np.uint8))
            if opacity is not None:
                image.putalpha(Image.fromarray(opacity))
        else:
            ImageOps.exif_transpose(image, in_place=True)  # which also loads it
    return as_rgb(image)


def as_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def decode(path: str, size: Size, value_range: Scale = None) -> Pixels:
    return np.asarray(read_rgb(path, value_range).resize(sides(size)[::-1], Image.Resampling.BILINEAR))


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
            except UNREADABLE as error:
                reasons[path] = getattr(error, "strerror", None) or str(error)
        return results

    threads = min(cores(), 16)
    share = max(1, len(paths) // (4 * threads))
    parts = (paths[start : start + share] for start in range(0, len(paths), share))
    results = list(chain.from_iterable(prefetch(read_part, parts, threads if len(paths) > 1 else 0)))
    if reasons:
        raise UnreadableImages(dict(sorted(reasons.items())))
    return results


class Decoder:
    """Files to an array of n x height x width x 3. This one uses Pillow."""

    name = "pillow"  # part of the cache's keys

    def __call__(self, paths: Sequence[str], size: Size, value_range: Scale = None) -> Pixels:
        return np.stack(read_each(lambda path: decode(path, size, value_range), paths))

    def close(self) -> None:
        """Free what the decoder holds. It can still be called afterwards."""
