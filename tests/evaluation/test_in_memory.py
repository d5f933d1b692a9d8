"""`predict`, `probabilities` and `embed` on images in memory."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from fastuda import FastudaError
from fastuda.data.images import decode
from fastuda.data.ranges import Range
from fastuda.data.readers import read_index
from tests.support import picture


@pytest.fixture(scope="module")
def paths(toy):
    return sorted(Path(toy["target"]).glob("*/[01].png"))


def array(path):
    return np.array(Image.open(path))


FORMS = {
    "pillow": Image.open,
    "loaded": lambda path: Image.open(path).copy(),
    "bytes": Path.read_bytes,
    "array": array,
    "strided": lambda path: array(path)[..., ::-1].copy()[..., ::-1],
    "tensor": lambda path: torch.from_numpy(array(path)),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_each_form_gives_the_files_outputs(form, trained, paths):
    assert np.array_equal(trained.probabilities(list(map(form, paths))), trained.probabilities(paths))
    assert np.array_equal(trained.embed(form(paths[0])), trained.embed(paths[0]))


def test_batches_mixtures_and_generators(trained, paths):
    p, batch = trained.probabilities(paths), np.stack(list(map(array, paths)))
    for images in (batch, torch.from_numpy(batch), [str(paths[0]), *batch[1:]], iter(paths), np.array(paths)):
        assert np.array_equal(trained.probabilities(images), p)
    predictions = trained.predict([paths[0], *batch[1:]])
    assert [each.path for each in predictions[:2]] == [str(paths[0]), "<images in memory>/1"]
    assert [each.label for each in predictions] == [trained.classes[label] for label in p.argmax(1)]
    with torch.no_grad():
        logits = trained.model.network.head.classifier(torch.from_numpy(trained.embed(batch)))
    assert logits.softmax(1).numpy() == pytest.approx(p, abs=1e-6)


def unusual_images():
    photo, turned = picture(0), Image.Exif()
    turned[0x0112] = 6
    levels = np.asarray(photo.convert("L"))
    faded = photo.copy()
    faded.putalpha(Image.fromarray(levels))
    return {
        "turned.jpg": (photo, {"exif": turned}),
        "cmyk.jpg": (photo.convert("CMYK"), {}),
        "faded.png": (faded, {}),
        "palette.gif": (photo.quantize(8), {"transparency": 2}),
        "deep.png": (Image.fromarray(levels.astype(np.uint16) * 4), {}),
        "floats.tif": (Image.fromarray(levels.astype(np.float32) * 4), {"compression": "tiff_lzw"}),
    }


@pytest.mark.parametrize("name", unusual_images())
def test_a_pillow_image_has_the_pixels_of_its_file(name, tmp_path):
    image, options = unusual_images()[name]
    image.save(tmp_path / name, **options)
    lazy, loaded = Image.open(tmp_path / name), Image.open(tmp_path / name)
    loaded.load()
    for sample in read_index([lazy, loaded]).paths:
        assert np.array_equal(decode(sample, 24, Range(0, 1023)), decode(str(tmp_path / name), 24, Range(0, 1023)))
    assert loaded.size == image.size  # the user's own is not turned


def test_an_edit_to_an_opened_image_counts(paths):
    image = Image.open(paths[0])
    image.paste((1, 2, 3), (0, 0, *image.size))
    assert (decode(read_index(image).paths[0], 8) == (1, 2, 3)).all()


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        (np.zeros((8, 8, 3)), "item 0: the values are float64"),
        (torch.zeros(2, 3, 8, 8, dtype=torch.uint8), "3 x 8 x 8, and an image is H x W x 3; move the channels last"),
        (np.zeros((8, 8), np.uint8), "the shape is 8 x 8"),
        ([picture(0), None], "item 1: expected a path"),
        ([picture(0), b"text"], r"<images in memory>/1 \(not an image"),
        (7, "of the type int"),
        ([], "No images found"),
    ],
)
def test_what_is_no_image_is_named(images, cause, trained):
    with pytest.raises(FastudaError, match=cause):
        trained.probabilities(images)


def test_a_closed_image_is_named(trained, paths):
    with Image.open(io.BytesIO(paths[0].read_bytes())) as image:
        pass
    with pytest.raises(FastudaError, match="closed before its pixels"):
        trained.predict(image)


def test_one_image_needs_no_set_up(trained, monkeypatch):
    expected = trained.predict(picture(0))
    for part in ("fastuda.runtime.console.Progress", "fastuda.runtime.threads.ThreadPool", "torch.nn.Module.to"):
        monkeypatch.setattr(part, None)
    assert trained.predict(picture(0)) == expected
