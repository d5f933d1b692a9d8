"""Unusual files give the pixels that a viewer shows, in every decoder."""

import numpy as np
import pytest
import torch
from PIL import Image

from fastuda.loaders.choose import make_decoder
from fastuda.runtime.errors import UnreadableImages
from tests.support import needs_dali, picture

BASE = picture(0, (48, 48))
GREY = BASE.convert("L")


def turned(file):
    exif = Image.Exif()
    exif[0x0112] = 6
    BASE.transpose(Image.Transpose.ROTATE_90).save(file, exif=exif, quality=98, subsampling=0)
    return BASE


def half_transparent(file):
    alpha = np.zeros((48, 48), np.uint8)
    alpha[:, 32:] = 255
    Image.fromarray(np.dstack([BASE, alpha])).save(file)
    return Image.fromarray(np.where(alpha[..., None], BASE, 255).astype(np.uint8))


def saved(image, expected=None, **options):
    def save(file):
        image.save(file, **options)
        return expected or image

    return save


FILES = {
    "grey.jpg": saved(GREY, quality=98),
    "grey.png": saved(GREY),
    "cmyk.jpg": saved(BASE.convert("CMYK"), BASE, quality=98),
    "progressive.jpg": saved(BASE, quality=98, subsampling=0, progressive=True),
    "palette.png": saved(BASE.quantize(64)),
    "palette.gif": saved(BASE.quantize(64)),
    "alpha.png": half_transparent,
    "deep.png": saved(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257), GREY),
    "deep.tif": saved(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257), GREY),
    "float.tif": saved(Image.fromarray(np.asarray(GREY, np.float32) / 255), GREY),
    "bits.png": saved(GREY.convert("1")),
    "turned.jpg": turned,
    "turned.png": turned,
    "misnamed.jpg": saved(BASE, format="PNG"),
    "lossless.webp": saved(BASE, lossless=True),
    "plain.bmp": saved(BASE),
}


@pytest.mark.parametrize("decoder", ["pillow", pytest.param("dali", marks=needs_dali)])
@pytest.mark.parametrize("name", FILES)
def test_pixels(name, decoder, tmp_path):
    expected = FILES[name](tmp_path / name).convert("RGB")
    decoded = make_decoder(decoder, torch.device("cpu"))([str(tmp_path / name)], 48)[0]
    assert np.abs(decoded.astype(int) - np.asarray(expected)).max() <= (4 if name.endswith("jpg") else 0)


def test_too_many_pixels_are_refused_from_the_header(tmp_path, monkeypatch):
    monkeypatch.setattr("fastuda.data.images.MAX_PIXELS", 2000)
    BASE.save(tmp_path / "large.png")
    with pytest.raises(UnreadableImages, match=r"large\.png \(48 x 48 is over the limit"):
        make_decoder("pillow", torch.device("cpu"))([str(tmp_path / "large.png")], 32)
