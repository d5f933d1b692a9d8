"""The full values of images with more than 8 bits a channel, some of which Pillow would cut to their high bytes."""

import re
import sys
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps
from PIL.TiffImagePlugin import SAMPLEFORMAT

SIGNED = 2
# Read as the other byte order, a channel gives its low byte.
OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
WIDE_COLOUR = re.compile(r"(RGB[AX]?|LA);16([BLN])")


def _raw_mode(image: ImageFile.ImageFile) -> str:
    arguments = image.tile[0].args if image.tile else None
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _is_signed(image: Image.Image) -> bool:
    return SIGNED in getattr(image, "tag_v2", {}).get(SAMPLEFORMAT, ())


def _is_wide_ppm(image: ImageFile.ImageFile) -> bool:
    return image.format == "PPM" and image.tile[0].codec_name == "ppm" and image.tile[0].args == ("RGB", 65535)


def is_deep(image: ImageFile.ImageFile) -> bool:
    """From the header alone."""
    wide = WIDE_COLOUR.fullmatch(_raw_mode(image)) or _is_wide_ppm(image)
    return bool(image.mode.startswith(("I", "F")) or wide or _is_signed(image))


def deep_values(reopen: Callable[[], ImageFile.ImageFile]) -> tuple[NDArray[np.float32], NDArray[np.uint8] | None]:
    """The upright values, H x W or H x W x 3, and the opacity if there is one."""

    def read(raw_mode: str = "") -> NDArray[np.generic]:
        with reopen() as image:
            if raw_mode and _is_wide_ppm(image):
                image.tile = [image.tile[0]._replace(codec_name="raw", args=raw_mode)]
            elif raw_mode:
                image.tile = [
                    tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
                    for tile in image.tile
                ]
            ImageOps.exif_transpose(image, in_place=True)
            return np.asarray(image)

    with reopen() as image:
        wide, signed = WIDE_COLOUR.fullmatch("RGB;16B" if _is_wide_ppm(image) else _raw_mode(image)), _is_signed(image)
        unsigned_words = image.mode == "I" and image.format == "TIFF" and not signed
    if not wide:
        values = read()
        if signed and values.dtype == np.uint8:
            values = values.view(np.int8)
        return (values.view(np.uint32) if unsigned_words else values).astype(np.float32), None
    if wide[1] == "LA":  # its four bytes are the two of the level, and the two of the opacity
        parts = read("RGBA")
        return parts[..., 0].astype(np.float32) * 256 + parts[..., 1], parts[..., 2].astype(np.uint8)
    high, low = read(wide[0]), read(f"{wide[1]};16{OTHER_ORDER[wide[2]]}")
    opacity = high[..., 3].astype(np.uint8) if high.shape[2] == 4 else None
    return high[..., :3].astype(np.float32) * 256 + low[..., :3], opacity
