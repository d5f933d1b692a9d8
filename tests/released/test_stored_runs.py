"""Runs that a released fastuda wrote still open and resume. Each folder is named after its release."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch

import fastuda
from tests.released.inputs import KINDS, SETTINGS, seeded_backbone, write_images


@pytest.fixture(params=["0.1.0", *(f"493280d/{kind}" for kind in KINDS)])
def stored(request, tmp_path):
    """A copy of the runs, their source and target, and their settings."""
    write, settings = KINDS.get(request.param.partition("/")[2], (write_images, {}))
    runs = shutil.copytree(Path(__file__).parent / request.param, tmp_path / "runs")
    return runs, *write(tmp_path), SETTINGS | settings


def losses(run):
    return [json.loads(line)["loss"] for line in (run / "log.jsonl").read_text().splitlines()]


def test_a_finished_run_opens_whole(stored):
    runs, source, target, settings = stored
    run = fastuda.load(runs / "finished", seeded_backbone())
    assert (run.config.method, run.config.terms["ncl"]["k"], run.classes) == (settings["method"], 2, ("blue", "red"))
    measured = run.evaluate(target, device="cpu")
    for name in ("accuracy", "intra_class_variance", "inter_class_variance"):
        assert measured[name] == pytest.approx(run.metrics[name], rel=1e-3)
    assert "<figcaption>before</figcaption>" in fastuda.report(run).read_text()

    model = (run.folder / "model.safetensors").read_bytes()
    fastuda.train(source, target, out=run.folder, backbone=seeded_backbone(), resume=True, **settings)
    assert (run.folder / "model.safetensors").read_bytes() == model
    (moved := next(target.glob("red/1.*"))).rename(target / "blue" / f"9{moved.suffix}")
    with pytest.raises(fastuda.FastudaError, match="labels that it was scored on have changed"):
        fastuda.train(source, target, out=run.folder, backbone=seeded_backbone(), resume=True, **settings)


@pytest.mark.parametrize("stored", [f"493280d/{kind}" for kind in KINDS], indirect=True)
def test_it_predicts_alike_and_replaces_its_old_predictions(stored):
    runs, _, target, _ = stored

    def rows():
        return [(label, float(p)) for _, label, p in list(csv.reader((runs / "predictions.csv").open()))[1:]]

    before = rows()
    fastuda.load(runs / "finished", seeded_backbone()).write_predictions(target, runs / "predictions.csv", device="cpu")
    assert rows() == [(label, pytest.approx(confidence, abs=1e-4)) for label, confidence in before]


@pytest.mark.parametrize("stored", ["493280d/tuned"], indirect=True)
def test_it_exports_and_a_new_run_has_its_losses(stored, tmp_path):
    runs, source, target, settings = stored
    fastuda.train(source, target, out=tmp_path / "new", backbone=seeded_backbone(), **settings)
    assert losses(tmp_path / "new") == pytest.approx(losses(runs / "finished"), rel=1e-4)
    session = pytest.importorskip("onnxruntime").InferenceSession(
        fastuda.load(runs / "finished", seeded_backbone()).export()
    )
    assert session.get_inputs()[0].type == "tensor(uint8)"


def test_a_stopped_run_resumes_to_the_same_model(stored):
    runs, source, target, _ = stored
    out = runs / "stopped"
    run = fastuda.train(source, target, out=out, recipe=out / "config.toml", backbone=seeded_backbone(), resume=True)
    assert run.metrics["resumed_from"] == [25]
    assert losses(out) == pytest.approx(losses(runs / "finished"), rel=1e-3)
    expected = fastuda.load(runs / "finished", seeded_backbone()).model.network.state_dict()
    torch.testing.assert_close(run.model.network.state_dict(), expected, rtol=1e-3, atol=1e-4)
