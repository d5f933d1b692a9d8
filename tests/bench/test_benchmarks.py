"""The benchmarks run. Their figures are not judged here."""

import json
import os
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from tests import support
from tests.support import ROOT

pytest.importorskip("triton")


@pytest.fixture
def bench(monkeypatch):
    """Imports a script of bench/."""
    monkeypatch.syspath_prepend(ROOT / "bench")
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return import_module


def python(*words):
    return support.python(*words, PYTHONPATH="")


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, it is no rehearsal")
def test_gpu_check_rehearses_on_the_cpu(tmp_path):
    done = python("bench/gpu_check.py", "--out", tmp_path / "check.json")
    report = json.loads((tmp_path / "check.json").read_text())
    assert done.returncode == 0, report
    assert (report["rehearsal"], report["hardware"]["gpu"]) == (True, "none")
    results = {name: stage["result"] for name, stage in report["stages"].items()}
    assert results["training"]["accuracy"] > 60
    assert f"{results['training']['images_per_second']:,.0f} images/s" in done.stdout.splitlines()[0]
    assert list(results["throughput"]["ncl"]) == ["fastuda", "usual", "tuned", "floor"]
    (curves,) = results["accuracy"].values()
    assert [(name, len(curve), curve[-1][1] > 60) for name, curve in curves.items()] == [
        ("default", 1, True),
        ("tuned", 8, True),
    ]
    del results["kernels"]["hardware"]
    interpreted = [row["ms"] for rows in results["kernels"].values() for row in rows if row["form"] == "triton"]
    assert interpreted == [None] * 7


def test_gpu_check_names_missing_packages_before_it_imports_any(tmp_path):
    done = python("-S", "bench/gpu_check.py", "--out", tmp_path / "check.json")  # without site-packages
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("Missing packages: accelerate, charset-normalizer,")
    assert all(name in done.stderr for name in ("pillow", "tomli-w", "typing-inspection", "hypothesis"))


def test_gpu_check_survives_a_stage_that_fails_or_hangs(bench, tmp_path, monkeypatch):
    gpu_check = bench("gpu_check")
    programs = {"fails": ("1 / 0", 60), "hangs": ("import time; time.sleep(99)", 0.2), "works": ("", 60)}
    stages = {name: gpu_check.Stage(["-c", code], seconds) for name, (code, seconds) in programs.items()}
    monkeypatch.setattr(gpu_check, "stages", lambda *_: stages)
    with pytest.raises(SystemExit, match="True"):
        gpu_check.main(tmp_path / "check.json")
    done = json.loads((tmp_path / "check.json").read_text())["stages"]
    assert [stage["state"] for stage in done.values()] == ["failed", "timed out", "ok"]
    assert "ZeroDivisionError" in done["fails"]["output"]


def test_a_microbenchmark_draws_its_plot(tmp_path):
    assert python("kernels/run.py", "knn", "--brief", "--plots", tmp_path).returncode == 0
    assert Image.open(tmp_path / "knn.png").width > 500


def test_a_race_that_is_continued_keeps_its_curves_and_draws_them(bench, tmp_path, monkeypatch, capsys):
    race, ran = bench("time_to_accuracy"), []
    monkeypatch.setattr(race, "run", lambda name, *_: ran.append(name) or [[1.0, 50.0], [9.0 * len(ran), 70.0]])
    for contenders in ("tuned", "default,tuned"):
        race.main(tmp_path, ["a:b:c"], contenders=contenders, out=tmp_path / "curves.json", plot=tmp_path / "race.png")
    assert ran == ["tuned", "default"]
    row = capsys.readouterr().out.strip().splitlines()[-1]
    assert [cell.strip() for cell in row.split("|")[1:-1]] == ["a to b, c at 224 px", "70.0 in 18 s", "70.0 in 9 s"]
    assert Image.open(tmp_path / "race.png").width > 500


def test_throughput_reports_scaling_under_accelerate_launch(tmp_path):
    toy = [f"--set={each}" for each in ("backbone=small_cnn", "image_size=14", "batch_size=8", "device=cpu")]
    launch = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2", "--main_process_port=29617"]
    done = python(
        *launch, "bench/throughput.py", "--data=toy", "--methods=ncl", "--rounds=1", *toy, "--json", tmp_path / "r.json"
    )
    assert done.returncode == 0, done.stderr
    result = json.loads((tmp_path / "r.json").read_text())["ncl"]
    assert (result["processes"], result["batch_sizes"]) == (2, [8, 16])


def test_scaling_is_the_rate_of_all_over_that_of_as_many_alone(bench, toy, monkeypatch):
    """By a clock on which a step takes 0.25 s alone, and 0.5 s with four times the batch on four processes."""
    throughput = bench("throughput")
    together = SimpleNamespace(start=dict, seconds_a_step=lambda *_: 0.5, job=SimpleNamespace(config=None))
    monkeypatch.setattr(throughput, "launched_processes", lambda: 4)
    monkeypatch.setattr(throughput, "race", lambda *_: {"fastuda": {"rates": [3 * 8 / 0.25]}})
    monkeypatch.setattr(throughput, "Contender", lambda name, settings: together)
    together.job.config = SimpleNamespace(batch_size=32)
    found = throughput.scaling(toy, rounds=1)
    assert (found["fastuda"], found["one_process"], found["efficiency"]) == (192, 96, 0.5)


def test_the_docs_tables_are_the_stored_results(bench):
    tables = bench("tables")
    assert [page.name for page in tables.pages() if tables.filled(page.read_text()) != page.read_text()] == []
    shown = {name for page in tables.pages() for name in tables.BLOCK.findall(page.read_text())}
    assert shown == {file.stem for file in tables.RESULTS.glob("*.json")}


@pytest.mark.parametrize(
    ("regime", "classes", "sizes"),
    [
        ("even", 4, [100] * 4),
        ("tail 10", 4, [10, 22, 46, 100]),
        ("absent", 4, [0, 0, 100, 100]),
        ("dominant", 4, [14, 14, 15, 100]),
        ("two at 10 to 1", 2, [10, 100]),
        ("open", 3, [100] * 3),
    ],
)
def test_the_regimes(bench, regime, classes, sizes):
    labels = np.arange(400) % 4
    chosen = bench("regimes").Task("a", "b", regime).select(labels, labels)
    known = chosen.target_labels >= 0
    assert sorted(np.bincount(chosen.target_labels[known], minlength=classes)) == sizes
    renamed = dict(zip(labels[chosen.source_rows], chosen.source_labels, strict=True))
    assert [renamed.get(label, -1) for label in labels[chosen.target_rows]] == chosen.target_labels.tolist()
    assert (len(renamed), known.all()) == (classes, regime != "open")
