"""The report, the predictions file and the ONNX file."""

import csv
import json
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

import fastuda
from tests.support import COLORS, ROOT, as_options, cli, make_domain

NAMES = ["<img src=x onerror=alert(1)>", '=SUM(1,"2")', "$\\frac{猫$ [bold]"]


@pytest.fixture(scope="module")
def odd_run(toy, tmp_path_factory):
    root, colors = tmp_path_factory.mktemp("odd"), dict(zip(NAMES, COLORS.values(), strict=True))
    domains = {name: make_domain(root / name, 8, seed, colors=colors) for seed, name in enumerate(("source", "target"))}
    return fastuda.train(**toy | domains | {"steps": 30}, out=root / "<b>run")


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.text, self.sources, self.attributes = [], [], set()
        self.feed(file.read_text())

    def handle_starttag(self, tag, attributes):
        self.attributes |= {name for name, _ in attributes}
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text.append(data.strip())


def test_the_report_is_self_contained_and_names_stay_text(odd_run, trained, tmp_path):
    page = Page(fastuda.report(odd_run, trained.folder, out=tmp_path / "both.html"))
    assert {*NAMES, "<b>run", "red", "Confusion matrix", "before", "ncl.instance"} <= set(page.text)
    assert "onerror" not in page.attributes
    assert len(page.sources) > 100
    assert all(source.startswith("data:image/") for source in page.sources)


def test_a_report_without_labels_or_images(toy, tmp_path):
    target = shutil.copytree(toy["target"] / "red", tmp_path / "pile")
    run = fastuda.train(**toy | {"target": target}, method="source", out=tmp_path / "run")
    shutil.rmtree(target)
    assert cli("report", run.folder).code == 0
    text = Page(run.folder / "report.html").text
    assert "image not found" in text
    assert "Confusion matrix" not in text
    assert "not a fastuda report" in cli("report", run.folder, "--out", run.folder / "config.toml").err


def test_many_classes_get_a_picture(trained, tmp_path, monkeypatch):
    monkeypatch.setattr("fastuda.api.report.TABLE_CLASSES", 2)
    assert 'class="picture"' in fastuda.report(trained, out=tmp_path / "r.html").read_text()


def test_a_collapse_is_said_plainly(toy, tmp_path):
    target = make_domain(tmp_path / "target", 20, seed=1, colors={"red": COLORS["red"]})
    done = cli(
        "train", *as_options(toy | {"target": target, "steps": 30}), "--method", "source", "--out", tmp_path / "run"
    )
    assert "The run collapsed: 100% of the target's predictions fall in 1 of 3 classes" in done.out


def test_the_csv_is_safe_in_a_spreadsheet(odd_run, tmp_path):
    odd_run.write_predictions(odd_run.config.target, tmp_path / "p.csv", top_k=3)
    with (tmp_path / "p.csv").open(newline="", encoding="utf-8") as table:
        assert {row["label"] for row in csv.DictReader(table)} == {NAMES[0], "'" + NAMES[1], NAMES[2]}
    assert NAMES[2] in cli("eval", odd_run.folder, odd_run.config.target).out


def test_onnxruntime_gets_predicts_labels(odd_run, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    photos = pytest.importorskip("sklearn.datasets").load_sample_images().filenames
    run = shutil.copytree(odd_run.folder, tmp_path / "moved")
    assert cli("export", run).code == 0
    assert str(ROOT).encode() not in (run / "model.onnx").read_bytes()
    session = onnxruntime.InferenceSession(run / "model.onnx")
    described = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    size = described["preprocessing"]["resize"]
    for paths in (photos[:1], [*photos, *odd_run.config.target.glob("*/*")]):
        images = [Image.open(path).convert("RGB").resize(size, Image.Resampling.BILINEAR) for path in paths]
        (p,) = session.run(None, {"images": np.stack(images)})
        expected = fastuda.load(run).predict(paths, device="cpu")
        assert [described["classes"][label] for label in p.argmax(1)] == [each.label for each in expected]
        assert p.max(1) == pytest.approx([each.confidence for each in expected], abs=1e-4)
