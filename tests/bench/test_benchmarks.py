"""The benchmarks run. Their figures are not judged here."""

import json
import os

import pytest
import torch
from PIL import Image

from tests import support
from tests.support import ROOT

pytest.importorskip("triton")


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
    del results["kernels"]["hardware"]
    interpreted = [row["ms"] for rows in results["kernels"].values() for row in rows if row["form"] == "triton"]
    assert interpreted == [None] * 7


def test_gpu_check_names_missing_packages_before_it_imports_any(tmp_path):
    done = python("-S", "bench/gpu_check.py", "--out", tmp_path / "check.json")  # without site-packages
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("Missing packages: accelerate, charset-normalizer,")
    assert all(name in done.stderr for name in ("pillow", "tomli-w", "typing-inspection", "hypothesis"))


def test_gpu_check_survives_a_stage_that_fails_or_hangs(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    monkeypatch.setattr(os, "environ", dict(os.environ))
    import gpu_check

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


def test_throughput_reports_scaling_under_accelerate_launch(tmp_path):
    toy = [f"--set={each}" for each in ("backbone=small_cnn", "image_size=14", "batch_size=8", "device=cpu")]
    launch = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2", "--main_process_port=29617"]
    done = python(
        *launch, "bench/throughput.py", "--data=toy", "--methods=ncl", "--rounds=1", *toy, "--json", tmp_path / "r.json"
    )
    assert done.returncode == 0, done.stderr
    result = json.loads((tmp_path / "r.json").read_text())["ncl"]
    assert result["efficiency"] == pytest.approx(result["fastuda"] / (2 * result["one_process"]))
