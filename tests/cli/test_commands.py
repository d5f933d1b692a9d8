"""The commands, as a user types them."""

import csv
import json
import shutil
import subprocess
import sys

import pytest
import torch
from PIL import Image

from tests.support import as_options, child_environment, cli, picture


def rows(file):
    with file.open(newline="", encoding="utf-8") as table:
        return list(csv.DictReader(table))


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "fastuda", "--help"],
        env=child_environment(),
        capture_output=True,
        text=True,
    )
    assert "predict" in done.stdout
    assert not {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()} & {"torch", "numpy", "pydantic"}


def test_train_eval_and_predict_from_a_moved_run(toy, tmp_path):
    target, settings = toy["target"], as_options({key: toy[key] for key in ("backbone", "image_size", "device")})
    done = cli(
        "train", "--source", toy["source"], "--target", target, "--steps", 20, *settings, "--out", tmp_path / "a b"
    )
    assert done.code == 0
    assert "loader=torch" in done.err
    assert f"fastuda report '{tmp_path}/a b'" in done.out

    run = (tmp_path / "a b").rename(tmp_path / "moved")
    accuracy = json.loads((run / "metrics.json").read_text())["accuracy"]
    assert json.loads(cli("eval", run, target, "--json", "--device", "cpu").out)["accuracy"] == accuracy
    assert "Intra-class variance" in cli("eval", run, target).out
    assert cli("predict", run, target, "--out", tmp_path / "p.csv", "--device", "cpu").code == 0
    table = rows(tmp_path / "p.csv")
    assert list(table[0]) == ["path", "label", "confidence"]
    assert 100 * sum(f"/{row['label']}/" in row["path"] for row in table) / 27 == pytest.approx(accuracy)

    assert cli("predict", run, target, "--out", tmp_path / "p.csv", "--top-k", 9, "--device", "cpu").code == 0
    ranked = rows(tmp_path / "p.csv")
    assert ranked[::3] == table
    assert sum(float(row["confidence"]) for row in ranked[:3]) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--source", "nowhere"], "No such file or folder"),
        (["--method", "lecco"], "Did you mean 'leco'?"),
        (["--steps", "0"], "Bad value 0 for steps"),
        (["--loader", "fast"], "for loader"),
        (["--backbone", "resnet5O"], "Unknown backbone"),
        (["--backbone", "resnet50.nope"], "Unknown backbone"),
        (["--weights", "none.pth"], "No such weights file"),
        (["--recipe", "ofice31"], "Did you mean 'office31'?"),
        (["--recipe", "mine.toml"], "No such file"),
        (["--set", "stpes=3"], "Did you mean 'steps'?"),
        (["--set", "optimizer.rl=3"], "Unknown option 'optimizer.rl'"),
        (["--set", "optimizer.lr=nan"], "for optimizer.lr"),
        (["--set", "ncl.kk=3"], "Did you mean 'ncl.k'?"),
        (["--set", "nlc.k=3"], "Unknown section 'nlc'"),
        (["--set", "ncl.k=0"], "for ncl.k"),
        (["--set", "mcc.weight=2"], "no effect"),
        (["--set", "steps"], "KEY=VALUE"),
        (["--set", "steps.x=1"], "for steps"),
        (["--set", "device=cpu", "--set", "precision=fp16"], "needs a GPU"),
        (["--set", "losses=fused"], "for losses"),
        (["--set", "device=cpu", "--set", "cuda_graphs=true"], "needs one GPU"),
    ],
)
def test_a_mistake_gets_one_line_before_any_work(words, message, domains, tmp_path):
    source = [] if "--source" in words else ["--source", domains[0]]
    done = cli("train", *source, "--target", domains[1], "--out", tmp_path / "run", *words)
    assert done.code == 1
    assert message in done.err
    assert done.err.count("\n") == 1
    assert not (tmp_path / "run").exists()


def test_a_missing_back_end_is_an_error(toy, tmp_path, monkeypatch):
    monkeypatch.setattr("fastuda.runtime.libraries.find_spec", lambda name: None)
    assert "pip install nvidia-dali" in cli("train", *as_options(toy), "--loader", "dali", "--out", tmp_path).err
    assert "pip install faiss-gpu" in cli("train", *as_options(toy), "--knn", "faiss", "--out", tmp_path).err


def test_subfolders_that_are_not_classes(toy, tmp_path):
    for day, name in enumerate(("red", "blue")):
        shutil.copytree(toy["target"] / name, tmp_path / "target" / f"day{day}")
    words = ["train", *as_options(toy | {"target": tmp_path / "target"}), "--out", tmp_path / "run"]
    assert "no class in common" in cli(*words).err
    assert "accuracy is unknown" in cli(*words, "--unlabelled-target").out


def test_unreadable_images_stop_training_before_it_starts(toy, tmp_path):
    target = shutil.copytree(toy["target"], tmp_path / "target")
    (target / "red" / "bad.jpg").write_text("?")
    words = ["train", *as_options(toy | {"target": target}), "--out", tmp_path / "run"]
    assert "bad.jpg" in cli(*words).err
    (target / "red" / "bad.jpg").unlink()
    assert cli(*words).code == 0


def test_predict_loses_nothing(trained, tmp_path):
    picture(0).save(tmp_path / "good.jpg")
    (tmp_path / "bad.jpg").touch()
    done = cli("predict", trained.folder, tmp_path, "--out", tmp_path / "p.csv")
    assert done.code == 1
    assert "bad.jpg" in done.err
    assert [row["path"] for row in rows(tmp_path / "p.csv")] == [str(tmp_path / "good.jpg")]

    (tmp_path / "mine.csv").write_text("path\ngood.jpg\n")
    assert (
        "not a predictions file"
        in cli("predict", trained.folder, tmp_path / "mine.csv", "--out", tmp_path / "mine.csv").err
    )
    assert "holds no trained model" in cli("predict", tmp_path, tmp_path).err
    assert "has no labels" in cli("eval", trained.folder, tmp_path / "mine.csv").err


def test_check(domains, tmp_path):
    target = shutil.copytree(domains[1], tmp_path / "target")
    shutil.rmtree(target / "green")
    Image.open(domains[0] / "red" / "0.png").save(target / "red" / "copy.bmp")
    words = ["check", domains[0], target, "--sheet", tmp_path / "views.png"]
    done = cli(*words)
    assert done.code == 0
    assert [line.split() for line in done.out.splitlines()[2:5]] == [
        ["blue", "16", "9"],
        ["green", "16", "0"],
        ["red", "16", "10"],
    ]
    assert f"{target}/red/copy.bmp = {domains[0]}/red/0.png" in done.out
    assert Image.open(tmp_path / "views.png").width > 1000

    (target / "red" / "bad.jpg").touch()
    done = cli(*words)
    assert done.code == 1
    assert "bad.jpg: not an image" in done.out
    assert "not a sheet" in cli(*words[:-1], target / "red" / "0.png").err


def test_methods_lists_the_options():
    listing = cli("methods").out
    assert all(text in listing for text in ("ncl.k=5", "leco.gate=confusion", "bnm.fast=false", "fixmatch:"))


def test_the_demo(tmp_path):
    done = cli("demo", "--steps", 60, "--out", tmp_path)
    accuracies = [
        json.loads((tmp_path / name / "metrics.json").read_text())["accuracy"] for name in ("source", "ncl+mcc")
    ]
    assert all(f"{accuracy:.1f}%" in done.out and accuracy > 20 for accuracy in accuracies)
    assert "not empty" in cli("demo", "--out", tmp_path).err


def test_doctor(monkeypatch):
    from fastuda.runtime.libraries import OPTIONAL, installed

    monkeypatch.setenv("PYTHONPATH", child_environment()["PYTHONPATH"])
    monkeypatch.setitem(OPTIONAL, "mlflow", ("not_installed", "mlflow"))
    done = cli("doctor")
    assert done.code == 0
    assert "pip install mlflow" in done.out
    plain_torch = 3 if torch.cuda.is_available() else 1  # with compiling and CUDA graphs
    assert done.out.count("matches its reference") == plain_torch + sum(map(installed, ("triton", "dali", "faiss")))


def test_doctor_names_what_fails(monkeypatch):
    monkeypatch.setattr("fastuda.api.doctor.failed_parts", lambda parts, device: {next(parts): "no kernel image"})
    done = cli("doctor")
    assert (done.code, "no kernel image" in done.out, "failed for torch" in done.err) == (1, True, True)
