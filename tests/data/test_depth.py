"""Images of more than 8 bits: one range a domain, from the file to the exported model."""

import json
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import fastuda
from fastuda.data.images import decode, value_span
from fastuda.data.ranges import Range, choose, domain_span, fit, fit_together
from fastuda.runtime.errors import UnreadableImages
from tests.support import picture

LEVELS = np.asarray(picture(0, (24, 24)))


def png16(file, values):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", *values.shape[1::-1], 16, {2: 4, 3: 2, 4: 6}[values.shape[2]], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    file.write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b""))


def tiff(file, values, deflate=False):
    data = zlib.compress(values.tobytes()) if deflate else values.tobytes()
    channels, kind = (values.shape[2] if values.ndim == 3 else 1), {"u": 1, "i": 2, "f": 3}[values.dtype.kind]
    tags = {256: values.shape[1], 257: len(values), 258: 8 * values.itemsize, 259: 8 if deflate else 1}
    tags |= {262: 2 if channels == 3 else 1, 273: 8, 277: channels, 278: len(values), 279: len(data), 339: kind}
    directory = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    file.write_bytes(
        b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", len(tags)) + directory + bytes(4)
    )


def scaled(low, high, dtype, channels=0):
    values = low + LEVELS[..., channels] * ((high - low) / 255)
    return (values if np.dtype(dtype).kind == "f" else values.round()).astype(dtype)


RGB, OPAQUE = slice(None), np.full((24, 24), 65535)
# The file's name, the values for black and white, whether it is in colour, and how to write it.
FILES = {
    "grey.png": (0, 1023, False, lambda file: Image.fromarray(scaled(0, 1023, "u2")).save(file)),
    "colour.png": (0, 4095, True, lambda file: png16(file, scaled(0, 4095, "u2", RGB))),
    "rgba.png": (0, 1023, True, lambda file: png16(file, np.dstack([scaled(0, 1023, "u2", RGB), OPAQUE]))),
    "grey and alpha.png": (0, 1023, False, lambda file: png16(file, np.dstack([scaled(0, 1023, "u2"), OPAQUE]))),
    "colour.tif": (0, 1023, True, lambda file: tiff(file, scaled(0, 1023, "u2", RGB))),
    "deflated.tif": (0, 1023, True, lambda file: tiff(file, scaled(0, 1023, "u2", RGB), deflate=True)),
    "hounsfield.tif": (-1000, 2000, False, lambda file: tiff(file, scaled(-1000, 2000, "i2"))),
    "signed bytes.tif": (-128, 127, False, lambda file: tiff(file, scaled(-128, 127, "i1"))),
    "unsigned words.tif": (0, 4e9, False, lambda file: tiff(file, scaled(0, 4e9, "u4"))),
    "decibels.tif": (-30, -5, False, lambda file: tiff(file, scaled(-30, -5, "f4"))),
    "colour.ppm": (
        0,
        1023,
        True,
        lambda file: file.write_bytes(b"P6 24 24 65535\n" + scaled(0, 1023, ">u2", RGB).tobytes()),
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_every_value_is_read(name, tmp_path):
    low, high, colour, write = FILES[name]
    write(tmp_path / name)
    expected = LEVELS if colour else LEVELS[..., [0, 0, 0]]
    assert np.array_equal(decode(str(tmp_path / name), 24, Range(low, high)), expected)
    assert (np.array(value_span(str(tmp_path / name))) - low) / (high - low) * 255 == pytest.approx(
        np.percentile(expected, [0.1, 99.9]), abs=3
    )


def test_missing_values_a_hot_pixel_and_a_bad_frame_leave_the_range_alone(tmp_path):
    values = np.tile(np.linspace(280, 320, 100, dtype=np.float32), (100, 1))
    values[0, :3], values[1] = (np.inf, 65535, np.nan), -3.4e38
    tiff(tmp_path / "a.tif", values)
    assert value_span(str(tmp_path / "a.tif")) == (280, 320)
    assert decode(str(tmp_path / "a.tif"), 100, Range(280, 320))[0, :3, 0].tolist() == [255, 255, 0]
    assert domain_span(np.array([(280, 320)] * 20 + [(0, 65535), (np.nan, np.nan)])) == (280, 320)


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        (None, (90, 950), (None, (0, 1023))),
        ((0, 64000), (90, 950), ((0, 65535), (0, 1023))),
        ((10, 1000), (5, 480), ((0, 1023),) * 2),  # the same camera in less light
        ((280, 320), (300, 303), ((280, 320),) * 2),  # one class of the source's
        ((280, 320), (7, 47), ((280, 320), (7, 47))),  # kelvin and Celsius
        ((-0.9, 0.8), (0.1, 0.9), ((-1, 1),) * 2),
    ],
)
def test_the_two_domains_ranges(source, target, expected):
    assert fit_together(source and Range(*source), Range(*target)) == expected


@given(st.floats(-1e6, 1e6), st.just(0) | st.floats(1e-3, 1e6))
def test_a_range_holds_its_span_and_is_not_far_wider(low, width):
    span = Range(low, low + width)
    assert fit(span).holds(span, slack=0.011)
    assert fit(span).filled_by(span) >= 1 / 3 or not width


def test_new_images_get_a_stored_range(capsys):
    stored = [Range(0, 1023), Range(0, 65535)]
    assert choose(stored, Range(20, 200), 1) == (0, 1023)  # one dark image
    assert choose(stored, Range(500, 60000), 50) == (0, 65535)
    assert choose(stored[::-1], Range(20, 1000), 50) == (0, 1023)
    assert capsys.readouterr().err == ""
    assert choose([Range(280, 320)], Range(400, 450), 50) == (280, 320)
    assert "clipped" in capsys.readouterr().err


def test_a_tiff_of_several_pages_is_refused_and_a_thumbnail_is_no_page(trained, tmp_path):
    image = picture(0)
    image.save(tmp_path / "stack.tif", save_all=True, append_images=[image])
    image.save(tmp_path / "pyramid.tif", save_all=True, append_images=[image.reduce(2)])
    with pytest.raises(UnreadableImages, match=r"read 1 image.*stack\.tif \(a TIFF of several pages"):
        trained.predict(tmp_path)
    assert np.array_equal(decode(str(tmp_path / "pyramid.tif"), 8), image.resize((8, 8), Image.Resampling.BILINEAR))


def test_classes_that_differ_only_in_level(toy, tmp_path):
    """A range for each image would erase them."""
    random, names = np.random.default_rng(0), {"cold": 285, "mild": 300, "hot": 315}
    for domain in ("source", "target"):
        for name, level in names.items():
            (tmp_path / domain / name).mkdir(parents=True)
            for number in range(8):
                tiff(tmp_path / domain / name / f"{number}.tif", random.normal(level, 1, (16, 16)).astype("f4"))
    places = {domain: tmp_path / domain for domain in ("source", "target")}
    fastuda.train(**toy | places | {"steps": 60}, method="source", out=tmp_path / "run")
    run, files = fastuda.load(tmp_path / "run"), [tmp_path / "target" / name / "0.tif" for name in names]
    assert run.metrics["accuracy"] == run.evaluate(tmp_path / "target")["accuracy"] == 100
    alone = [run.predict(file)[0] for file in files]
    assert [each.label for each in alone] == list(names)
    assert np.asarray(Image.open(fastuda.check(**places, sheet=tmp_path / "s.png").sheet))[30:180].std() > 40

    session = pytest.importorskip("onnxruntime").InferenceSession(run.export())
    described = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
    assert described["in_graph"]["pixel_range"] == pytest.approx([282, 318], abs=1.5)
    (p,) = session.run(None, {"images": np.stack([np.dstack([Image.open(file)] * 3) for file in files])})
    assert p.max(1) == pytest.approx([each.confidence for each in alone], abs=1e-3)
    given = fastuda.train(**toy | places, pixel_range="270,330", out=tmp_path / "given")
    assert given.model.ranges == {"target": (270, 330), "source": (270, 330)}
