"""The default method in whole runs, and what users can bring to a run."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import fastuda
from fastuda import FastudaError
from fastuda.methods.term import TERMS
from fastuda.models.backbone import small_cnn
from fastuda.recipes.settings import make_config
from fastuda.training import embedder
from tests.released import inputs
from tests.support import COLORS, as_options, cli, make_domain
from tests.training.rig import Rig
from tests.training.test_faults import interrupt

BOTH = pytest.mark.parametrize("frozen", [False, True], ids=["tuned", "frozen"])


def outcome(run):
    return [(run.folder / name).read_bytes() for name in ("model.safetensors", "log.jsonl")]


@pytest.fixture(scope="module")
def first(toy, tmp_path_factory):
    return fastuda.train(**toy | {"steps": 30}, out=tmp_path_factory.mktemp("first"))


@BOTH
def test_the_default_says_how_it_did_and_its_model_does_the_same(toy, tmp_path, frozen):
    target = shutil.copytree(toy["target"], tmp_path / "target", ignore=shutil.ignore_patterns("green"))
    done = cli("train", *as_options(toy | {"target": target, "freeze_backbone": frozen}), "--out", tmp_path / "run")
    run = fastuda.load(tmp_path / "run")
    metrics, predictions = run.metrics, run.predict(target)
    assert (run.config.method, metrics["steps"], metrics["accuracy"]) == ("auto", 0 if frozen else 12, 100)
    assert metrics["class_shares"] == pytest.approx({"blue": 0.5, "green": 0, "red": 0.5}, abs=0.02)
    assert metrics["estimated_accuracy"] == pytest.approx(100 * np.mean([each[2] for each in predictions]), abs=0.01)
    assert metrics["verdict"] in done.out
    assert "probably right" in fastuda.report(run).read_text().partition("<table>")[0]


def test_the_export_gives_the_same_probabilities_for_images_that_are_not_square(toy, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    run = fastuda.train(**toy | {"image_size": "14x21"}, freeze_backbone=True, out=tmp_path)
    session = runtime.InferenceSession(run.export())
    size = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])["resize"]
    files = [
        *toy["target"].glob("*/[01].png"),
        *make_domain(tmp_path / "new", 3, 7, colors={"x": (200, 200, 0)}).glob("*/*"),
    ]
    (p,) = session.run(None, {"images": np.stack([Image.open(file).resize(size, Image.BILINEAR) for file in files])})
    assert p == pytest.approx(fastuda.load(tmp_path).probabilities(files), abs=1e-3)
    assert p.max(1).min() < 0.9


def test_abstaining_and_the_h_score(first, toy, tmp_path):
    data = shutil.copytree(toy["target"], tmp_path / "data")
    make_domain(data, 9, seed=3, colors={"white": (255, 255, 255)})
    assert cli("predict", first.folder, data, "--abstain", "--top-k=2", "--out", tmp_path / "p.csv").code == 0
    rows = list(csv.DictReader((tmp_path / "p.csv").open()))
    doubted = {row["path"] for row in rows if not row["label"]}
    assert doubted == {path for path, _, confidence in first.predict(data) if confidence < 2 / 3}
    assert len(rows) == 2 * 36 - len(doubted)
    right = {path for path, label, _ in first.predict(data) if label == Path(path).parent.name} - doubted
    known, unknown = len(right) / 27, sum("white" in path for path in doubted) / 9
    assert first.evaluate(data)["h_score"] == pytest.approx(200 * known * unknown / (known + unknown))
    assert unknown > 0.5
    assert first.evaluate(toy["target"])["h_score"] is None


def test_it_resumes_exactly_with_all_that_can_be_brought(first, toy, tmp_path, monkeypatch):
    monkeypatch.setattr("fastuda.methods.fitting.neighbours.MOST_BANKED", 8)  # so each fit takes other images
    (tmp_path / "labels.csv").write_text(f"path,label\n{toy['target']}/red/0.png,red\n{toy['target']}/red/1.png,\n")
    second = make_domain(tmp_path / "second", 2, seed=9, colors={"Red": COLORS["red"], "blue": COLORS["blue"]})
    settings = toy | {"source": [toy["source"], second], "target_labels": tmp_path / "labels.csv", "warmup": 0.3}
    settings |= {"target_classes": "red,blue", "init": first.folder, "eval_every": 5}
    whole = fastuda.train(**settings, out=tmp_path / "whole")
    for step in (1, 3, 7, 11):
        interrupt(step, settings | {"out": tmp_path / "broken", "resume": True})
    assert outcome(fastuda.train(out=tmp_path / "broken", resume=True)) == outcome(whole)
    (tmp_path / "labels.csv").write_text(f"path,label\n{toy['target']}/red/0.png,blue\n")
    with pytest.raises(FastudaError, match="target labels have changed"):
        fastuda.train(out=tmp_path / "broken", resume=True)


@pytest.mark.parametrize("method", ["auto", "mcc"])
def test_evaluating_on_the_way_changes_nothing(toy, tmp_path, method):
    plain, watched = (fastuda.train(**toy, method=method, eval_every=n, out=tmp_path / str(n)) for n in (None, 3))
    assert outcome(plain)[0] == outcome(watched)[0]
    assert [row["step"] for row in watched.files.log() if "accuracy" in row] == [3, 6, 9, 12]


@BOTH
@pytest.mark.parametrize("method", ["auto", "source", "shot"])
def test_target_labels_are_trained_on_and_not_scored(toy, tmp_path, method, frozen):
    settings = toy | {"method": method, "freeze_backbone": frozen}
    files = sorted(toy["target"].glob("*/[01].png"))
    (tmp_path / "labels.txt").write_text("".join(f"{file} {file.parent.name}\n" for file in files))
    run = fastuda.train(**settings, target_labels=tmp_path / "labels.txt", out=tmp_path / "with")
    assert run.metrics["labelled_images"] == 27 - 6
    rest = [{"path": str(file), "label": file.parent.name} for file in toy["target"].glob("*/[2-9].png")]
    assert run.metrics["class_accuracy"] == run.evaluate(rest)["class_accuracy"]
    (tmp_path / "labels.txt").write_text("".join(f"{file} red\n" for file in files))
    assert outcome(fastuda.train(**settings, target_labels=tmp_path / "labels.txt", out=tmp_path / "b")) != outcome(run)


def test_suggestions_go_straight_back_and_filled_ones_are_never_replaced(first, toy, tmp_path):
    file = tmp_path / "labels.csv"
    assert cli("suggest", first.folder, "--count", 4, "--out", file).code == 0
    again = ["train", "--recipe", first.folder / "config.toml", "--steps=2", "--target-labels", file, "--out"]
    assert "no label yet" in cli(*again, tmp_path / "blank").err
    heading, *rows = file.read_text().splitlines()
    assert (heading, [row[:-1] for row in rows]) == ("path,label", first.suggest(4))
    file.write_text("\n".join([heading, rows[0] + "purple", *rows[1:]]))
    assert "Unknown class 'purple'" in cli(*again, tmp_path / "typo").err
    file.write_text(text := "\n".join([heading, rows[0] + "Red", *rows[1:]]))
    assert "1 target labels" in cli(*again, tmp_path / "filled").err
    assert cli("suggest", first.folder, "--out", file).code == 1
    assert file.read_text() == text


@pytest.mark.parametrize("text", [None, "red\r\nblue\r\n", "\ufeffclass\nBlue\n\nred", "red, blue", '["red", "blue"]'])
def test_target_classes(toy, tmp_path, text):
    (tmp_path / "classes.txt").write_text(text or "", newline="")
    given = tmp_path / "classes.txt" if text else "red,blue"
    run = fastuda.train(**toy, freeze_backbone=True, target_classes=given, out=tmp_path / "run")
    assert run.classes == run.config.target_classes == ("blue", "red")
    assert run.metrics["class_accuracy"] == {"blue": 100, "red": 100, "green": 0}


def test_several_sources_are_matched_by_name_and_drawn_evenly(toy, tmp_path):
    small = make_domain(tmp_path / "small", 1, seed=9, colors={"RED": COLORS["red"], "black": (9, 9, 9)})
    rig = Rig(toy | {"source": [toy["source"], small], "method": "source", "holdout": 0})
    assert rig.job.task.classes.names == ("black", "blue", "green", "red")
    draw, store = rig.engine.planner.over(rig.stage.streams), rig.parts.surveyor.images.store
    drawn = [path for step in range(25) for path in store.paths(draw(step).plan.rows)]
    assert sum(path.startswith(str(small)) for path in drawn) == len(drawn) / 2


@BOTH
def test_adapting_without_source_images(first, toy, tmp_path, frozen):
    target = make_domain(tmp_path / "far", 8, seed=4, shift=-20)
    words = ["--init", first.folder, "--target", target, "--steps=6", *["--freeze-backbone"] * frozen]
    assert cli("train", *words, "--target-classes=red,green", "--out", tmp_path / "run").code == 0
    run = fastuda.load(tmp_path / "run")
    assert run.metrics["class_accuracy"] == {"green": 100, "red": 100, "blue": 0}
    assert fastuda.train(target=toy["target"], init=run.folder, steps=2, out=tmp_path / "third").classes == run.classes


def test_a_named_method_starts_from_a_runs_head(trained, toy):
    rig = Rig(toy | {"init": trained.folder, "method": "mcc"})
    torch.testing.assert_close(rig.job.model.network.state_dict(), trained.model.network.state_dict())


def test_a_released_run_can_be_started_from_and_suggests(tmp_path):
    old = shutil.copytree(Path(inputs.__file__).with_name("493280d") / "tuned" / "finished", tmp_path / "old")
    _, target = inputs.write_images(tmp_path)
    backbone, config = inputs.seeded_backbone(), old / "config.toml"
    run = fastuda.train(target=target, init=old, backbone=backbone, freeze_backbone=True, out=tmp_path / "new")
    assert [each.label for each in run.predict(target)] == [
        each.label for each in fastuda.load(old, backbone).predict(target)
    ]
    lines = (f'target = "{target}"' if line.startswith("target") else line for line in config.read_text().splitlines())
    config.write_text("\n".join(lines))
    assert len(set(fastuda.load(old, backbone).suggest(3))) == 3


def test_the_command_of_a_released_run_resumes_it_though_the_default_has_changed(tmp_path):
    out = shutil.copytree(Path(inputs.__file__).with_name("493280d") / "deep" / "stopped", tmp_path / "run")
    settings = {key: value for key, value in inputs.SETTINGS.items() if key != "method"}
    run = fastuda.train(
        *inputs.write_deep_images(tmp_path), backbone=inputs.backbone(), out=out, resume=True, **settings
    )
    assert (run.config.method, run.metrics["resumed_from"]) == ("ncl", [25])


@BOTH
def test_your_own_classifier_keeps_its_head_and_its_names(toy, tmp_path, frozen):
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.PReLU(init=1.0), nn.Linear(3, 3))
    model[3].load_state_dict({"weight": 2 * torch.eye(3), "bias": torch.zeros(3)})
    settings = {key: value for key, value in toy.items() if key != "source"} | {
        "backbone": model,
        "freeze_backbone": frozen,
    }
    run = fastuda.train(**settings, classes=["red", "green", "blue"], out=tmp_path / "run")
    assert (run.classes, run.metrics["accuracy"], len(model[3].bias)) == (("red", "green", "blue"), 100, 3)
    assert fastuda.load(run.folder, model).predict(toy["target"]) == run.predict(toy["target"])
    swapped = fastuda.train(**settings, source=toy["source"], classes="green,red,blue", out=tmp_path / "swapped")
    assert swapped.classes == ("green", "red", "blue")
    with pytest.raises(FastudaError, match="no softmax"):
        fastuda.train(
            **settings | {"backbone": nn.Sequential(model, nn.Softmax(1))}, classes="a,b,c", out=tmp_path / "c"
        )


def test_a_timm_classifier_from_its_file(toy, tmp_path):
    model = pytest.importorskip("timm").create_model("test_resnet", num_classes=3).eval()
    torch.save(model.state_dict(), tmp_path / "model.pt")
    words = ["--backbone=test_resnet", "--weights", tmp_path / "model.pt", "--image-size=32", "--freeze-backbone"]
    done = cli("train", *words, "--classes=red,green,blue", "--target", toy["target"], "--out", tmp_path / "run")
    assert done.code == 0, done.err
    torch.testing.assert_close(fastuda.load(tmp_path / "run").model.network.head.inherited.weight, model.fc.weight.T)


def test_a_trained_backbone_keeps_its_first_layers_and_its_statistics(toy, tmp_path):
    torch.save(before := small_cnn().state_dict(), tmp_path / "weights.pt")
    run = fastuda.train(**toy, weights=tmp_path / "weights.pt", out=tmp_path / "run")
    after = run.model.network.backbone.state_dict()
    assert {name for name in before if not torch.equal(before[name], after[name])} == {
        *("5.weight", "5.bias", "8.weight", "9.weight", "9.bias")
    }


def test_a_trained_backbone_keeps_its_first_classifier_under_a_new_bank(toy, tmp_path):
    torch.save(small_cnn().state_dict(), tmp_path / "weights.pt")
    short, long = (
        fastuda.train(**toy | {"steps": steps}, weights=tmp_path / "weights.pt", out=tmp_path / str(steps)).model
        for steps in (1, 12)
    )
    first, last = short.network.head.state_dict(), long.network.head.state_dict()
    same = {name.partition(".")[0] for name in first if torch.equal(first[name], last[name])}
    assert same >= {"space", "probe", "correction"}
    assert not same & {"bank", "anchors"}


def test_the_final_figures_reuse_the_features_of_the_last_fit(toy, tmp_path, monkeypatch):
    passes, infer = [], embedder.infer
    monkeypatch.setattr(embedder, "infer", lambda *given: passes.append(sum(map(len, given[3]))) or infer(*given))
    torch.save(small_cnn().state_dict(), tmp_path / "weights.pt")
    settings = toy | {"weights": tmp_path / "weights.pt", "precision": "fp32", "auto.refreshes": 2}
    run = fastuda.train(**settings, out=tmp_path / "run")
    assert len(list(filter(None, passes))) == 3 * 2  # fits, by domains
    assert run.evaluate(toy["target"])["accuracy"] == run.metrics["accuracy"]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"target_classes": "red,bleu"}, "Did you mean 'blue'"),
        ({"target_classes": "red"}, "two classes or more"),
        ({"target_classes": "classes.txt"}, "No such file"),
        ({"source": None}, "--source is required"),
        ({"source": None, "init": True, "method": "ncl"}, "Only --method auto"),
        ({"init": True, "image_size": 28}, "image_size of .* is 14"),
        ({"classes": "a,b,c"}, "--backbone and --weights"),
        ({"image_size": "14x"}, "HEIGHTxWIDTH"),
        ({"augment.operations": "rotate,blur"}, "one or more of identity"),
        ({"plugin": "nowhere.py"}, "Cannot load the plugin"),
    ],
)
def test_what_cannot_be_followed_is_refused(first, toy, tmp_path, settings, reason):
    with pytest.raises(FastudaError, match=reason):
        fastuda.train(**toy | settings | {"init": settings.get("init") and first.folder}, out=tmp_path)
    assert not any(tmp_path.iterdir())


def test_defaults(toy, tmp_path):
    def backbone(**settings):
        return make_config({"source": "s", "target": "t", "freeze_backbone": True} | settings).backbone

    assert (backbone(), backbone(weights="w.pt")) == ("vit_small_patch14_dinov2.lvd142m", "resnet50.tv_in1k")
    assert fastuda.train(**toy, ncl={"k": 3}, out=tmp_path).config.method == "ncl"
    with pytest.raises(FastudaError, match="method was 'ncl' and is now 'auto'"):
        fastuda.train(**toy, out=tmp_path, resume=True)


def test_a_plugin_runs_only_when_it_is_given(toy, tmp_path, monkeypatch):
    (plugin := tmp_path / "mine.py").write_text(
        "from fastuda.methods import Term\n"
        "class Mine(Term, name='mine'):\n"
        "    def forward(self, outputs): return {'size': outputs.weak.z.square().mean()}\n"
    )
    out = tmp_path / "run"
    interrupt(6, toy | {"method": "mine", "plugin": plugin, "out": out})
    del TERMS["mine"]
    assert "--plugin" in cli("train", "--resume", "--out", out).err
    assert cli("train", "--resume", "--out", out, "--plugin", plugin).code == 0
    del TERMS["mine"]
    monkeypatch.setattr("fastuda.evaluation.figures.domain_map", lambda snapshot: "")
    assert (cli("report", out).code, cli("eval", out, toy["target"]).code, "mine" in TERMS) == (0, 0, False)
