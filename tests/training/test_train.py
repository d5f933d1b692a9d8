"""Whole runs through the Python API."""

import json
import random
import shutil
import tomllib
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fastuda
from fastuda import FastudaError
from fastuda.api.data import split_source
from fastuda.training.runner import Runner
from tests.support import COLORS, SHARED, as_options, cli, make_domain, needs_dali, needs_faiss


def weights(run):
    return (run.folder / "model.safetensors").read_bytes()


def test_a_run_learns_and_records_what_it_did(trained, domains):
    metrics = json.loads((trained.folder / "metrics.json").read_text())
    assert metrics["accuracy"] > 90
    assert metrics["images_per_second"] > 0
    assert list(metrics["seconds"]) == ["prepare", "setup", "train", "evaluate"]
    assert metrics["backends"].items() >= {("loader", "torch"), ("knn", "torch"), ("losses", "torch")}
    assert all(isinstance(score, float) for score in metrics["scores"].values())
    assert '"auto"' not in (trained.folder / "config.toml").read_text()
    assert trained.evaluate(domains[1], device="cpu")["class_accuracy"] == metrics["class_accuracy"]
    log = [json.loads(line) for line in (trained.folder / "log.jsonl").read_text().splitlines()]
    assert [row["step"] for row in log if "ncl.instance" in row] == list(range(14, 41, 2))


def test_feeding_the_config_back_repeats_the_run(trained, tmp_path):
    again = fastuda.train(recipe=trained.folder / "config.toml", out=tmp_path / "again")
    assert weights(again) == weights(trained)
    assert weights(fastuda.train(recipe=trained.folder / "config.toml", seed=1, out=tmp_path / "b")) != weights(trained)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("method", ["ncl+mcc+leco", "auto"])
def test_target_labels_do_not_change_the_weights(toy, tmp_path, frozen, method):
    files = sorted(toy["target"].glob("*/*"))
    names = [file.parent.name for file in files]
    random.Random(0).shuffle(names)
    (tmp_path / "shuffled.txt").write_text("".join(f"{file} {name}\n" for file, name in zip(files, names, strict=True)))
    for number, (file, name) in enumerate(zip(files, names, strict=True)):
        for folder in (tmp_path / "folders" / name, tmp_path / "flat"):
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, folder / f"{number * 7 % 27}.png")
    targets = [toy["target"], tmp_path / "shuffled.txt", tmp_path / "folders", tmp_path / "flat"]
    settings = toy | {"method": method, "freeze_backbone": frozen, "steps": 30}
    runs = [fastuda.train(**settings | {"target": each}, out=tmp_path / f"run{n}") for n, each in enumerate(targets)]
    assert len({weights(run) for run in runs}) == 1
    true, listed, moved, unlabelled = (run.metrics["accuracy"] for run in runs)
    assert true > listed == moved
    assert unlabelled is None


@needs_dali
@needs_faiss
@pytest.mark.parametrize("cache", [True, False])
def test_through_dali_and_faiss(toy, tmp_path, device, cache):
    settings = {
        "method": "ncl" if cache else "auto",
        "loader": "dali",
        "knn": "faiss",
        "cache": cache,
        "steps": 30,
        "device": device.type,
    }
    metrics = fastuda.train(**toy | settings, out=tmp_path).metrics
    assert (metrics["backends"]["loader"], metrics["backends"]["knn"]) == ("dali", "faiss")
    assert metrics["accuracy"] > 80


@needs_dali
@needs_faiss
@pytest.mark.skipif(not (SHARED / "office31").is_dir(), reason="needs Office-31")
def test_the_fast_paths_follow_the_plain_one_on_office31(tmp_path, kernel_device):
    for domain in ("amazon", "webcam"):
        for file in SHARED.glob(f"office31/{domain}/images/*/*_000[1-3].jpg"):
            (tmp_path / domain / file.parent.name).mkdir(parents=True, exist_ok=True)
            (tmp_path / domain / file.parent.name / file.name).symlink_to(file)
    words = ["train", "--source", tmp_path / "amazon", "--target", tmp_path / "webcam", "--method", "ncl+mcc+leco"]
    small = {"backbone": "small_cnn", "image_size": 28, "batch_size": 8, "steps": 6, "log_every": 1}
    words += as_options(small | {"device": kernel_device.type, "precision": "fp32", "optimizer.lr": 1e-3})

    def losses(loader, knn, form):
        done = cli(*words, "--loader", loader, "--knn", knn, "--set", f"losses={form}", "--out", tmp_path / loader)
        assert done.code == 0, done.err
        assert all(part in done.err for part in (f"loader={loader}", f"knn={knn}", f"losses={form}"))
        return [json.loads(line)["loss"] for line in (tmp_path / loader / "log.jsonl").read_text().splitlines()]

    plain = losses("torch", "torch", "torch")
    assert losses("dali", "faiss", "triton") == pytest.approx(plain, rel=0.01)
    assert losses("triton", "faiss", "triton") == pytest.approx(plain, rel=0.01)


def test_the_rate_leaves_out_the_steps_that_set_a_stage_up(toy, tmp_path, monkeypatch):
    """By a clock on which the first step of each stage takes 100 s, and any other 1 s."""
    now, take = [0], Runner.__call__

    def slow_at_first(runner, *arguments):
        now[0] += 1 if runner.taken else 100
        return take(runner, *arguments)

    monkeypatch.setattr(Runner, "__call__", slow_at_first)
    monkeypatch.setattr("fastuda.training.loop.time", SimpleNamespace(perf_counter=lambda: now[0]))
    metrics = fastuda.train(**toy, method="ncl", out=tmp_path).metrics
    assert (metrics["seconds"]["setup"], metrics["images_per_second"]) == (200, (3 * 8 + 7 * 24) / 10)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings", [{}, {"method": "ncl"}, {"loader": "torch"}, {"freeze_backbone": True}, {"method": "bnm+leco"}], ids=str
)
def test_on_the_gpu(toy, tmp_path, settings):
    run = fastuda.train(**toy | {"device": "cuda", "precision": "auto", "steps": 80} | settings, out=tmp_path)
    assert run.metrics["backends"]["losses"] == "triton"
    assert run.metrics["accuracy"] > 80
    assert run.evaluate(toy["target"])["accuracy"] > 80


def test_a_frozen_backbone_is_run_once_and_left_alone(toy, tmp_path):
    torch.manual_seed(0)
    backbone, calls = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.AdaptiveAvgPool2d(1), nn.Flatten()), []
    before = {name: tensor.clone() for name, tensor in backbone.state_dict().items()}
    backbone.register_forward_hook(lambda module, inputs, output: calls.append(len(output)))
    settings = toy | {"backbone": backbone, "freeze_backbone": True, "steps": 60}
    fastuda.train(**settings, out=tmp_path / "auto")
    assert sum(calls) == 4 + 48 + 27  # two trials, then each image once
    calls.clear()
    run = fastuda.train(**settings, method="ncl", out=tmp_path / "first")
    assert sum(calls) == 4 + 48 * 3 + 27 * 6  # the weak and strong views
    calls.clear()
    fastuda.train(**settings, method="mcc+leco", out=tmp_path / "second")
    assert calls == [2, 2]
    torch.testing.assert_close(backbone.state_dict(), before, rtol=0, atol=0)
    assert run.evaluate(toy["target"], device="cpu")["accuracy"] == run.metrics["accuracy"] > 60
    assert tomllib.loads((run.folder / "config.toml").read_text())["label_smoothing"] == 0.1


def test_a_change_to_your_backbones_code_is_not_served_old_features(toy, tmp_path):
    class Pool(nn.Module):
        reduce = staticmethod(torch.mean)

        def forward(self, images):
            return self.reduce(images, (2, 3))

    settings = toy | {"backbone": Pool(), "freeze_backbone": True}
    first = fastuda.train(**settings, out=tmp_path / "mean")
    Pool.reduce = staticmethod(torch.amax)
    assert weights(fastuda.train(**settings, out=tmp_path / "max")) != weights(first)


def test_your_own_backbone(toy, tmp_path):
    def make():
        return nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 16), nn.Dropout(0.1))

    run = fastuda.train(**toy | {"backbone": make()}, out=tmp_path)
    assert fastuda.load(tmp_path, make()).predict(toy["target"]) == run.predict(toy["target"])
    with pytest.raises(FastudaError, match="your own backbone"):
        fastuda.load(tmp_path).predict(toy["target"])
    with pytest.raises(FastudaError, match="N x D features"):
        fastuda.train(**toy | {"backbone": nn.Conv2d(3, 4, 1)}, out=tmp_path / "bad")


@pytest.mark.parametrize("method", ["ncl", "auto"])
def test_fine_tuning_a_vit_in_bf16(toy, tmp_path, method):
    settings = {"backbone": "test_vit", "pretrained": False, "image_size": 32, "precision": "bf16", "steps": 30}
    run = fastuda.train(**toy | settings, method=method, out=tmp_path)
    assert run.config.optimizer.name == "adamw"
    assert fastuda.load(tmp_path).evaluate(toy["source"])["accuracy"] > 80


@pytest.mark.parametrize("images", [1, 3])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("method", ["ncl+mcc+leco", "auto"])
def test_tiny_and_uneven_data(toy, tmp_path, images, frozen, method):
    source = make_domain(tmp_path / "s", 1, seed=0, colors={name: COLORS[name] for name in ("red", "blue")})
    target = make_domain(tmp_path / "t", images, seed=1, colors={"red": COLORS["red"]})
    settings = {"source": source, "target": target, "batch_size": 32, "freeze_backbone": frozen}
    run = fastuda.train(**toy | settings, method=method, out=tmp_path / "run")
    assert run.metrics["skipped_steps"] == 0
    assert list(run.metrics["class_accuracy"]) == ["red"]
    assert fastuda.report(run).exists()


def test_accuracy_is_on_the_test_data_and_unknown_classes_are_errors(toy, tmp_path):
    test = make_domain(tmp_path / "test", 2, seed=5, colors={"red": COLORS["red"], "pink": COLORS["red"]})
    metrics = fastuda.train(**toy | {"steps": 30}, test=test, out=tmp_path / "run").metrics
    assert metrics["class_accuracy"] == {"red": 100, "pink": 0}
    assert metrics["accuracy"] == metrics["mean_class_accuracy"] == 50


def test_the_holdout_spares_small_classes():
    labels = torch.tensor([0] * 100 + [1] * 4 + [2] * 96).numpy()
    kept, held_out = split_source(labels, 0.1)
    assert sorted([*kept, *held_out]) == list(range(200))
    assert torch.bincount(torch.tensor(labels[held_out])).tolist() == [11, 0, 9]


def test_tensorboard_gets_the_log(toy, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    fastuda.train(**toy, trackers="tensorboard", out=tmp_path)
    steps = [event.step for event in events.EventAccumulator(str(tmp_path / "fastuda")).Reload().Scalars("loss")]
    assert steps == [2, 4, 6, 8, 10, 12]
