"""Runs that a released fastuda wrote still open and resume. Each folder is named after its release."""

import shutil
from pathlib import Path

import pytest
import torch

import fastuda
from tests.released.inputs import SETTINGS, backbone, write_images


@pytest.fixture(params=["0.1.0"])
def stored(request, tmp_path):
    return shutil.copytree(Path(__file__).with_name(request.param), tmp_path / "runs")


def test_a_finished_run_opens_whole(stored, tmp_path):
    source, target = write_images(tmp_path)
    run = fastuda.load(stored / "finished", backbone())
    assert (run.config.method, run.config.terms["ncl"]["k"], run.classes) == ("ncl+mcc", 2, ("blue", "red"))
    measured = run.evaluate(target, device="cpu")
    for name in ("accuracy", "intra_class_variance", "inter_class_variance"):
        assert measured[name] == pytest.approx(run.metrics[name], rel=1e-3)
    assert "<figcaption>before</figcaption>" in fastuda.report(run).read_text()

    model = (run.folder / "model.safetensors").read_bytes()
    fastuda.train(source, target, out=run.folder, backbone=backbone(), resume=True, **SETTINGS)
    assert (run.folder / "model.safetensors").read_bytes() == model


def test_a_stopped_run_resumes_to_the_same_model(stored, tmp_path):
    source, target = write_images(tmp_path)
    out = stored / "stopped"
    run = fastuda.train(source, target, out=out, recipe=out / "config.toml", backbone=backbone(), resume=True)
    assert run.metrics["resumed_from"] == [25]
    expected = fastuda.load(stored / "finished", backbone()).model.network.state_dict()
    torch.testing.assert_close(run.model.network.state_dict(), expected, rtol=1e-3, atol=1e-4)
