"""`train` and `sweep` agree on what the same run is, and no setting is lost on the way."""

import shutil

import pytest
import torch
from torch import nn

import fastuda
from fastuda import FastudaError
from fastuda.models.backbone import small_cnn
from tests.support import as_options, cli, picture
from tests.training.test_faults import interrupt


@pytest.fixture
def settings(toy, tmp_path):
    """With copies of the data, and weights from a file."""
    copies = {role: shutil.copytree(toy[role], tmp_path / "data" / role) for role in ("source", "target")}
    torch.save(small_cnn().state_dict(), tmp_path / "data" / "weights.pt")
    return toy | copies | {"weights": tmp_path / "data" / "weights.pt"}


def swap(first, second):
    first.rename(spare := first.with_suffix(".spare"))
    second.rename(first)
    spare.rename(second)


CHANGES = {
    "backbone's weights": lambda data: torch.save(small_cnn().state_dict(), data / "weights.pt"),
    "source images": lambda data: picture(9).save(data / "source" / "red" / "0.png"),
    "target images": lambda data: picture(9).save(data / "target" / "red" / "0.png"),
    "source labels": lambda data: swap(data / "source" / "red" / "0.png", data / "source" / "blue" / "0.png"),
    "labels that it was scored on": lambda data: swap(data / "target/red/0.png", data / "target/blue/0.png"),
}


@pytest.mark.parametrize("part", CHANGES)
def test_a_change_makes_it_another_run(part, settings, tmp_path):
    sweep = settings | {"methods": ["ncl"], "out": tmp_path / "sweep"}
    fastuda.sweep(**sweep)
    (finished,) = (tmp_path / "sweep").glob("*/*/seed0")
    interrupt(5, stopped := settings | {"out": tmp_path / "stopped", "resume": True})
    CHANGES[part](tmp_path / "data")
    for again in (lambda: fastuda.sweep(**sweep), lambda: fastuda.train(out=finished, resume=True)):
        with pytest.raises(FastudaError, match=f"another finished run: the {part} have changed"):
            again()
    if "scored" in part:  # they have played no part yet
        assert fastuda.train(**stopped).metrics["accuracy"] == fastuda.train(**stopped).metrics["accuracy"] < 100
    else:
        with pytest.raises(FastudaError, match=f"Cannot resume .* the {part} have changed"):
            fastuda.train(**stopped)


def test_files_that_only_moved_are_the_same(settings, tmp_path):
    expected = fastuda.train(**settings, out=tmp_path / "whole")
    interrupt(5, settings | {"out": tmp_path / "run"})
    moved = (tmp_path / "data").rename(tmp_path / "moved")
    places = {"source": moved / "source", "target": moved / "target", "weights": moved / "weights.pt"}
    run = fastuda.train(**places, out=tmp_path / "run", resume=True)
    torch.testing.assert_close(run.model.network.state_dict(), expected.model.network.state_dict(), rtol=0, atol=0)
    assert fastuda.train(**settings | places, out=tmp_path / "whole", resume=True).metrics == expected.metrics


def test_a_frozen_module_with_other_weights_cannot_resume(toy, tmp_path):
    interrupt(5, toy | {"backbone": small_cnn(), "freeze_backbone": True, "method": "ncl", "out": tmp_path})
    with pytest.raises(FastudaError, match="weights have changed"):
        fastuda.train(backbone=small_cnn(), out=tmp_path, resume=True)


def test_one_changed_image_costs_only_its_own_features(settings, tmp_path):
    backbone, calls = nn.Sequential(nn.AdaptiveAvgPool2d(3), nn.Flatten()), []
    backbone.register_forward_hook(lambda module, inputs, output: calls.append(len(output)))
    settings |= {"backbone": backbone, "weights": None, "freeze_backbone": True, "method": "ncl"}
    fastuda.train(**settings, out=tmp_path / "first")
    picture(9).save(settings["target"] / "red" / "0.png")
    calls.clear()
    fastuda.train(**settings, out=tmp_path / "second")
    assert calls == [2, 2] + [1] * 7  # two probes, then the image's seven views


def test_runs_loaded_with_one_module_keep_their_own_weights(toy, tmp_path):
    module = nn.Sequential(nn.Flatten(), nn.Linear(588, 8))
    first = fastuda.train(**toy | {"backbone": module}, out=tmp_path / "first")
    before = first.predict(toy["target"])
    fastuda.train(**toy | {"backbone": module}, out=tmp_path / "second").predict(toy["target"])
    weight = module[1].weight.clone()
    assert first.predict(toy["target"]) == before == fastuda.load(first.folder, module).predict(toy["target"])
    assert torch.equal(module[1].weight, weight)


def test_a_warm_up_that_is_given_beats_a_stored_config(toy, tmp_path, capsys):
    first = fastuda.train(**toy, method="mcc+leco", leco={"start": 0.6}, out=tmp_path / "a")
    terms = fastuda.train(recipe=first.folder / "config.toml", warmup=0.1, out=tmp_path / "b").config.terms
    assert (terms["mcc"]["start"], terms["leco"]["start"]) == (0.1, 0.6)
    fastuda.train(**toy, method="leco", leco={"start": 0.6}, warmup=0.1, root=tmp_path, out=tmp_path / "c")
    assert capsys.readouterr().err.count("has no effect") == 2


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("[optimiser]\nlr = 1", "Did you mean 'optimizer'"),
        ("[nlc]", "Unknown section 'nlc'"),
        ("[paper.ncl]\nsteps = 5", "Unknown section 'paper'"),
        ("[terms.ncl]\nk = 2", "Unknown section 'terms'"),
        ("[benchmark]", "benchmark.classes"),
        ("[benchmark]\nclasses = 2\ndomains = {}\n[paper.nlc]", "Unknown paper 'nlc'"),
    ],
)
def test_an_unknown_section_is_refused(recipe, message, toy, tmp_path):
    (tmp_path / "mine.toml").write_text(recipe)
    with pytest.raises(FastudaError, match=message):
        fastuda.train(**toy, recipe=tmp_path / "mine.toml", out=tmp_path / "run")


def test_an_option_given_twice(toy, tmp_path):
    words = ["train", *as_options(toy), "--out", tmp_path / "run"]
    for twice in (["--test=a", "--test", "b"], ["--method", "ncl", "--method", "mcc"], ["--source", "other"]):
        assert "more than once, and takes one" in cli(*words, *twice).err
    assert "--seed is given more than once. The last" in cli(*words, "--seed=1", "--seed=2").err
